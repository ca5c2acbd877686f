"""The federation's models, which a site verifies before it uses them."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from secagg._util.logs import log
from secagg.audit.following import Verified
from secagg.audit.records import RELEASED, ROLLED_BACK
from secagg.errors import MessageError, RoundError, UsageError
from secagg.federation.file import Federation
from secagg.net.site.lineage import Lineage
from secagg.net.site.remote_aggregator import RemoteAggregator, has_sent
from secagg.net.site.trust import Trust
from secagg.roles import Announcement, UnvouchedError, false_result
from secagg.storage.journals import AgreedFile
from secagg.weights import Weights


class VerifiedModels:
    """A model's number is that of the round that made it. The first model is 0."""

    def __init__(
        self, aggregator: RemoteAggregator, threads: int | None = None, *, stores: bool = False
    ) -> None:
        """A party that `stores` keeps its last model on disk, for its next process."""
        self.aggregator, self._lineage = aggregator, Lineage(aggregator, threads, stores)
        self.newest_number: int | None = None  # of the current model, when this site last had it
        self._making_room = threading.local()  # `let_go`, for the thread that runs the loop
        self.lock = threading.RLock()  # another thread holds it while it reads the current model

    @contextmanager
    def making_room(self, let_go: Callable[[], None] | None) -> Iterator[None]:
        """In this block, call `let_go` before fetching a newer model, which overwrites the last."""
        self._making_room.let_go = let_go
        try:
            yield
        finally:
            self._making_room.let_go = None

    def current(self, number: int, patience: float = 0) -> Verified:
        """Return the current model, which is cached, so the caller must not change it.

        A party that cannot compute it waits for endorsements, for `patience` seconds at least.
        """
        with self.lock:
            if number < (self.newest_number or 0):
                cause = "the aggregator offers an older model than it did"
                raise MessageError("wrong-round", cause)
            if number == self.newest_number and self._lineage.held:
                return self._lineage.held
            if let_go := getattr(self._making_room, "let_go", None):
                let_go()
            advance = partial(self._lineage.advance, number, may_overwrite=bool(let_go))
            model = self._once_endorsed(number, advance, patience)
            self.newest_number = number
            return model

    def _once_endorsed(self, number: int, get: Callable[[], Verified], patience: float) -> Verified:
        aggregator, serial = self.aggregator, None
        give_up = time.monotonic() + max(patience, aggregator.patience)
        while True:
            with suppress(UnvouchedError):
                return get()
            next(aggregator.routes.release(number), None)  # it raises if the party gets no model
            needed = f"{aggregator.witnesses.needed} of the other sites"
            if time.monotonic() > give_up:
                kept = aggregator.audit_log().checkpoint().kept.get(number)
                raise false_result(
                    f"this party cannot compute it, and fewer than {needed} have endorsed it",
                    f"round {number}'s model",
                    "try again once those have fetched it",
                    *([Trust.remedy(kept)] if kept else []),
                )
            if serial is None:
                log.warning(
                    "this party waits until %s have verified round %d's model", needed, number
                )
            serial = aggregator.status(serial)["serial"]

    def announced(
        self, number: int, model: Weights, *, is_evaluation: bool = False
    ) -> tuple[Announcement, Federation]:
        """Return an open round's announcement, and the version of the file that it matches.

        Raise unless the round starts from `model`.
        """
        aggregator, stored = self.aggregator, None
        signed = aggregator.routes.announcement(number)
        with suppress(UsageError):  # the party has no folder
            stored = AgreedFile(aggregator.folder(), signed).read()
        return aggregator.files.matching(signed, number, model, stored, is_evaluation)

    def _latest_number(self) -> int:
        """The records decide, since the status could name a model older than the party has seen."""
        number = self.aggregator.status()["model"]
        made = [
            r for r in self.aggregator.records(number) if r["outcome"] in (RELEASED, ROLLED_BACK)
        ]
        if made and (restored := made[-1].get("restored")) is not None:
            log.warning("round %d has gone back to round %d's model", made[-1]["round"], restored)
        return made[-1]["round"] if made else number

    def latest(self) -> tuple[int, Weights]:
        """Return the current model's number, and that model as it is cached."""
        while True:
            with suppress(RoundError):  # a round has ended meanwhile
                if number := self._latest_number():
                    return number, self.current(number).model
                if (status := self.aggregator.settled())["model"]:
                    continue
                if not status["kept"]:
                    raise UsageError("this federation has no model; site.sum returns its sums")
                if status["round"] is None or self.aggregator.is_ahead(status):
                    return 0, self.current(0).model
                self.announced(status["round"], model := self.current(0).model)
                return 0, model

    def past(self, number: int) -> Weights:
        """Return a model that the aggregator still keeps, verified."""
        self.aggregator.wait(lambda now: now["round"] != number or not has_sent(now))
        with self.lock:
            return self._once_endorsed(number, partial(self._lineage.past, number), 0).model
