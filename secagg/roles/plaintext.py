"""A round without encryption, for tuning and comparison: the same checks, groups and rules."""

import numpy as np

from secagg.ckks.params import Floats
from secagg.roles import job
from secagg.roles.choice import choose
from secagg.roles.plain import PlainScheme
from secagg.roles.result import Result
from secagg.roles.robust import GROUPS, RobustScheme
from secagg.rules.base import Rule, require_cohort
from secagg.weights.flat import Flat
from secagg.weights.weights import boxed


class PlaintextRound:
    def __init__(self, scheme: job.Scheme, rule: Rule, clip: bool) -> None:
        self._scheme, self._rule, self._clip = scheme, rule, clip
        self._root = job.root_of(rule, scheme)
        self._vectors: dict[int, list[Floats]] = {}

    def _segments(self, update: Flat, clip: bool) -> list[Floats]:
        scheme = self._scheme
        if isinstance(scheme, PlainScheme):
            return [scheme.values(update, segment, clip)[0] for segment in scheme.segments]
        factors, _ = scheme.measure(update, clip)
        return [scheme.values(update, s) * factors[s.group] for s in scheme.segments]

    def add(self, index: int, update: Flat) -> None:
        update.conform(self._scheme.terms.layout, "the update", "dtype")
        self._vectors[index] = self._segments(update, self._clip)

    def finish(self) -> Result:
        scheme = self._scheme
        return self._plain(scheme) if isinstance(scheme, PlainScheme) else self._robust(scheme)

    def abort(self) -> None:
        self._vectors.clear()

    def _plain(self, scheme: PlainScheme) -> Result:
        terms, valid, result = scheme.terms, list(self._vectors), Flat(scheme.result_layout)
        degrees = np.zeros(len(terms.degrees))
        degrees[valid] = np.array(terms.degrees)[valid]
        require_cohort(degrees, terms.min_clients)
        for segment, *rows in zip(scheme.segments, *self._vectors.values(), strict=True):
            scheme.store_difference(result, segment, degrees[valid] @ rows / terms.divisor(degrees))
        coefficients = degrees / terms.divisor(degrees)
        error = scheme.with_casts(result, 1e-13 * terms.limit * coefficients.sum())
        return Result(boxed(result), coefficients, {}, error, 0, {})

    def _robust(self, scheme: RobustScheme) -> Result:
        terms, valid, result, groups = scheme.terms, list(self._vectors), scheme.new_result(), {}
        everyone = list(self._vectors.values())
        if self._root is not None:
            everyone.append(self._segments(self._root, False))
        for group in scheme.groups:
            segments = scheme.segments_of(group)
            blocks = [np.array([vectors[s.index] for vectors in everyone]) for s in segments]
            matrix = np.sum([block @ block.T for block in blocks], axis=0)
            floor = 1e-13 * float(np.median(np.diag(matrix)))  # the rounding of float64
            selection, groups[GROUPS[group]] = choose(
                self._rule, group, terms, valid, matrix, floor=floor
            )
            for segment, block in zip(segments, blocks, strict=True):
                inputs = selection.inputs[:, valid] @ block[: len(valid)]
                scheme.store(result, segment, terms.reducer(inputs))
        # Coefficients are rounded to 2⁻⁴⁰, as under encryption.
        error = scheme.with_casts(result, 2.0**-40 * len(valid) * terms.limit)
        return Result(boxed(result), groups[GROUPS[0]].coefficients, {}, error, 0, groups)
