"""The key holder's side of a round's last exchange: it checks the cohort, decrypts and decodes."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from secagg._util.binary import Bytes, Reader
from secagg._util.pool import mapped
from secagg.ckks import packing
from secagg.ckks.keys import SecretKey, blur, blur_error
from secagg.ckks.params import MODULI, NOISE, Floats, N
from secagg.errors import RoundError
from secagg.roles import robust
from secagg.roles.choice import require_quorum
from secagg.roles.job import Scheme
from secagg.roles.measuring import Verdict
from secagg.roles.plain import PlainScheme
from secagg.roles.robust import RobustScheme
from secagg.roles.scheme import Segment
from secagg.rules.base import Selection, require_cohort, require_safe
from secagg.weights.flat import Flat
from secagg.wire.envelope import Series
from secagg.wire.release import Release
from secagg.wire.terms import Terms

R = TypeVar("R")


class WrongSumError(RoundError):
    """The decrypted sum is not the one that the aggregator stated."""


def read_degrees(reader: Reader, terms: Terms) -> Floats:
    """A plain round's cohort, checked."""
    degrees = reader.array(np.uint64, len(terms.degrees))
    reader.end()
    members = np.flatnonzero(degrees)
    if not all(terms.allows(member, int(degrees[member])) for member in members.tolist()):
        raise reader.malformed("it states a degree that the round does not allow")
    require_quorum(terms, len(members))
    require_cohort(degrees.astype(float), terms.min_clients)
    return degrees.astype(float)


def read_selections(reader: Reader, scheme: RobustScheme, verdict: Verdict) -> list[Selection]:
    """A robust round's cohorts, checked."""
    terms, n, selections = scheme.terms, len(scheme.terms.degrees), []
    for _ in scheme.groups:
        rows, mixed = reader.unpack("II")
        if not (0 < rows <= n and mixed <= n and terms.reducer.accepts(mixed or rows)):
            raise reader.malformed("the number of sums does not suit the round's rule")
        if terms.reducer.name == "single" and mixed:
            raise reader.malformed("only a coordinate-wise rule mixes sums")
        sums = reader.array(np.uint64, rows * n).reshape(rows, n) / robust.COEFFICIENT_SCALE
        mix = reader.array(float, mixed * rows).reshape(mixed, rows) if mixed else None
        if np.delete(sums, verdict.valid, axis=1).any():
            raise RoundError("the sum includes an update that was rejected or never measured")
        selections.append(Selection(sums, mix=mix))
        require_safe(selections[-1], terms.min_clients)
    reader.end()
    return selections


def _decrypted(
    series: Series,
    key: SecretKey,
    scheme: Scheme,
    rows: list[int],
    decode: Callable[[Segment, Floats], R],
    threads: int,
) -> Iterator[R]:
    """Give `decode` each segment's raw decryptions [sum, coefficient]."""
    moduli = MODULI if scheme.terms.robust else MODULI[:2]

    def work(task: tuple[Segment, list[tuple[int, Bytes]]]) -> R:
        segment, parts = task
        phases = np.empty((len(parts), segment.count * N))
        for row, part in zip(phases, parts, strict=True):
            reader = series.opened(part)
            ciphertexts = packing.read(reader, segment.count, moduli)
            reader.end()
            row[:] = key.phases(ciphertexts).reshape(-1)
        return decode(segment, phases)

    tasks = ((s, list(series.parts(rows[s.group]))) for s in scheme.segments)
    yield from mapped(work, tasks, threads)
    series.end()


def open_plain(
    series: Series, key: SecretKey, scheme: PlainScheme, degrees: Floats, threads: int
) -> Release:
    result = Flat(scheme.result_layout)

    def decode(segment: Segment, phases: Floats) -> None:
        scheme.store_difference(result, segment, scheme.decode(phases, segment, degrees))

    list(_decrypted(series, key, scheme, [1, 1], decode, threads))
    return Release(result, scheme.with_casts(result, scheme.error(degrees)))


def _gain(selection: Selection) -> float:
    """How many times one ciphertext's noise the result can have."""
    return max(1.0, float(np.linalg.norm(selection.inputs, axis=1).max()))


def robust_error(scheme: RobustScheme, selection: Selection) -> float:
    """What blurring and the noise do, and the rounding of the values and of the coefficients."""
    steps = blur_error(_gain(selection)) + selection.inputs.sum(axis=1).max() / 2
    steps += np.count_nonzero(selection.coefficients) / 8
    if len(selection.inputs) > 1:
        steps += 8.5 * NOISE * _gain(selection)  # an order statistic may take the noisiest bucket
    return float(steps) * scheme.units[0]


def _require_predicted(squares: Floats, sums: Floats, matrix: Floats, length: int) -> None:
    """Compare each sum's squared norm, padding included, with what the Gram matrix says of it."""
    matrix = matrix[: sums.shape[1], : sums.shape[1]]
    most = (sums @ np.sqrt(np.abs(np.diag(matrix)))) ** 2
    noise = robust.sum_noise(sums) / robust.COEFFICIENT_SCALE
    slack = 20 * noise * np.sqrt(squares) + 2 * length * noise**2
    slack += 2**13 * sums.sum(axis=1) ** 2 + 1e-10 * most  # the blinding's noise; floats
    # Norms alone give just the triangle inequality.
    predicted = np.einsum("si,ij,sj->s", sums, matrix, sums)
    miss = squares - most if np.isnan(matrix).any() else np.abs(squares - predicted)
    if not (miss <= slack).all():
        raise WrongSumError(
            "the sum's norm is not what the Gram matrix predicts, so nothing is released and the "
            "key is deleted; check the aggregator and its spool, and start a new round"
        )


def open_robust(
    series: Series,
    key: SecretKey,
    scheme: RobustScheme,
    verdict: Verdict,
    selections: list[Selection],
    threads: int,
) -> Release:
    result = scheme.new_result()

    def decode(segment: Segment, phases: Floats) -> tuple[int, Floats]:
        selection, sums = selections[segment.group], phases / robust.COEFFICIENT_SCALE
        inputs = sums[:, : segment.stop - segment.start]
        reduced = scheme.terms.reducer(inputs if selection.mix is None else selection.mix @ inputs)
        scheme.store(result, segment, blur(reduced, _gain(selection)) * scheme.units[segment.group])
        return segment.group, np.einsum("si,si->s", sums, sums)

    squares = [np.zeros(len(selection.sums)) for selection in selections]
    for group, part in _decrypted(series, key, scheme, list(map(len, squares)), decode, threads):
        squares[group] += part
    for group, selection in enumerate(selections):
        sums, matrix = selection.sums[:, verdict.valid], verdict.matrix(scheme, group)
        _require_predicted(squares[group], sums, matrix, scheme.length(group))
    return Release(result, scheme.with_casts(result, robust_error(scheme, selections[0])))
