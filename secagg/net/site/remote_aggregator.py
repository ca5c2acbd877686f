"""A site's link to the aggregator's service. The site API and the command both work through it."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from secagg._util.files import PathLike
from secagg._util.logs import log
from secagg.audit import spending
from secagg.audit.chain import Fault
from secagg.audit.models import read_model
from secagg.audit.records import Record
from secagg.audit.seen import SeenRecords
from secagg.errors import MessageError, RoundError, UnreachableError, UsageError
from secagg.federation.file import Federation
from secagg.federation.watched import Watched
from secagg.net.http.link import Link
from secagg.net.http.status import Status
from secagg.net.site.agreement import OwnTerms, is_disagreement
from secagg.net.site.audit_log import Trail
from secagg.roles import Announcement, ClientRole, model_digest
from secagg.storage.journals import AgreedFile, JoinedRound, folder_of
from secagg.weights import Weights
from secagg.wire.identity import Identity

_PAUSED = "the coordinator has paused it"


def _is_zero(degree: object) -> bool:
    return isinstance(degree, Integral) and degree == 0


@dataclass(frozen=True)
class Seat:
    """This site's place in an open round."""

    number: int
    federation: Federation  # the version that the round keeps to
    model: Weights
    client: ClientRole
    has_no_samples: bool  # by the federation file

    def stated(self, degree: int | None) -> int | None:
        """A private round takes no degree, but for 0, which sends zero plus noise."""
        if self.federation.configuration.privacy:
            return 0 if _is_zero(degree) else None
        return degree if self.client.parameters.declared else None

    def sits_out(self, degree: int | None) -> bool:
        """A degree of 0 counts also under a rule that takes no other."""
        configuration = self.federation.configuration
        is_zero = _is_zero(degree) and not (configuration.degrees or configuration.privacy)
        return self.has_no_samples or is_zero or self.client.is_left_out(self.stated(degree))


@dataclass(frozen=True)
class _Model:
    number: int
    weights: Weights


def has_sent(status: Status) -> bool:
    upload = status.get("upload")
    return bool(upload and upload["received"] == upload["segments"])


