"""A round without encryption, for tuning and comparison: the same checks, groups and rules."""

import os

import numpy as np

from secagg.ring.params import Floats
from secagg.encoding.base import PARAMETERS, Checked
from secagg.protocol.choice import COEFFICIENT_SCALE, Tally, choose, gram_of
from secagg.protocol.job import Job
from secagg.protocol.modes import PLAIN, ROBUST
from secagg.protocol.versions import protocol_for
from secagg.roles.result import Result, result_of
from secagg.rules.base import require_cohort
from secagg.weights.flat import Flat

_ROUNDING = 1e-13  # a generous bound on what sums in float64 lose, relative to their terms
Updates = dict[int, list[Floats]]  # by client, the values of each block


class PlaintextRound:
    def __init__(self, job: Job, clip: bool) -> None:
        self._job = job
        self._clip = clip
        self._updates: Updates = {}

    def add(self, client: int, update: Flat) -> Checked:
        checked = self._job.encoding.check(update, self._clip)
        self._updates[client] = _blocks(self._job, checked)
        return checked

    def finish(self) -> Result:
        job = self._job
        result = job.encoding.new_result(job.terms.result_layout)
        tally, error = _COMBINE[job.terms.mode](job, self._updates, result)
        tally.warn_if_coarse()
        job.encoding.note_noise(result, error_bound := job.encoding.finish(result, error))
        return result_of(result, error_bound, tally, 0, job.epsilon)

    def abort(self) -> None:
        self._updates.clear()


def _blocks(job: Job, update: Checked) -> list[Floats]:
    return [update.values(block) * update.factors[block.group] for block in job.encoding.blocks]


def _add_up(job: Job, updates: Updates, result: Flat) -> tuple[Tally, float]:
    terms, valid = job.terms, list(updates)
    degrees = np.zeros(terms.clients)
    degrees[valid] = np.array(terms.degrees)[valid]
    require_cohort(degrees, terms.min_clients)
    for block, *rows in zip(job.encoding.blocks, *updates.values(), strict=True):
        job.encoding.store(result, block, degrees[valid] @ rows / terms.divisor(degrees))
    coefficients = degrees / terms.divisor(degrees)
    return Tally(coefficients), (_ROUNDING * terms.limit + job.encoding.step) * coefficients.sum()


def _select(job: Job, updates: Updates, result: Flat) -> tuple[Tally, float]:
    terms, valid, choices = job.terms, list(updates), []
    everyone = list(updates.values())
    if (root := job.checked_root()) is not None:
        everyone.append(_blocks(job, root))
    for group in job.encoding.groups:
        blocks = job.encoding.blocks_of(group)
        stacks = [np.array([update[block.index] for update in everyone]) for block in blocks]
        matrix = np.sum([stack @ stack.T for stack in stacks], axis=0)
        floor = _ROUNDING * float(np.median(np.diag(matrix)))
        gram = gram_of(terms, valid, matrix, floor=floor, blur=0.0, seed=os.urandom(32))
        applied = protocol_for(job.settings).applied
        choices.append(choice := choose(job.settings.rule, group, terms, valid, gram, applied))
        for block, stack in zip(blocks, stacks, strict=True):
            inputs = choice.selection.inputs[:, valid] @ stack[: len(valid)]
            job.encoding.store(result, block, terms.reducer(inputs))
    tally = Tally(choices[PARAMETERS].selection.coefficients, choices=choices)
    return tally, len(valid) * terms.limit / COEFFICIENT_SCALE  # the coefficients are rounded


_COMBINE = {PLAIN: _add_up, ROBUST: _select}
