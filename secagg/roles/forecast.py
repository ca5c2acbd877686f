"""What a round would cost, and how exact it would be, if every client sent one update."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secagg.encoding.base import PARAMETERS, Checked
from secagg.encoding.changes import Changes
from secagg.errors import RangeError
from secagg.protocol.committee import Committee
from secagg.protocol.messages.framing import UPLOAD_FIELDS
from secagg.protocol.ranges import LEVELS, Ranges, level_of, limit_of, linear_ranges
from secagg.protocol.schemes import Scheme, scheme_of
from secagg.protocol.schemes.robust import RobustScheme
from secagg.protocol.schemes.statements import StatementScheme, statement_of
from secagg.protocol.sizes import amplitude, has_statements, stated_tensors
from secagg.ring.rounded import Rounded
from secagg.roles import precision
from secagg.roles.client import TrainedAs
from secagg.weights import dtypes
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind
from secagg.weights.ranges import finite_peak
from secagg.wire.envelope import OVERHEAD


@dataclass(frozen=True, repr=False)
class Forecast:
    upload_bytes: int  # with any statement
    error_bound: float | None  # None if it depends on an update, and there is none
    checked: Checked | None
    refusal: RangeError | None  # what a client would raise, since the user's limit is too wide


def forecast(
    scheme: Scheme,
    committee: Committee,
    degree: int,
    update: Flat | None,
    trained_as: TrainedAs = None,
) -> Forecast:
    """`degree` is each client's sample count, if they state theirs.

    Without an update, the size is the largest that any update can have at those counts.
    """
    parameters, reference = scheme.parameters, scheme.encoding.reference
    degrees = [min(degree, most) if parameters.declared else most for most in parameters.degrees]
    changes = None if update is None else Changes(update, reference, trained_as)
    ranges = None
    if has_statements(parameters):
        levels = None if changes is None else statement_of(scheme, changes, False, 1).levels
        scheme = scheme_of(
            parameters, reference, ranges=(ranges := _ranges(scheme, degrees, levels))
        )
    size = sum(_messages(scheme, committee))
    if changes is None:
        start = Flat(parameters.layout) if reference is None else reference
        error = _error_bound(scheme, None, degree, start) if parameters.limit else None
        return Forecast(size, error, None, None)
    checked = scheme.encoding.check(changes)
    refusal = precision.swamping(scheme, changes.update, checked, degree)
    return Forecast(size, _error_bound(scheme, ranges, degree, changes.update), checked, refusal)


def largest_upload(scheme: Scheme, committee: Committee) -> list[int]:
    """Return the size of each message that a client sends, if the round takes the most bits.

    That is when the changes are far larger than the values, and the sample counts most unlike.
    """
    parameters, degrees = scheme.parameters, list(scheme.parameters.degrees)
    if has_statements(parameters):
        if parameters.declared:
            degrees[: parameters.quorum] = [1] * parameters.quorum
        ranges = _ranges(scheme, degrees, None)
        scheme = scheme_of(parameters, scheme.encoding.reference, ranges=ranges)
    return _messages(scheme, committee)


def _messages(scheme: Scheme, committee: Committee) -> list[int]:
    """Return the size of each message of any statement, and of the upload."""
    statement = [8 + OVERHEAD + UPLOAD_FIELDS.size]  # a robust one is one word
    if not has_statements(scheme.parameters):
        statement = []
    elif not isinstance(scheme, RobustScheme):
        statement = StatementScheme(scheme).segment_bytes(committee)
    return statement + scheme.segment_bytes(committee)


def _ranges(scheme: Scheme, degrees: list[int], levels: Sequence[int] | None) -> Ranges:
    parameters = scheme.parameters
    if isinstance(scheme, RobustScheme):
        level = max(levels[0], 1) if levels else level_of(1.0)
        return Ranges(tuple(range(len(degrees))), sum(degrees), (level,))
    if levels is None:  # a change that is far larger than the values takes the most bits
        levels = [LEVELS if t.kind is Kind.PARAMETER else 1 for t in stated_tensors(parameters)]
    counts, reference = dict(enumerate(degrees)), scheme.encoding.reference
    return linear_ranges(parameters, reference, counts, levels, parameters.quorum)


def _noises(scheme: Scheme, ranges: Ranges | None, degree: int) -> dict[str, float]:
    """Return the bound on the noise in each tensor of the result that has any to speak of."""
    parameters = scheme.parameters
    if ranges is None:
        return scheme.noise_bounds(degree)
    if isinstance(scheme, RobustScheme):
        fewest = np.full((1, parameters.min_clients), 1 / parameters.min_clients)
        noise = scheme.noise_bound(fewest, PARAMETERS)
        return {tensor.name: noise for tensor in parameters.layout.parameters.tensors}
    clients, noises = parameters.clients, {}
    for tensor, level, width in zip(
        stated_tensors(parameters), ranges.levels, ranges.widths, strict=True
    ):
        if width:
            rounded = Rounded(width, clients)
            share = rounded.rounding * clients / amplitude(rounded, clients)
            noises[tensor.name] = share * limit_of(level)
    return noises


def _error_bound(scheme: Scheme, ranges: Ranges | None, degree: int, values: Flat) -> float:
    """Count the noise, the casts and any blur as `Assembly` does for a true result."""
    parameters, encoding = scheme.parameters, scheme.encoding
    noises, terms = _noises(scheme, ranges, degree), parameters.clients if parameters.summed else 1
    errors = [0.0]
    for tensor in parameters.result_layout.parameters.tensors:
        cast = dtypes.rounding_error(tensor.dtype, terms * finite_peak(values[tensor.name]))
        noise = terms * noises.get(tensor.name, 0.0)
        errors.append(noise * (1 + encoding.snaps) + cast * (3 if encoding.blurs else 1))
    return max(errors)
