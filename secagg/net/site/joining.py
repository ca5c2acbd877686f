"""Joining a round: a site's checks before it trains, and the client role that it then plays."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from numbers import Integral

from secagg._util.logs import log
from secagg.audit import spending
from secagg.audit.chain import Fault
from secagg.audit.records import FAILED, SiteRecord, is_replaced
from secagg.errors import BudgetError, MessageError, RoundError, SecAggError, UsageError
from secagg.federation.file import Federation
from secagg.net.http.status import UNCLOSED, Status
from secagg.net.site.agreement import DisagreementError
from secagg.net.site.models import VerifiedModels
from secagg.net.site.remote_aggregator import RemoteAggregator, has_sent
from secagg.roles import ClientRole
from secagg.storage.journals import AgreedFile, JoinedRound
from secagg.weights import Weights

# The cause that a site gives for a refusal, by the error's option or else its code.
_CAUSES = {
    "roster": "parties",
    "key_holders": "parties",
    "stranger": "parties",
    "rule": "rule",
    "policy": "options",
    "version": "version",
    "wrong-round": "joined",
    "rewritten": "history",
    "altered": "history",
    "false-result": "result",
}


@dataclass
class Participation:
    """A site's part in an open round that it has joined, or in the one that has taken its place."""

    models: VerifiedModels
    threads: int | None
    number: int
    federation: Federation  # the version of the file that the round matches
    model: Weights
    client: ClientRole
    deadline: float  # by time.monotonic()
    has_uploaded: bool = False  # whether any part of an upload has left

    @property
    def aggregator(self) -> RemoteAggregator:
        return self.models.aggregator

    @property
    def seconds_left(self) -> float:
        """How long the site has until it must have submitted. Reading this makes no request."""
        return max(self.deadline - time.monotonic(), 0.0)

    def move_on(self) -> bool:
        """If the round has given way to a later one, join that. Return whether this happened.

        A site that has begun its upload stays, whatever the aggregator says that it has received.
        """
        while not self.has_uploaded and (status := successor_of(self.aggregator, self.number)):
            try:
                later = join(self.models, status, self.threads)
            except RoundError:
                continue  # that one has ended too
            except DisagreementError as error:
                log.warning("this site keeps out of round %d: %s", status["round"], error)
                break
            own, theirs = self.client.announcement.proposal, later.client.announcement.proposal
            if own.reference != theirs.reference:
                break
            log.info("round %d has taken the place of round %d", later.number, self.number)
            vars(self).update(vars(later))
            return True
        return False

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

    def status(self) -> Status:
        """Return a status in which this round is either open or on record."""
        number = self.number
        return self.aggregator.wait(lambda now: now["round"] == number or now["ended"] >= number)

    def failure(self) -> str | None:
        """Return why the round has failed, if it has. One that was replaced has not."""
        if self.status()["ended"] < self.number:
            return None
        record, *_ = self.aggregator.records(self.number)
        return record["reason"] if record["outcome"] == FAILED and not is_replaced(record) else None

    def abstain(self) -> bool:
        """Tell the round not to wait for this site. Return False if it has closed already."""
        try:
            self.aggregator.routes.abstain(self.number)
        except RoundError:
            return False
        return True


def successor_of(aggregator: RemoteAggregator, number: int) -> Status | None:
    """Return the status of the open round that has taken the place of round `number`, if any."""
    while (status := aggregator.status())["ended"] >= number:
        records = aggregator.records(number)
        if not (records and all(map(is_replaced, records))):
            break
        status = aggregator.wait(lambda now: now["phase"] != "waiting")
        if status["ended"] <= (last := records[-1]["round"]):
            is_next = status["round"] == last + 1 and status["phase"] in UNCLOSED
            return status if is_next and status["seated"] else None
    return None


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
    with _refusal_told(aggregator, number):
        federation, model, client = _accept(models, number, status["model"], threads, is_evaluation)
    now, status = time.monotonic(), aggregator.routes.status()  # its time runs from its joining
    own = status["evaluation"] or status
    left = own["seconds_left"] if own["round"] == number else 0
    return Participation(models, threads, number, federation, model, client, now + left)


@contextmanager
def _refusal_told(aggregator: RemoteAggregator, number: int) -> Iterator[None]:
    """If the block refuses the round, tell the aggregator which kind of cause it has."""
    try:
        yield
    except (BudgetError, MessageError) as error:
        cause: str | None = "budget"
        if isinstance(error, MessageError):
            cause = _CAUSES.get(error.option or "") or _CAUSES.get(error.code)
        if cause:
            with suppress(SecAggError):
                aggregator.routes.refuse(number, cause)
        raise


def _accept(
    models: VerifiedModels, number: int, start: int, threads: int | None, is_evaluation: bool
) -> tuple[Federation, Weights, ClientRole]:
    """Check the round that starts from the model `start`, and note that the site has joined it."""
    aggregator = models.aggregator
    current = models.current(start, patience=aggregator.federation.deadline)
    model, folder = current.model, aggregator.folder()
    announcement, federation = models.announced(number, model, is_evaluation=is_evaluation)
    _require_history(aggregator, number, current.kept.digest)
    journal, files = JoinedRound(folder, number), (federation, aggregator.federation)
    try:
        client = ClientRole(
            aggregator.identity,
            announcement,
            federation.configuration,
            federation.committee,
            reference=model,
            threads=threads,
            label=federation.label(number, is_evaluation=is_evaluation).to_bytes(),
            journal=journal,
            ledger=spending.ledger_of(aggregator.identity, aggregator.state, *files),
        )
    except MessageError as error:
        if error.code not in ("wrong-round", "malformed", "truncated", "version"):
            raise
        raise MessageError(
            "wrong-round",
            f"this site has joined another announcement of round {number}, or its note of that is "
            "damaged, and two sums could reveal its update. Ask the coordinator why; the site can "
            f"join the next round. If the federation has begun anew, delete {journal.path.parent}",
        ) from None
    AgreedFile(folder, announcement.message).write(federation.text)
    return federation, model, client


def require_model(status: Status) -> None:
    if not status["trains"]:
        raise UsageError(
            "this federation has no model to train",
            remedies=[
                "add up statistics with site.sum(values, name=...)",
                "have the coordinator name a model in the federation file",
            ],
        )


def join_next(
    models: VerifiedModels, last: int, threads: int | None = None, *, is_running: bool
) -> Participation | None:
    """Join the next round after `last` that this site has not sent to, or return None at the end.

    If a round does not match the site's file, a site that `is_running` already waits until the
    file or the round changes. One that is only starting raises, unless its file is the newer, or
    it has waited to be added.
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
    require_model(aggregator.status())
    while (status := aggregator.wait(ready))["phase"] != "finished":
        try:
            return join(models, status, threads)
        except RoundError:
            continue  # the round has ended meanwhile
        except DisagreementError as error:
            if not (is_running or aggregator.has_waited_to_join or aggregator.is_ahead(status)):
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
