"""Ranges that a round sets itself, from what its clients state before they upload (spec §12).

A *level* stands for a power of two. In a linear round each client states one for each large tensor,
under encryption, and only the highest comes out. In a robust round it states that of its norm.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from secagg.protocol.parameters import LEAST_BITS, Parameters
from secagg.protocol.sizes import amplitude, is_double, key_primes, stated_tensors
from secagg.ring.rounded import Rounded, widest
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Tensor
from secagg.weights.ranges import finite_peak

LEVELS = 200  # of a tensor. The highest stands for 2^72, which is also the limit in fixed point
NORM_LEVELS = 255
_ONE = 128  # the level of 1
# The promise, in bits below a tensor's largest magnitude, and below its largest change.
_SINGLE, _DOUBLE, _OF_CHANGE = 24, 53, 14
SWAMPED = 50  # a change that is less than this many times the bound on the noise is swamped
OUTLIER = 8  # levels above the median norm's, beyond which a norm does not count


def level_of(size: float) -> int:
    """Return the lowest level whose limit is at least `size`, or 0 for a size of 0."""
    fraction, exponent = math.frexp(size)
    return max(1, _ONE + exponent - (fraction == 0.5)) if size else 0


def limit_of(level: int) -> float:
    return 2.0 ** (level - _ONE)


@dataclass(frozen=True)
class Ranges:
    """What the aggregator announces once the statements are in."""

    clients: tuple[int, ...]  # those that may upload
    total: int  # their sample counts, added up
    levels: tuple[int, ...]  # of each stated tensor, with 0 if it is not sent; or of the norm
    widths: tuple[int, ...] = ()  # bits a value, or 0 for a tensor that has no range


def most_width(parameters: Parameters) -> int:
    return widest(key_primes(parameters), parameters.clients)


def _worst_noise(degrees: Sequence[int], fewest: int) -> float:
    """Return how many clients' rounding errors a mean can have, at their full weight.

    A client may state and then fail to upload. The rest is then scaled up, and its errors too. The
    worst case is a mean of the `fewest` lightest clients.
    """
    return fewest * sum(degrees) / sum(sorted(degrees)[:fewest])


def _promised_bits(parameters: Parameters, tensor: Tensor, level: int, old: float) -> int:
    """Return how many bits below its range a tensor's error must be.

    `old` is the reference's largest magnitude. A change can be twice as large as any value.
    """
    magnitude = max(level_of(old), level - 1) if old else level
    precision = _DOUBLE if is_double(parameters, tensor) else _SINGLE
    return max(precision - (magnitude - level), _OF_CHANGE)


def linear_ranges(
    parameters: Parameters,
    reference: Flat | None,
    degrees: Mapping[int, int],
    levels: Sequence[int],
    fewest: int,
) -> Ranges:
    """Choose the least widths that keep the promise for any `fewest` or more of these clients."""
    noise, widths = _worst_noise(list(degrees.values()), fewest), []
    allowed = range(LEAST_BITS, most_width(parameters) + 1)
    formats = [Rounded(width, parameters.clients) for width in allowed]
    # A value that the noise has brought near zero becomes zero, which doubles the error.
    errors = [(f.width, 2.001 * f.rounding * noise, amplitude(f, len(degrees))) for f in formats]
    for tensor, level in zip(stated_tensors(parameters), levels, strict=True):
        if not level or tensor.kind is not Kind.PARAMETER:
            widths.append(0)
        elif parameters.bits:
            widths.append(parameters.bits)
        else:
            old = 0.0 if reference is None else finite_peak(reference[tensor.name])
            share = 2.0 ** -_promised_bits(parameters, tensor, level, old)
            enough = (width for width, error, steps in errors if error <= share * steps)
            widths.append(next(enough, formats[-1].width))
    return Ranges(tuple(sorted(degrees)), sum(degrees.values()), tuple(levels), tuple(widths))


def robust_ranges(
    parameters: Parameters, levels: Mapping[int, int], least: int, *, may_scale: bool
) -> Ranges:
    """Choose the limit on a norm: the largest that is within 256 times the median, or `least`.

    A norm of 0 counts as the smallest other one. A client above the limit is left out. If the rule
    cannot do without it, and it `may_scale` its update down, the limit is 256 times the median.
    """
    lowest = min(filter(None, levels.values()), default=1)
    most = statistics.median_high(max(level, lowest) for level in levels.values()) + OUTLIER
    usual = {client: level for client, level in levels.items() if level <= max(most, least)}
    if may_scale and len(usual) < parameters.quorum:
        usual = dict.fromkeys(levels, most)
    total = sum(parameters.degrees[client] for client in usual)
    return Ranges(tuple(sorted(usual)), total, (max(1, least, *usual.values()),))
