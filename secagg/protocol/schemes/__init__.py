"""How a round's values become ciphertexts and back."""

from typing import Any

import numpy as np

from secagg._util.wording import located
from secagg.encoding.base import ACCEPT_CLIP, Checked
from secagg.encoding.changes import Changes
from secagg.errors import RangeError, UsageError
from secagg.protocol.configuration import Configuration
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import Parameters
from secagg.protocol.ranges import Ranges
from secagg.protocol.schemes.base import Scheme
from secagg.protocol.schemes.linear import LinearScheme
from secagg.protocol.schemes.private import PrivateScheme
from secagg.protocol.schemes.robust import RobustScheme
from secagg.protocol.schemes.statements import norm_level
from secagg.weights.dtypes import Array
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout
from secagg.weights.weights import conformed

__all__ = ["Scheme", "checked_root", "root_level", "scheme_for", "scheme_of"]


def scheme_of(
    parameters: Parameters, reference: Flat | None, blurs: bool = True, ranges: Ranges | None = None
) -> Scheme:
    """Return the scheme that every party derives from a round's parameters and its reference.

    With `blurs`, clients blur their values if the updates' weights can differ. A round that has
    statements gets its final scheme only with its `ranges`.
    """
    if parameters.noise:
        return PrivateScheme(parameters, reference, parameters.noise)
    kind = RobustScheme if parameters.mode is Mode.ROBUST else LinearScheme
    return kind(parameters, reference, ranges, blurs)


def scheme_for(
    configuration: Configuration, layout: Layout, clients: int, reference: Any
) -> Scheme:
    """Return the scheme of a round that is about to be proposed.

    Whatever cannot work is refused here, before any client encrypts.
    """
    parameters = configuration.parameters(layout, clients)
    scheme = scheme_of(parameters, _checked_reference(reference, parameters), configuration.hides)
    checked_root(configuration, scheme)
    if configuration.privacy:
        configuration.privacy.epsilon()  # raises if the privacy extra is not installed
    return scheme


def checked_root(configuration: Configuration, scheme: Scheme) -> Checked | None:
    """Return the rule's public update, if it has one. The caller may have changed it since."""
    if (root := configuration.rule._root) is None:
        return None
    flat = conformed(root, scheme.parameters.layout, "the root update")
    try:
        checked = scheme.encoding.check(Changes(flat, scheme.encoding.reference, may_blur=False))
        if checked.exceeded:
            raise RangeError(
                f"tensor {checked.exceeded[0]!r} has grown since the round set its limit",
                tensor=checked.exceeded[0],
                remedies=["leave the root as it is until the round has ended"],
            )
        return checked
    except RangeError as error:
        remedies = [each for each in error.remedies if each != ACCEPT_CLIP]  # it is never clipped
        fault = RangeError(error.cause, option=error.option, tensor=error.tensor, remedies=remedies)
        raise located(fault, "in the root update, ") from None


def root_level(configuration: Configuration, scheme: Scheme) -> int:
    """Return the least level of a robust round's limit that has room for any root update."""
    return norm_level(root.norm) if (root := checked_root(configuration, scheme)) else 0


def _is_invalid(kind: Kind, values: Array) -> bool:
    if kind is Kind.PARAMETER:  # an infinity may be a mask
        return bool(np.isnan(values).any())
    return bool(not np.isfinite(values).all() or (kind is Kind.RUNNING_VAR and (values < 0).any()))


def _checked_reference(reference: Any, parameters: Parameters) -> Flat | None:
    """The aggregator checks the reference, so that no client is blamed for a fault in it."""
    if reference is None:
        parameters.require_no_need_of_reference()
        return None
    flat = conformed(reference, parameters.layout, "the reference", leads=True)
    if parameters.summed:
        raise UsageError("a sum has no reference; leave it out", option="reference")
    for tensor in parameters.layout.stored:
        if any(_is_invalid(tensor.kind, run) for run in flat.runs(tensor.name)):
            raise RangeError(
                f"tensor {tensor.name!r} of the reference holds NaN, an infinite statistic or a "
                "negative variance",
                option="reference",
                tensor=tensor.name,
            )
    return flat
