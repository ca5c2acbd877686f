"""The scheme of a mean or a sum: each tensor has a range and a width, or is in fixed point."""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import accumulate, groupby

import numpy as np

from secagg.encoding.base import PARAMETERS, Block, cut
from secagg.encoding.linear import FIXED_POINTS, LinearEncoding, Range
from secagg.protocol.parameters import Parameters
from secagg.protocol.ranges import SWAMPED, Ranges, limit_of
from secagg.protocol.schemes.base import SEGMENT, Decrypted
from secagg.protocol.schemes.remainders import Remainders
from secagg.protocol.schemes.rounded import (
    BadSumError,
    EachPiece,
    RoundedScheme,
    garbage,
    require_within,
)
from secagg.protocol.sizes import (
    amplitude,
    bounded_width,
    least_bits,
    remainder_width,
    stated_tensors,
)
from secagg.ring.floats import FLOAT_ERROR
from secagg.ring.params import Floats, N, ciphertexts_for
from secagg.ring.rounded import Rounded
from secagg.weights.flat import Flat
from secagg.weights.ranges import peak_of

_SPLITTABLE = 8  # times the clients' steps: a last place that is larger gets a blur
Sent = Mapping[str, tuple[float, int]]  # the limit and the width of each tensor that has a range


def _sent(parameters: Parameters, ranges: Ranges | None) -> tuple[Sent, Collection[str]]:
    """Return the tensors that have a range, widest first, and those that are not sent at all."""
    if (bound := parameters.limit) is not None:
        width, tensors = bounded_width(parameters), parameters.layout.parameters.tensors
        return {t.name: (parameters.bounds.get(t.name, bound), width) for t in tensors}, ()
    if ranges is None:
        return {}, ()
    names = (tensor.name for tensor in stated_tensors(parameters))
    entries = sorted(zip(names, ranges.levels, ranges.widths, strict=True), key=lambda e: -e[2])
    sent = {name: (limit_of(level), width) for name, level, width in entries if width}
    return sent, {name for name, level, _ in entries if not level}


def _runs(sizes: list[int], widths: list[int]) -> list[tuple[int, int, int]]:
    """Return the start, stop and width of each run. A ciphertext has its first value's width."""
    runs, start, ends = [], 0, list(accumulate(sizes))
    for width, members in groupby(zip(widths, ends, strict=True), key=lambda pair: pair[0]):
        if (stop := min(N * ciphertexts_for(max(members)[1]), ends[-1])) > start:
            runs.append((start, stop, width))
            start = stop
    return runs


def _width_at(runs: list[tuple[int, int, int]], position: int) -> int:
    return next(width for _, stop, width in runs if position < stop)


