"""`Job`: a round as its opener has it. What cannot work is refused here, before anyone encrypts."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from secagg._util.wording import located
from secagg.encoding.base import Checked, Encoding
from secagg.errors import RangeError, RoundError, UsageError
from secagg.protocol.settings import Settings
from secagg.protocol.terms import Terms, ways_to_lower
from secagg.rules.base import Mean, require_cohort
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout
from secagg.weights.weights import conformed


def terms_of(settings: Settings, layout: Layout, clients: int) -> Terms:
    terms = settings.terms(clients, layout)
    rule, degrees = settings.rule, np.array(terms["degrees"], float)
    if len(degrees) != clients:
        raise UsageError(
            f"there are {len(degrees)} degrees for {clients} clients; pass one for each",
            option="degrees",
        )
    degrees[list(settings.left_out)] = 0
    if (counted := np.count_nonzero(degrees)) < (quorum := settings.quorum):
        raise UsageError(
            f"{rule!r} with min_clients={settings.min_clients} needs at least {quorum} clients, "
            f"not {counted}" + (" with a degree above 0" if counted < clients else ""),
            option="min_clients",
            remedies=["add clients", *ways_to_lower(quorum, settings.min_clients)],
        )
    if type(rule) is Mean:  # its shares are known already
        try:
            require_cohort(degrees, settings.min_clients)
        except RoundError as error:
            raise UsageError(error.cause, option="degrees", remedies=error.remedies) from None
    return Terms(**terms)


@dataclass(frozen=True, repr=False)
class Job:
    settings: Settings
    terms: Terms
    encoding: Encoding  # which holds the reference
    _root: Flat | None
    epsilon: float | None  # of this round, if it is private

    @classmethod
    def of(cls, settings: Settings, terms: Terms, reference: Any) -> Self:
        encoding = terms.mode.encoding(terms, _sound_reference(reference, terms))
        root = settings.rule._root
        if root is not None:
            root = conformed(root, terms.layout, "the root update")
        # Now, so that a missing extra stops the round before anyone has sent to it.
        epsilon = settings.privacy.epsilon() if settings.privacy else None
        job = cls(settings, terms, encoding, root, epsilon)
        job.checked_root()
        return job

    def checked_root(self) -> Checked | None:
        """The rule's public update, if it has one. Checked anew: the caller may write to it."""
        try:
            return None if self._root is None else self.encoding.check(self._root)
        except RangeError as error:
            remedies = [each for each in error.remedies if "{clip}" not in each]  # it is never cut
            fault = RangeError(
                error.cause, option=error.option, tensor=error.tensor, remedies=remedies
            )
            raise located(fault, "in the root update, ") from None


def _sound_reference(reference: Any, terms: Terms) -> Flat | None:
    """Checked by the opener, so that no client is blamed for a fault in the reference."""
    if reference is None:
        terms.mode.check_without_reference(terms)
        return None
    flat = conformed(reference, terms.layout, "the reference", leads=True)
    if terms.summed:
        raise UsageError("a sum has no reference; leave it out", option="reference")
    for tensor in terms.layout.stored:
        values = flat[tensor.name]
        negative = tensor.kind is Kind.RUNNING_VAR and (values < 0).any()
        may_be_mask = tensor.kind is Kind.PARAMETER
        if negative or (np.isnan(values) if may_be_mask else ~np.isfinite(values)).any():
            raise RangeError(
                f"tensor {tensor.name!r} of the reference holds NaN, an infinite statistic or a "
                "negative variance",
                option="reference",
                tensor=tensor.name,
            )
    return flat
