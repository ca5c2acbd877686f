"""The base class of rules, and the conditions that any rule's coefficients must meet."""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from secagg.errors import RoundError, UsageError
from secagg.rules.gram import Floats, Gram
from secagg.rules.reducers import Reducer

MAX_TOTAL = 64  # the most that coefficients may add up to, so that the sum cannot overflow
R = TypeVar("R", bound="Rule")
_IS_ASKING = ContextVar("is_asking", default=False)  # true while a round calls a user's rule


@dataclass(frozen=True)
class Selection:
    """A rule's decision, which is the weighted sums to decrypt: one, or one for each bucket."""

    sums: Floats  # [sum, update]
    scores: Floats | None = None
    mix: Floats | None = None  # [input of the reducer, sum]; by default, the sums themselves

    @property
    def inputs(self) -> Floats:
        return self.sums if self.mix is None else self.mix @ self.sums

    @property
    def coefficients(self) -> Floats:
        coefficients: Floats = self.inputs.mean(axis=0)
        return coefficients


def too_few_chosen(count: int, min_clients: int) -> RoundError:
    return RoundError(
        f"the rule relies on only {count} of the updates, and min_clients is {min_clients}",
        option="min_clients",
        remedies=["add clients", "lower {min_clients}"],
    )


def require_safe(selection: Selection, min_clients: int) -> None:
    """Raise unless it is safe to decrypt these sums, and to release their reduction."""
    for rows in (selection.sums, selection.mix, selection.inputs):
        if rows is not None and not ((rows >= 0).all() and (rows.sum(1) <= MAX_TOTAL + 1e-6).all()):
            raise RoundError(
                f"a rule's coefficients must be non-negative and add up to {MAX_TOTAL} at most"
            )
    if ((selection.sums > 0).sum(axis=0) > 1).any():
        raise RoundError("buckets must not overlap")
    if (count := int((selection.sums > 0).sum(axis=1).min())) < min_clients:
        raise too_few_chosen(count, min_clients)


class Rule:
    """The base class of rules. Subclass it and define `__call__`, or pass a bare function."""

    @property
    def norms_only(self) -> bool:
        """Whether the rule reads only norms. A round then costs O(n) in place of O(n²)."""
        return False

    def __call__(self, gram: Gram) -> ArrayLike:
        """Return one coefficient for each update."""
        if not self._built_in:
            raise UsageError(f"{type(self).__name__} must define __call__(self, gram)")
        if _IS_ASKING.get() and self._reducer != Reducer():
            raise _per_coordinate(self)
        return self._select(gram, 1).coefficients

    def needs(self, min_clients: int) -> int:
        """Return the fewest valid updates that the rule can work with."""
        return min_clients

    def for_statistics(self) -> "Rule":
        """Return the rule for running statistics, without any radius meant for parameters."""
        return self

    @property
    def _built_in(self) -> bool:
        return type(self)._select is not Rule._select

    @property
    def _is_overridden(self) -> bool:
        """Whether this is a user's subclass of a built-in rule, with its own `__call__`."""
        return self._built_in and type(self).__call__ is not Rule.__call__

    @property
    def _last(self) -> "Rule":
        """The final rule, after any steps such as clipping that come before it."""
        return self

    @property
    def _root(self) -> Any:
        return None

    @property
    def _reducer(self) -> Reducer:
        return Reducer()

    def _decide(self, gram: Gram, min_clients: int) -> Selection:
        """Return the selection for a round, through the user's `__call__` if there is one."""
        if self._is_overridden:
            return Rule._select(self, gram, min_clients)
        return self._select(gram, min_clients)

    def _select(self, gram: Gram, min_clients: int) -> Selection:
        token = _IS_ASKING.set(True)
        try:
            coefficients = np.asarray(self(gram), float)
        finally:
            _IS_ASKING.reset(token)
        if coefficients.shape != (len(gram),):
            raise UsageError(
                f"{self!r} must return one coefficient for each of {len(gram)} updates"
            )
        return Selection(coefficients[None])


def _per_coordinate(rule: Rule) -> UsageError:
    return UsageError(
        f"{rule!r} chooses separately in each coordinate, which coefficients cannot express; pass "
        "it as the rule itself, and do not call it from your own rule or override its __call__",
        option="rule",
    )


@dataclass(frozen=True)
class _Function(Rule):
    function: Callable[[Gram], ArrayLike]

    def __call__(self, gram: Gram) -> ArrayLike:
        return self.function(gram)

    def __repr__(self) -> str:
        return str(getattr(self.function, "__name__", self.function))


def relative(rule: R, **changes: Any) -> R:
    """Return a copy with changed fields. It skips `__init__`, which a subclass may redefine."""
    changed = copy.copy(rule)
    vars(changed).update(changes)
    return changed


@dataclass(frozen=True)
class Mean(Rule):
    """The mean, weighted by sample count (McMahan et al. 2017). Alone it makes a linear round."""

    norms_only = True

    def __call__(self, gram: Gram) -> Floats:
        return gram.shares


@dataclass(frozen=True)
class Sum(Rule):
    """The unweighted sum, for metrics and statistics. It makes a linear round."""

    norms_only = True

    def __call__(self, gram: Gram) -> Floats:
        return np.ones(len(gram))


RuleLike = Rule | Callable[[Gram], ArrayLike]


def as_rule(rule: RuleLike | None) -> Rule:
    if rule is None:
        return Mean()
    if isinstance(rule, type) or not callable(rule):
        raise UsageError(
            f"{rule!r} is not a rule; pass one like rules.GeometricMedian()", option="rule"
        )
    if isinstance(rule, Rule) and rule._is_overridden and rule._reducer != Reducer():
        raise _per_coordinate(rule)
    return rule if isinstance(rule, Rule) else _Function(rule)


def weighted(gram: Gram, chosen: ArrayLike, scores: Floats) -> Selection:
    """Return the selection that is the chosen updates' mean, weighted by their sample counts."""
    coefficients, index = np.zeros(len(gram)), np.asarray(chosen)
    coefficients[index] = gram.shares[index] / gram.shares[index].sum()
    return Selection(coefficients[None], scores)
