"""The federation's models, which a site fetches and verifies before it uses them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from secagg.audit.checkpoint import KeptModel
from secagg.audit.models import read_model, salted
from secagg.errors import MessageError, RoundError, UsageError
from secagg.federation.file import Federation
from secagg.net.site.remote_aggregator import RemoteAggregator, has_sent
from secagg.roles import Announcement
from secagg.storage.journals import AgreedFile
from secagg.weights import Weights


class Fetched(NamedTuple):
    number: int
    model: Weights
    salt: list[bytes]  # the message that salts its digest in the records, if it has one

    def require_on_record(self, kept: KeptModel | None) -> None:
        if kept is None or not kept.is_of(self.model, self.salt):
            raise MessageError("altered", f"round {self.number}'s model is not the one on record")


class VerifiedModels:
    """A model's number is that of the round that made it. The first model is 0."""

    def __init__(self, aggregator: RemoteAggregator) -> None:
        self.aggregator = aggregator
        self.newest_number: int | None = None  # of the current model, when this site last had it
        self._make_room: Callable[[], None] | None = None
        self._newest: Fetched | None = None

    @contextmanager
    def making_room(self, let_go: Callable[[], None] | None) -> Iterator[None]:
        """In this block, call `let_go` before fetching a newer model, so as not to hold both."""
        self._make_room = let_go
        try:
            yield
        finally:
            self._make_room = None

    def _read(self, number: int) -> Fetched:
        salt, messages = salted(self.aggregator.routes.model(number))
        return Fetched(number, read_model(messages, self.aggregator.public, number), salt)

    def current(self, number: int) -> Fetched:
        """Return the cached current model, which the caller must not change."""
        if number < (self.newest_number or 0):
            raise MessageError("wrong-round", "the aggregator offers an older model than it did")
        if number != self.newest_number:
            self._newest = None
            if self._make_room:
                self._make_room()
        if (newest := self._newest) is None:
            self._newest = newest = self._read(number)
            self.newest_number = number
        return newest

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

    def latest(self) -> tuple[int, Weights]:
        """Return the current model's number, and that model as it is cached."""
        while True:
            with suppress(RoundError):  # a round has ended meanwhile
                if number := self.aggregator.status()["model"]:
                    fetched = self.current(number)
                    checkpoint = self.aggregator.audit_log().checkpoint()
                    if checkpoint.model <= number or number in checkpoint.kept:
                        fetched.require_on_record(checkpoint.kept.get(number))
                        return number, fetched.model
                    continue
                # The first model is unsigned. An announcement or the checkpoint vouches for it.
                if (status := self.aggregator.settled())["model"]:
                    continue
                if not status["kept"]:
                    raise UsageError("this federation has no model; site.sum returns its sums")
                if status["round"] is None:
                    return 0, self.past(0)
                self.announced(status["round"], model := self.current(0).model)
                return 0, model

    def past(self, number: int) -> Weights:
        """Return a model that the aggregator still keeps, checked against its signed checkpoint."""
        self.aggregator.wait(lambda now: now["round"] != number or not has_sent(now))
        audit_log = self.aggregator.audit_log()
        kept, fetched = audit_log.checkpoint().kept.get(number), self._read(number)
        kept = kept or audit_log.checkpoint().kept.get(number)  # its round has only just ended
        fetched.require_on_record(kept)
        return fetched.model
