"""Which models a site gets: the one that was current when it joined, and all later ones.

The aggregator and the site both work that out from the records, so they agree on what is withheld.
"""

from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress

from secagg.audit.chain import MISSHAPEN
from secagg.audit.records import RELEASED, ROLLED_BACK, Record
from secagg.errors import SecAggError
from secagg.federation.parties import Member
from secagg.roles import Proposal


class Membership:
    """Follows the records in order. A site that leaves and comes back has joined anew.

    A site is known by its name and by its identity, so that it may change one of them at a time.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self._model = 0
        self._by_name: dict[str, int] = {}
        self._by_identity: dict[bytes, int] = {}
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        with suppress(SecAggError, *MISSHAPEN):  # `Verdict` reports a record that is spoiled
            current = self._model
            if record["outcome"] in (RELEASED, ROLLED_BACK):
                self._model = record["round"]
            if names := [site["name"] for site in record["sites"]]:
                self._by_name = {name: self._by_name.get(name, current) for name in names}
            if proposal := record["seal"].get("proposal"):
                roster = Proposal.verified(b64decode(proposal), None).roster
                self._by_identity = {site: self._by_identity.get(site, current) for site in roster}

    def first_model(self, site: Member, current: int) -> int:
        """Return the earliest model that a site gets. One that no record lists gets `current`."""
        by_name = self._by_name.get(site.name, current)
        return min(by_name, self._by_identity.get(site.identity, current), current)
