"""Who may call which of the aggregator's routes, and which models a site gets."""

from secagg.errors import MessageError
from secagg.federation.file import Federation
from secagg.net.server.approval import ApprovedFile
from secagg.net.server.file_routes import OF_THE_FILE
from secagg.net.server.rounds import Rounds
from secagg.net.server.sum_routes import READABLE

_RECORDS = "/v1/records/", "/v1/head", "/v1/endorsements/", *READABLE
_PENDING = (
    "the change that adds this party to the federation has not taken effect; `secagg status` says "
    "who has yet to accept it"
)


class Access:
    def __init__(self, file: ApprovedFile, rounds: Rounds) -> None:
        self._file, self._rounds = file, rounds

    def _files(self) -> list[Federation]:
        """Return the version of the file that is in effect, and the one that the round keeps."""
        proposed = self._rounds.proposed
        return [self._file.latest, *([proposed.federation] if proposed else [])]

    def _is_party(self, caller: bytes) -> bool:
        return any(caller in file.parties for file in self._files())

    def is_site(self, caller: bytes) -> bool:
        return any(caller in file.roster for file in self._files())

    def first_model(self, caller: bytes, current: int) -> int | None:
        """Return the earliest model that the caller gets, or None if it gets none."""
        if caller == self._file.latest.aggregator.identity:
            return 0
        for file in self._files():
            if site := file.site_of(caller):
                return self._rounds.history.membership.first_model(site, current)
        return None

    def may_call(self, caller: bytes) -> bool:
        if self._is_party(caller):
            return True
        self._file.read()
        versions = self._file.written, self._file.latest
        return any(caller in each.parties or each.is_auditor(caller) for each in versions)

    def require_allowed(self, caller: bytes, path: str) -> None:
        is_party = self._is_party(caller)
        is_auditor = not is_party and self._file.latest.is_auditor(caller)
        if path.startswith(OF_THE_FILE) or (is_auditor and path.startswith(_RECORDS)):
            return
        if is_auditor and caller not in self._file.written.parties:
            raise MessageError("policy", "an auditor may read the records, and nothing else")
        if not is_party:
            raise MessageError("pending", _PENDING)
        if path.startswith("/v1/orders/") and caller != self._file.latest.aggregator.identity:
            raise MessageError("policy", "only the aggregator's identity may order that")