class LinearScheme(RoundedScheme):
    encoding: LinearEncoding

    def __init__(
        self, parameters: Parameters, reference: Flat | None, ranges: Ranges | None, blurs: bool
    ) -> None:
        """Until a round has its `ranges`, every tensor that has no bound is in fixed point."""
        self._clients = len(ranges.clients) if ranges else parameters.clients
        self._total = ranges.total if ranges else sum(parameters.degrees)
        sent, unsent = _sent(parameters, ranges)
        sizes = [parameters.layout[name].size for name in sent]
        runs = _runs(sizes, [width for _, width in sent.values()])
        rounded = partial(Rounded, clients=parameters.clients)
        steps = {width: amplitude(rounded(width), self._clients) for *_, width in runs}
        # A tensor's first values may share a ciphertext with a wider tensor, and be as precise.
        firsts = zip(sent.items(), accumulate(sizes, initial=0), strict=False)
        encoding = LinearEncoding(
            parameters.layout,
            reference,
            {
                name: Range(limit, _SPLITTABLE * self._clients * limit / steps[_width_at(runs, at)])
                for (name, (limit, _)), at in firsts
            },
            unsent,
            is_automatic=parameters.limit is None,
            blurs=blurs and (parameters.declared or len(set(parameters.degrees)) > 1),
            snaps=parameters.bits is None,  # with few bits, it would bias the mean
        )
        self._fixed = {g: Remainders(p, sum(parameters.degrees)) for g, p in FIXED_POINTS.items()}
        fixed = [(g, 0, encoding.spans[g].size, each.spread) for g, each in self._fixed.items()]
        blocks = cut([*((PARAMETERS, start, stop, 1) for start, stop, _ in runs), *fixed], SEGMENT)
        widths = [_width_at(runs, block.start) for block in blocks if block.group == PARAMETERS]
        widths += [remainder_width(parameters)] * (max(len(blocks), 1) - len(widths))
        super().__init__(parameters, encoding, blocks, list(map(rounded, widths)))

    def _scale(self, block: Block) -> float:
        """Return the steps for a value at the limit of its range, and a sample count of 1."""
        return amplitude(self.format(block), self._clients) / self._total

    def _message(self, values: Floats, piece: Block, degree: int) -> tuple[Floats, float]:
        if piece.group == PARAMETERS:
            return values, degree * self._scale(piece)
        fractions = self._fixed[piece.group].of(values, degree, self.encoding.blurs)
        return fractions, 2.0 ** self.format(piece).width

    def _noise_share(self, degrees: Floats) -> float:
        """Return the bound on a mean's noise, as a share of the range, at the first width."""
        block = self.blocks[0]
        noise = self.format(block).rounding * np.count_nonzero(degrees)
        return float(noise / self._scale(block) / degrees.sum())

    def noise_bounds(self, degree: int) -> dict[str, float]:
        if self.parameters.limit is None:
            return {}
        most = degree if self.parameters.declared else np.inf
        share = self._noise_share(np.minimum(self.parameters.degrees, most))
        return {name: share * own.limit for name, own in self.encoding.ranges.items()}

    def require_precise(self, degrees: Floats) -> None:
        """With `bits`, the noise grows if a heavy client states and then does not upload."""
        bits = self.parameters.bits
        if bits and self.encoding.ranges and (share := self._noise_share(degrees)) > 0.5:  # [G10]
            needed = max(least_bits(self._clients), bits + math.ceil(math.log2(4 * share)))
            raise BadSumError(
                f"without the clients that have not sent, noise would swamp a mean of {bits} bits "
                "a value",
                option="bits",
                remedies=["start a new round", f"raise {{bits}} to {needed}"],
            )

    def _clear(self, piece: Block, steps: Floats, clients: int) -> Iterator[str]:
        """Yield the tensors that have moved by far more than the noise in this piece of a sum."""
        noise = self.format(piece).rounding * clients
        least = min(noise, 6 * math.sqrt(clients / 12)) if self.parameters.bits else SWAMPED * noise
        for tensor, _, place in self.encoding.spans[PARAMETERS].pieces(piece.start, piece.stop):
            if peak_of(steps[place]) > least:
                yield tensor.name

    def _fixed_sums(self, piece: Block, steps: Floats, clients: int, total: float) -> Floats:
        fixed, rounded = self._fixed[piece.group], self.format(piece)
        steps, modulus = self._unpadded(piece, steps, clients, fixed.spread), 2.0**rounded.width
        if (sums := fixed.sums(steps / modulus, rounded.rounding * clients / modulus)) is None:
            raise garbage("is off the grid of the values in fixed point")
        require_within(sums, FIXED_POINTS[piece.group].limit * total)
        return sums

    def decoded(self, each_piece: EachPiece, degrees: Floats, in_place: bool = False) -> Decrypted:
        result = self.encoding.assembly(self.parameters.result_layout, in_place)
        clients, total = int(np.count_nonzero(degrees)), float(degrees.sum())
        divisor = self.parameters.divisor(degrees)
        has_dropouts = self.parameters.limit is None and clients < self._clients
        clear = set[str]()

        def store(piece: Block, steps: Floats) -> None:
            if piece.group != PARAMETERS:
                means = self._fixed_sums(piece, steps, clients, total) / divisor
                rounding = total / divisor * 2.0 ** -FIXED_POINTS[piece.group].fraction
                return self.encoding.store(result, piece, means, 1.0, rounding)
            steps, scale = self._unpadded(piece, steps, clients), self._scale(piece)
            noise = self.format(piece).rounding * clients
            require_within(steps, scale * total + noise)
            if has_dropouts:
                clear.update(self._clear(piece, steps, clients))
            noise += FLOAT_ERROR * scale * total
            return self.encoding.store(result, piece, steps, 1 / (scale * divisor), noise)

        each_piece(store)
        if has_dropouts and (buried := self.encoding.ranges.keys() - clear):  # [G10]
            raise BadSumError(
                f"the range of tensor {min(buried)!r} was set by a client that is not in the sum, "
                "and noise would swamp any change that the others have made there",
                tensor=min(buried),
                remedies=["start a new round without that client"],
            )
        return Decrypted(result.values, self.encoding.error_bound(result), result.moves)