class RemoteAggregator:
    def __init__(
        self,
        file: Watched,
        identity: Identity,
        patience: float,
        threads: int | None = None,
        state: PathLike | None = None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_change` is called when the federation file is seen to have changed."""
        self._terms = OwnTerms(file, on_change)
        self.identity, self.own = identity, identity.public
        self.patience = patience
        self._threads = threads
        self._state = state
        self._aggregator = file.latest.aggregator.identity
        self._seen = SeenRecords(None)
        self.sent = 0  # the last round that this link has sent an update to
        self.link = Link(file.latest.aggregator, identity, patience)
        self._model: _Model | None = None

    @property
    def federation(self) -> Federation:
        return self._terms.latest

    def trail(self) -> Trail:
        with suppress(UsageError):  # it has no folder
            return Trail(self.link, self._aggregator, SeenRecords(self._folder()))
        return Trail(self.link, self._aggregator, self._seen)

    def close(self) -> None:
        self.link.close()

    def own_name(self, federation: Federation | None = None) -> str:
        for site in (federation or self._terms.latest).sites:
            if site.identity == self.own:
                return site.name
        raise UsageError(
            f"{self.identity!r} is not among the federation's sites", option="identity"
        )

    def status(self, seen: int | None = None) -> Status:
        """With the `serial` of an earlier one, this waits a moment for a change."""
        status: Status = self.link.json("/v1/status" + ("" if seen is None else f"/{seen:d}"))
        self._terms.notice(status["round"])
        return status

    def records(self, first: int) -> list[Record]:
        return self.trail().records(first)

    def wait(self, ready: Callable[[Status], object]) -> Status:
        pause, told, status = 0.02, None, self.status()
        while not ready(status):
            problem = _PAUSED if status["phase"] == "paused" else status["problem"]
            if problem not in (None, told):
                told = problem
                log.warning("the aggregator is held up: %s", told)
            if "serial" not in status:  # an earlier release cannot wait for a change
                time.sleep(pause := min(1.3 * pause, 2))
            status = self.status(status.get("serial"))
        return status

    def settled(self) -> Status:
        """The status, once the aggregator is no longer between rounds."""
        give_up = time.monotonic() + self.patience

        def ready(status: Status) -> bool:
            stuck = bool(status["problem"]) and time.monotonic() > give_up
            return stuck or status["phase"] != "waiting"

        if (status := self.wait(ready))["phase"] == "waiting":
            raise UnreachableError(f"the aggregator cannot open a round: {status['problem']}")
        return status

    def latest(self) -> tuple[int, Weights]:
        """The last round that released, or 0, and a copy of the model after it."""
        while True:
            try:
                if number := self.status()["model"]:
                    return number, Weights(self._fetch(number).weights)
                # Nothing else vouches for the first model.
                status = self.settled()
                if status["model"] != number:
                    continue
                if status["round"] is None:
                    return number, self.past(number)
                _, _, model = self._announced(status)
                return number, Weights(model)
            except RoundError:
                continue  # a round ended meanwhile

    def last_sum(self) -> tuple[int, Weights]:
        """As `latest`, for sums. None will do that is older than this site's last statistics."""
        status = self.status()
        sent = status["round"] if has_sent(status) else self.sent
        if self.wait(lambda now: now["ended"] >= sent)["model"] >= max(sent, 1):
            return self.latest()
        if not sent:
            raise RoundError("there is no sum yet; send this site's statistics first")
        raise RoundError(f"round {sent} has no sum: {self.records(sent)[0]['reason']}")

    def undone_since_joining(self, status: Status) -> Record | None:
        """A rollback that may have come after this site last got a round's model."""
        records = self.records(JoinedRound.last(self._folder()) or status["model"])
        return next((r for r in reversed(records) if r.get("restored") is not None), None)

    def past(self, number: int) -> Weights:
        """The model after this round, if the aggregator has signed for it and still keeps it."""
        self.wait(lambda now: now["round"] != number or not has_sent(now))
        trail = self.trail()
        kept, messages = trail.head().kept.get(number), trail.messages(number)
        model = _Model(number, read_model(messages, self._aggregator, number))
        kept = kept or trail.head().kept.get(number)  # it has only just ended
        if kept is None or not kept.is_of(model.weights):
            raise MessageError("altered", f"round {number}'s model is not the one on record")
        return model.weights

    def next_seat(self, last: int, *, in_steps: bool = False) -> Seat | None:
        """In the next open round that this site has not sent to, or None if no more will open.

        A site that is under way keeps out of a round of other terms, until its file or the round
        changes. One that works `in_steps` of a process each is always under way.
        """
        refused: tuple[int, Federation] | None = None
        has_gone_back = False

        def ready(status: Status) -> bool:
            nonlocal has_gone_back
            if status["ended"] + 1 < last and not has_gone_back:
                has_gone_back = True
                log.warning("the aggregator has gone back from round %d; ask the coordinator", last)
            if status["phase"] != "open" or (status["round"], self._terms.latest) == refused:
                return bool(status["phase"] == "finished")
            return status["round"] > last and not has_sent(status) and status.get("seated", True)

        self.own_name()
        while (status := self.wait(ready))["phase"] != "finished":
            try:
                return self.join(status)
            except RoundError:
                continue  # it ended meanwhile
            except MessageError as error:
                if not ((last or in_steps) and is_disagreement(error)):
                    raise
                log.warning("this site keeps out of round %d: %s", status["round"], error)
                refused = status["round"], self._terms.latest
        return None

    def _folder(self) -> Path:
        return folder_of(self.identity, self._aggregator, self._state)

    def join(self, status: Status, *, is_evaluation: bool = False) -> Seat:
        number = status["round"]
        announcement, federation, model = self._announced(status, is_evaluation)
        configuration, journal = (
            federation.configuration_for(model.layout),
            JoinedRound(self._folder(), number),
        )
        self._follow(number, model)
        try:
            client = ClientRole(
                self.identity,
                Announcement.verified(announcement, federation.aggregator.identity),
                configuration,
                federation.committee,
                reference=federation.reference(model),
                threads=self._threads,
                label=federation.label(number, is_evaluation=is_evaluation).to_bytes(),
                journal=journal,
                ledger=spending.ledger_of(self.identity, self._state, federation, self.federation),
            )
        except MessageError as error:
            if error.code != "wrong-round":
                raise
            raise MessageError(
                "wrong-round",
                f"this site has joined another announcement of round {number}, and two sums could "
                "show its update. Ask the coordinator why. If the federation has begun anew, "
                f"delete {journal.path.parent}",
            ) from None
        AgreedFile(self._folder(), announcement).write(federation.text)
        is_left_out = federation.roster.index(self.own) in configuration.left_out
        return Seat(number, federation, model, client, is_left_out)

    def _follow(self, number: int, model: Weights) -> None:
        """Check that round `number` goes on from the history that this site has seen."""
        trail, joined = self.trail(), JoinedRound.last(self._folder())
        known = trail.seen.recall()  # once that is deleted, no earlier fault keeps the site out
        first = min(joined, number - 1) if joined and known else number - 1
        records = {record["round"]: record for record in trail.records(first)}
        last = records.get(number - 1)
        if last is None and number > 1 and (joined or known):
            raise MessageError("rewritten", trail.told(Fault(number - 1, "its record is withheld")))
        if last and last["signed"] and last["model"] != model_digest(model).hex():
            cause = f"round {number} starts from another model than the records say"
            raise MessageError("altered", f"{cause}; ask the coordinator why")
        for record in records.values():
            if record.get("restored") is not None and record["round"] < number != joined:
                log.warning(
                    "round %d has gone back to round %d's model",
                    record["round"],
                    record["restored"],
                )

    def _fetch(self, number: int) -> _Model:
        if self._model is None or self._model.number < number:
            messages = self.trail().messages(number)
            model = _Model(number, read_model(messages, self._aggregator, number))
            self._model = model
        if self._model.number > number:
            raise MessageError("wrong-round", "the aggregator offers an older model than it did")
        return self._model

    @property
    def fetched(self) -> int | None:
        """The round whose model this site has got last."""
        return self._model.number if self._model else None

    def _announced(
        self, status: Status, is_evaluation: bool = False
    ) -> tuple[bytes, Federation, Weights]:
        """The current round's announcement and model, checked against the federation file."""
        number, model = status["round"], self._fetch(status["model"]).weights
        announcement = self.link.call("GET", f"/v1/rounds/{number}/announcement")
        stored = None
        with suppress(UsageError):  # it has no folder
            stored = AgreedFile(self._folder(), announcement).read()
        return (
            announcement,
            self._terms.agreed(announcement, number, model, stored, is_evaluation),
            model,
        )
