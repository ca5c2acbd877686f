"""The key holder's side of the last exchange: it checks the cohorts, decrypts and reduces."""

import numpy as np

from secagg._util.binary import Reader
from secagg.ckks.keys import blur, blur_error
from secagg.ckks.params import MODULI, NOISE, Floats
from secagg.encoding.base import PARAMETERS, Block
from secagg.errors import RoundError
from secagg.protocol.choice import COEFFICIENT_SCALE
from secagg.protocol.release import Release
from secagg.protocol.v1.robust.geometry import Geometry, sum_noise
from secagg.protocol.v1.robust.verdict import Verdict
from secagg.protocol.v1.scheme import Sums, WrongSumError
from secagg.rules.base import Selection, require_safe


def read_selections(reader: Reader, geometry: Geometry, verdict: Verdict) -> list[Selection]:
    """Each group's cohorts, checked."""
    terms, n, selections = geometry.terms, geometry.terms.clients, []
    for _ in geometry.groups:
        rows, mixed = reader.unpack("II")
        if not (0 < rows <= n and mixed <= n and terms.reducer.accepts(mixed or rows)):
            raise reader.malformed("the number of sums does not suit the round's rule")
        if terms.reducer.name == "single" and mixed:
            raise reader.malformed("only a coordinate-wise rule mixes sums")
        sums = reader.array(np.uint64, rows * n).reshape(rows, n) / COEFFICIENT_SCALE
        mix = reader.array(float, mixed * rows).reshape(mixed, rows) if mixed else None
        if np.delete(sums, verdict.valid, axis=1).any():
            raise RoundError("the sum includes an update that was rejected or never measured")
        selections.append(Selection(sums, mix=mix))
        require_safe(selections[-1], terms.min_clients)
    reader.end()
    return selections


def _gain(selection: Selection) -> float:
    """How many times one ciphertext's noise the result can have."""
    return max(1.0, float(np.linalg.norm(selection.inputs, axis=1).max()))


def error_of(geometry: Geometry, selection: Selection) -> float:
    """What blurring and the noise do, and the rounding of the values and of the coefficients."""
    steps = blur_error(_gain(selection)) + selection.inputs.sum(axis=1).max() / 2
    steps += np.count_nonzero(selection.coefficients) / 8
    if len(selection.inputs) > 1:
        steps += 8.5 * NOISE * _gain(selection)  # an order statistic may take the noisiest bucket
    return float(steps) * geometry.units[PARAMETERS]


def _require_predicted(squares: Floats, sums: Floats, matrix: Floats, length: int) -> None:
    """Compare each sum's squared norm, padding included, with what the Gram matrix says of it."""
    matrix = matrix[: sums.shape[1], : sums.shape[1]]
    most = (sums @ np.sqrt(np.abs(np.diag(matrix)))) ** 2
    noise = sum_noise(sums) / COEFFICIENT_SCALE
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


def release(
    geometry: Geometry, verdict: Verdict, selections: list[Selection], sums: Sums
) -> Release:
    terms, encoding = geometry.terms, geometry.encoding
    result = encoding.new_result(terms.result_layout)

    def decode(block: Block, phases: Floats) -> tuple[int, Floats]:
        selection, totals = selections[block.group], phases / COEFFICIENT_SCALE
        inputs = totals[:, : block.size]
        reduced = terms.reducer(inputs if selection.mix is None else selection.mix @ inputs)
        encoding.store(result, block, blur(reduced, _gain(selection)) * geometry.units[block.group])
        return block.group, np.einsum("si,si->s", totals, totals)

    rows = [len(selection.sums) for selection in selections]
    squares = [np.zeros(count) for count in rows]
    for group, part in sums.decrypted(encoding.blocks, rows, MODULI, decode):
        squares[group] += part
    for group, selection in enumerate(selections):
        stated, matrix = selection.sums[:, verdict.valid], verdict.matrix(geometry, group)
        _require_predicted(squares[group], stated, matrix, geometry.length(group))
    return Release(result, encoding.finish(result, error_of(geometry, selections[PARAMETERS])))
