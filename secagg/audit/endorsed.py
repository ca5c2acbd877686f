"""Which results the sites have verified, by their own signatures."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from secagg.audit.records import RELEASED, Record, ranges
from secagg.errors import MessageError
from secagg.federation.file import Federation
from secagg.roles import Endorsement
from secagg.weights.names import some

# What is left to the aggregator, for each value of a record's `verifiable`.
_UNCHECKED = {
    "weighted sum": "sites can verify the weighted sum, and not that the rule chose its weights",
    "participants": "sites can verify only who took part, and not the values of the result",
    None: "no site can verify the result, which is from an earlier release",
}


class Endorsed:
    def __init__(self, files: Sequence[Federation], records: Mapping[int, Record]) -> None:
        self._files = files
        self._results = {n: r for n, r in records.items() if r["outcome"] == RELEASED}
        self.sites: dict[int, set[str]] = {number: set() for number in self._results}  # by round

    def _verifiable(self, number: int) -> str | None:
        terms = self._results[number].get("terms")
        return terms.get("verifiable") if terms else None

    def add(self, endorsements: Iterable[bytes]) -> None:
        """Count those that a site has signed of the model on record."""
        for data in endorsements:
            with suppress(MessageError):
                each = Endorsement.verified(data, self._files[0].aggregator.identity)
                site = next(filter(None, (f.site_of(each.signer) for f in self._files)), None)
                record = self._results.get(each.number)
                is_of_it = record and record.get("model") == each.model.hex()
                if site and is_of_it and self._verifiable(each.number):
                    self.sites[each.number].add(site.name)

    def in_words(self) -> list[str]:
        by_whom, limits = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
        for number, names in self.sites.items():
            if limit := _UNCHECKED.get(verifiable := self._verifiable(number)):
                limits[limit].append(number)
            if verifiable:
                missing = [
                    s["name"] for s in self._results[number]["sites"] if s["name"] not in names
                ]
                who = f"Every site but {some(missing)}" if missing else "Every site"
                by_whom[who if names else "No site"].append(number)
        lines = [f"{who} has verified {ranges(numbers)}." for who, numbers in by_whom.items()]
        return lines + [f"In {ranges(numbers)}, {limit}." for limit, numbers in limits.items()]
