"""The two kinds of round, as far as they differ in every protocol."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from secagg.encoding.base import Encoding
from secagg.encoding.linear import PlainEncoding
from secagg.encoding.private import PrivateEncoding, travelling
from secagg.encoding.robust import RobustEncoding
from secagg.errors import UsageError
from secagg.protocol.phases import Step
from secagg.rules.reducers import Reducer
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout

if TYPE_CHECKING:
    from secagg.protocol.parameters import Policy, Terms

_NOTHING = "there is nothing to aggregate; pass tensors that hold floats"


def _refuse_integers(layout: Layout, kind: str) -> None:
    if integers := layout.span(Kind.INTEGER).tensors:
        name = integers[0].name
        raise UsageError(
            f"a {kind} takes integer tensors such as {name!r} from the reference",
            option="reference",
            tensor=name,
            remedies=["pass {reference}", "leave them out"],
        )


class Mode(ABC):
    name: str
    limit_option: str  # the setting that limits an update
    closing: Step
    takes_stated_degrees: bool
    rejects_invalid: bool  # whether the round goes on without an invalid update

    @abstractmethod
    def check(self, policy: "Policy") -> None:
        """Refuse terms that such a round cannot serve."""

    @abstractmethod
    def check_layout(self, terms: "Terms") -> None:
        """Refuse a model that such a round cannot serve."""

    @abstractmethod
    def check_without_reference(self, terms: "Terms") -> None:
        """Refuse a layout that such a round can serve only with a reference."""

    @abstractmethod
    def encoding(self, terms: "Terms", reference: Flat | None) -> Encoding: ...


class _Plain(Mode):
    """The updates are added up, and nothing about any one of them is measured."""

    name = "plain"
    limit_option = "bound"
    closing = Step.CLOSE_PLAIN
    takes_stated_degrees = True
    rejects_invalid = False

    def check(self, policy: "Policy") -> None:
        if policy.all_pairs or policy.rooted or policy.reducer != Reducer():
            raise UsageError("a plain round measures nothing")

    def check_layout(self, terms: "Terms") -> None:
        if not (travelling(terms.layout, terms.summed) if terms.noise else terms.layout).size:
            raise UsageError(_NOTHING)

    def check_without_reference(self, terms: "Terms") -> None:
        if terms.noise and not terms.summed:
            _refuse_integers(terms.layout, "private mean")

    def encoding(self, terms: "Terms", reference: Flat | None) -> Encoding:
        if (noise := terms.noise) is None:
            return PlainEncoding(terms.layout, reference, terms.limit, terms.bounds)
        return PrivateEncoding(
            terms.layout,
            reference,
            is_summed=terms.summed,
            clip_norm=noise.clip_norm,
            deviations=math.sqrt(noise.honest(terms.min_clients)) / noise.noise_multiplier,
        )


class _Robust(Mode):
    """The updates' inner products are measured, and a rule weighs the updates by them."""

    name = "robust"
    limit_option = "max_norm"
    closing = Step.CLOSE_ROBUST
    takes_stated_degrees = False
    rejects_invalid = True

    def check(self, policy: "Policy") -> None:
        """It can measure and reduce in every way."""

    def check_layout(self, terms: "Terms") -> None:
        if not terms.layout.parameters.size:
            raise UsageError(_NOTHING)

    def check_without_reference(self, terms: "Terms") -> None:
        _refuse_integers(terms.layout, "robust round")

    def encoding(self, terms: "Terms", reference: Flat | None) -> Encoding:
        return RobustEncoding(terms.layout, reference, terms.limit)


PLAIN, ROBUST = _Plain(), _Robust()
