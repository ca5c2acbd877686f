"""Joining a round: a site's checks before it trains, and the client role that it then plays."""

from dataclasses import dataclass
from numbers import Integral

from secagg._util.logs import log
from secagg.audit import spending
from secagg.audit.chain import Fault
from secagg.audit.models import recorded_digest
from secagg.audit.records import SiteRecord
from secagg.errors import MessageError, RoundError
from secagg.federation.file import Federation
from secagg.net.http.status import UNCLOSED, Status
from secagg.net.site.agreement import DisagreementError
from secagg.net.site.models import VerifiedModels
from secagg.net.site.remote_aggregator import RemoteAggregator, has_sent
from secagg.roles import ClientRole
from secagg.storage.journals import AgreedFile, JoinedRound
from secagg.weights import Weights


@dataclass(frozen=True)
class Participation:
    """A site's part in an open round that it has joined."""

    aggregator: RemoteAggregator
    number: int
    federation: Federation  # the version of the file that the round matches
    model: Weights
    client: ClientRole

    def stated(self, degree: int | None) -> int | None:
        """Return what the upload states as its sample count, given the caller's `degree`."""
        if self.federation.configuration.privacy:  # only 0 has an effect: it sends zero plus noise
            return 0 if _is_zero(degree) else None
        return degree if self.client.parameters.declared else None

    def sits_out(self, degree: int | None) -> bool:
        """Return whether the site has no samples. A stated 0 counts under a robust rule too."""
        configuration = self.federation.configuration
        if _is_zero(degree) and not (configuration.degrees or configuration.privacy):
            return True
        return self.client.is_left_out(self.stated(degree))

    def own_record(self) -> SiteRecord:
        """Return what the record of the round, which must have ended, says of this site."""
        name = self.aggregator.own_name(self.federation)
        record, *_ = self.aggregator.records(self.number)
        unlisted: SiteRecord = {"name": name, "outcome": "absent", "reason": None}
        return next((site for site in record["sites"] if site["name"] == name), unlisted)

    def abstain(self) -> bool:
        """Tell the round not to wait for this site. Return False if it has closed already."""
        try:
            self.aggregator.routes.abstain(self.number)
        except RoundError:
            return False
        return True


def _is_zero(degree: object) -> bool:
    return isinstance(degree, Integral) and degree == 0


def join(
    models: VerifiedModels,
    status: Status,
    threads: int | None = None,
    *,
    is_evaluation: bool = False,
) -> Participation:
    """Join the round, or the evaluation, that is open in this status."""
    aggregator, progress = models.aggregator, status["evaluation"] if is_evaluation else status
    if progress is None or (number := progress["round"]) is None:
        raise RoundError("no round is open")
    (_, model, salt), folder = models.current(status["model"]), aggregator.folder()
    announcement, federation = models.announced(number, model, is_evaluation=is_evaluation)
    _require_history(aggregator, number, recorded_digest(model, salt))
    journal, files = JoinedRound(folder, number), (federation, aggregator.federation)
    try:
        client = ClientRole(
            aggregator.identity,
            announcement,
            federation.configuration_for(model.layout),
            federation.committee,
            reference=federation.reference(model),
            threads=threads,
            label=federation.label(number, is_evaluation=is_evaluation).to_bytes(),
            journal=journal,
            ledger=spending.ledger_of(aggregator.identity, aggregator.state, *files),
        )
    except MessageError as error:
        if error.code != "wrong-round":
            raise
        raise MessageError(
            "wrong-round",
            f"this site has joined another announcement of round {number}, and two sums could "
            "reveal its update. Ask the coordinator why. If the federation has begun anew, "
            f"delete {journal.path.parent}",
        ) from None
    AgreedFile(folder, announcement.message).write(federation.text)
    return Participation(aggregator, number, federation, model, client)


def join_next(
    models: VerifiedModels, last: int, threads: int | None = None, *, is_running: bool
) -> Participation | None:
    """Join the next round after `last` that this site has not sent to, or return None at the end.

    If a round does not match the site's file, a site that `is_running` already waits until the
    file or the round changes. One that is only starting raises.
    """
    aggregator, has_warned = models.aggregator, False
    refused: tuple[int | None, Federation] | None = None

    def ready(status: Status) -> bool:
        nonlocal has_warned
        if status["ended"] + 1 < last and not has_warned:
            has_warned = True
            log.warning("the aggregator has gone back from round %d; ask the coordinator", last)
        if status["phase"] not in UNCLOSED or (status["round"], aggregator.federation) == refused:
            return status["phase"] == "finished"
        return (status["round"] or 0) > last and not has_sent(status) and status["seated"]

    aggregator.own_name()
    while (status := aggregator.wait(ready))["phase"] != "finished":
        try:
            return join(models, status, threads)
        except RoundError:
            continue  # the round has ended meanwhile
        except DisagreementError as error:
            if not is_running:
                raise
            log.warning("this site keeps out of round %d: %s", status["round"], error)
            refused = status["round"], aggregator.federation
    return None


def _require_history(aggregator: RemoteAggregator, number: int, digest: str) -> None:
    """Raise unless round `number`, from the model with this digest, continues what the site saw."""
    audit_log, joined = aggregator.audit_log(), JoinedRound.last(aggregator.folder())
    known = audit_log.seen.recall()  # a site accepts a rewritten history by deleting this
    first = min(joined, number - 1) if joined and known else number - 1
    records = {record["round"]: record for record in audit_log.records(first)}
    last = records.get(number - 1)
    if last is None and number > 1 and (joined or known):
        withheld = Fault(number - 1, "its record is withheld")
        raise MessageError("rewritten", audit_log.explained(withheld))
    if last and last["signed"] and last["model"] != digest:
        cause = f"round {number} starts from another model than the records say"
        raise MessageError("altered", f"{cause}; ask the coordinator why")
    for earlier, record in records.items():
        if record.get("restored") is not None and earlier < number != joined:
            log.warning("round %d has gone back to round %d's model", earlier, record["restored"])
