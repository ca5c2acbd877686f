"""How a party gets a true model: from the one that it holds and a round's sum, or else whole."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, takewhile

from secagg._util.binary import pack
from secagg.audit.checkpoint import Checkpoint, KeptModel, state_digest
from secagg.audit.following import Verified, following
from secagg.audit.models import read_model, salted
from secagg.errors import MessageError, RoundError
from secagg.net.site.remote_aggregator import RemoteAggregator
from secagg.net.site.trust import Trust
from secagg.roles import Announcement, UnvouchedError, naming
from secagg.weights.weights import from_segments, segments_of

_NO_STATE = state_digest(())


def _before(number: int, checkpoint: Checkpoint) -> int | None:
    return max((earlier for earlier in checkpoint.kept if earlier < number), default=None)


class Lineage:
    def __init__(self, aggregator: RemoteAggregator, threads: int | None, stores: bool) -> None:
        """A party that `stores` its last model is still in step when its next process starts."""
        self._aggregator, self._threads, self._stores = aggregator, threads, stores
        self.trust = Trust(aggregator)
        self.held: Verified | None = None
        self._held_name = b""

    def advance(self, number: int, *, may_overwrite: bool) -> Verified:
        """Hold this model in place of the last, and endorse it."""
        kept = (checkpoint := self._checkpoint(number)).kept[number]
        if not (model := self._at_hand(number, kept)):
            model = self._obtained(number, checkpoint, may_overwrite, keeps_held=False)
            if self._stores:
                state = segments_of(model.state) if model.state else ()
                messages = chain(model.salt, segments_of(model.model), [b""], state)
                self.trust.files.keep_last(self._name(number, kept), messages)
        self.held, self._held_name = model, self._name(number, kept)
        self.trust.endorse(number, kept)
        return model

    def past(self, number: int) -> Verified:
        """Return a model that is the caller's own. The held one stays as it is."""
        checkpoint = self._checkpoint(number)
        if self.trust.first is None:  # an earlier model must not become the one to verify from
            with suppress(MessageError):
                self._start_of(checkpoint.model, checkpoint)
        return self._obtained(number, checkpoint, may_overwrite=False, keeps_held=True)

    def _checkpoint(self, number: int) -> Checkpoint:
        """Return a checkpoint that has this model, or raise the aggregator's reason."""
        audit_log = self._aggregator.audit_log()
        if number not in (checkpoint := audit_log.checkpoint()).kept:
            next(self._aggregator.routes.model(number), b"")
            if number not in (checkpoint := audit_log.checkpoint()).kept:  # unless it is just in
                if checkpoint.model > number:
                    raise RoundError(f"round {number}'s model is no longer kept")
                raise MessageError("altered", f"round {number}'s model is not on record")
        return checkpoint

    def _name(self, number: int, kept: KeptModel) -> bytes:
        return pack("32sQ32s", self.trust.first or b"", number, kept.whole)

    def _at_hand(self, number: int, kept: KeptModel) -> Verified | None:
        """Return this model, if the party holds it or has stored it."""
        name = self._name(number, kept)
        if self.held and self._held_name == name:
            return self.held
        salt, messages = salted(self.trust.files.last(name))
        with suppress(MessageError):  # there is none, or it is damaged
            model = from_segments(takewhile(len, messages))
            state = from_segments(messages) if kept.state != _NO_STATE else None
            own = KeptModel.of(model, salt, segments_of(state) if state else (), kept.released)
            return Verified(model, state, kept, salt) if own == kept else None
        return None

    def _start_of(self, number: int, checkpoint: Checkpoint) -> tuple[int, int | None]:
        """Return a model to take whole, and any round whose sum leads from there to this one."""
        if (origin := self.trust.origin_to_verify(number, checkpoint)) is None:
            return number, None
        before = _before(origin, checkpoint) if origin in checkpoint.kept else None
        if before is None or self.trust.origin_to_verify(before, checkpoint) is not None:
            raise UnvouchedError("false-result", "too few sites have endorsed it")
        return before, origin

    def _obtained(
        self, number: int, checkpoint: Checkpoint, may_overwrite: bool, *, keeps_held: bool
    ) -> Verified:
        kept, before = checkpoint.kept[number], _before(number, checkpoint)
        start = None if before is None else self._at_hand(before, checkpoint.kept[before])
        may_overwrite = may_overwrite or start is not self.held
        if not keeps_held:
            self.held = None
        if start and (release := self._release(number)):
            with suppress(UnvouchedError):  # too many of its sites have left
                return self._following(start, number, release, kept, may_overwrite)
        del start
        whole, origin = self._start_of(number, checkpoint)
        if origin is None:
            return self._whole(number, kept)
        if whole not in self._aggregator.status()["kept"] or not (release := self._release(origin)):
            raise UnvouchedError("false-result", "too few sites have endorsed it")
        return self._following(
            self._whole(whole, checkpoint.kept[whole]), origin, release, kept, True
        )

    def _release(self, number: int) -> Iterator[bytes] | None:
        messages = self._aggregator.routes.release(number)
        return chain([first], messages) if (first := next(messages, None)) else None

    def _following(
        self, start: Verified, number: int, release: Iterator[bytes], kept: KeptModel, is_own: bool
    ) -> Verified:
        with naming(f"round {number}'s result"):
            announcement = Announcement.verified(next(release), self._aggregator.public)
            self.trust.require_agreed(number, announcement)
        return following(
            start,
            number,
            announcement,
            release,
            kept,
            witnesses=self._aggregator.witnesses,
            threads=self._threads,
            may_overwrite=is_own,
        )

    def _whole(self, number: int, kept: KeptModel) -> Verified:
        """Download a model whose digests this party trusts."""
        routes = self._aggregator.routes
        salt, messages = salted(routes.model(number))
        model = read_model(messages, self._aggregator.public, number)
        state = from_segments(routes.state(number)) if kept.state != _NO_STATE else None
        if KeptModel.of(model, salt, segments_of(state) if state else (), kept.released) != kept:
            raise MessageError("altered", f"round {number}'s model is not the one on record")
        return Verified(model, state, kept, salt)
