"""How a federation's model follows from the one before it and a round's release (spec §9)."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from secagg._util import portable
from secagg.audit.checkpoint import KeptModel
from secagg.errors import UsageError
from secagg.federation.label import Label
from secagg.roles import (
    Announcement,
    Witnesses,
    false_result,
    naming,
    verified_result,
)
from secagg.rules import optimisers
from secagg.weights import Weights
from secagg.weights.flat import Flat
from secagg.weights.weights import flat_of, segments_of, weights_over


@dataclass(frozen=True, repr=False)
class Verified:
    """A model that a party has verified, with any server optimiser's state."""

    model: Weights
    state: Weights | None
    kept: KeptModel
    salt: list[bytes] = field(default_factory=list)  # of its digest in the records, if it has one


def following(
    start: Verified,
    number: int,
    announcement: Announcement,
    release: Iterable[bytes],
    stated: KeptModel,
    *,
    witnesses: Witnesses,
    threads: int | None,
    may_overwrite: bool,
) -> Verified:
    """Compute round `number`'s model from its announcement and release, and compare it.

    The optimiser is the one in the round's label, which each site has checked before it signed.
    """
    what = f"round {number}'s result"
    with naming(what):
        label = Label.parse(announcement.proposal.label).require_round(number)
        optimiser = optimisers.parse(label.optimiser) if label.optimiser else None
        in_place, state = may_overwrite and not optimiser, None
        model = verified_result(
            announcement, release, start.model, witnesses, threads=threads, in_place=in_place
        )
        values = flat_of(model, "the result")  # it keeps the form of the model before
        model = weights_over(
            Flat(values.layout.arranged_as(start.model.layout), buffer=values.buffer)
        )
        if optimiser:
            model, state = optimiser.step(start.model, model, start.state, in_place=may_overwrite)
    own = KeptModel.of(model, [], segments_of(state) if state else (), stated.released)
    if own != stated and portable.flushes_subnormals():
        raise UsageError(
            f"this process cannot compute {what} exactly, because it turns the smallest floats "
            "into zero; call torch.set_flush_denormal(False) outside of training, or do without "
            "the library that has set that"
        )
    if own != stated:
        step = ", by the server optimiser's step" * bool(optimiser)
        reason = f"the model on record does not follow from the round's sum{step}"
        raise false_result(reason, what)
    return Verified(model, state, own)
