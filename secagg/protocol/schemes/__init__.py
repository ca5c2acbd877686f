"""How a round's values become ciphertexts and back: the linear scheme and the robust one."""

import math
from typing import Any

import numpy as np

from secagg._util.wording import located
from secagg.encoding.base import ACCEPT_CLIP, Checked
from secagg.encoding.linear import LinearEncoding
from secagg.encoding.private import PrivateEncoding
from secagg.encoding.robust import RobustEncoding
from secagg.errors import RangeError, UsageError
from secagg.protocol.configuration import Configuration
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import Parameters
from secagg.protocol.schemes.base import Scheme
from secagg.protocol.schemes.linear import LinearScheme
from secagg.protocol.schemes.robust import RobustScheme
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout
from secagg.weights.weights import conformed

__all__ = ["Scheme", "checked_root", "scheme_for", "scheme_of"]


def scheme_of(parameters: Parameters, reference: Flat | None, blurs: bool = True) -> Scheme:
    """Return the scheme that every party derives from a round's parameters and its reference.

    With `blurs`, clients blur their coarse values if the updates' weights can differ.
    """
    layout, limit, noise = parameters.layout, parameters.limit, parameters.noise
    if parameters.mode is Mode.ROBUST:
        return RobustScheme(parameters, RobustEncoding(layout, reference, limit, blurs))
    if noise is None:
        blurs &= parameters.declared or len(set(parameters.degrees)) > 1
        linear = LinearEncoding(layout, reference, limit, parameters.bounds, blurs)
        return LinearScheme(parameters, linear)
    kappa = math.sqrt(noise.honest(parameters.min_clients)) / noise.noise_multiplier  # spec §4
    encoding = PrivateEncoding(layout, reference, parameters.summed, limit, kappa)
    return LinearScheme(parameters, encoding)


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
        return scheme.encoding.check(flat)
    except RangeError as error:
        remedies = [each for each in error.remedies if each != ACCEPT_CLIP]  # it is never clipped
        fault = RangeError(error.cause, option=error.option, tensor=error.tensor, remedies=remedies)
        raise located(fault, "in the root update, ") from None


def _checked_reference(reference: Any, parameters: Parameters) -> Flat | None:
    """The aggregator checks the reference, so that no client is blamed for a fault in it."""
    if reference is None:
        parameters.require_no_need_of_reference()
        return None
    flat = conformed(reference, parameters.layout, "the reference", leads=True)
    if parameters.summed:
        raise UsageError("a sum has no reference; leave it out", option="reference")
    for tensor in parameters.layout.stored:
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
