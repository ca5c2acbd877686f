"""A round without encryption, for tuning and comparison: the same checks, groups and rules."""

import os

import numpy as np

from secagg.encoding.base import PARAMETERS, Checked
from secagg.protocol.choice import COEFFICIENT_SCALE, Findings, choose, gram_of
from secagg.protocol.configuration import Configuration
from secagg.protocol.modes import Mode
from secagg.protocol.schemes import Scheme, checked_root
from secagg.ring.params import Floats
from secagg.roles.result import Result, result_of
from secagg.rules.base import require_cohort
from secagg.weights.flat import Flat

_ROUNDING = 1e-13  # a generous bound on what sums in float64 lose, relative to their terms
Updates = dict[int, list[Floats]]  # by client, the values of each block


class PlaintextRound:
    def __init__(self, configuration: Configuration, scheme: Scheme, clip: bool) -> None:
        self._configuration, self._scheme = configuration, scheme
        self._clip = clip
        self._updates: Updates = {}

    def add(self, client: int, update: Flat) -> Checked:
        checked = self._scheme.encoding.check(update, self._clip)
        self._updates[client] = _blocks(self._scheme, checked)
        return checked

    def finish(self) -> Result:
        scheme, privacy = self._scheme, self._configuration.privacy
        result = scheme.encoding.new_result(scheme.parameters.result_layout)
        if scheme.parameters.mode is Mode.ROBUST:
            findings, error = _select(self._configuration, scheme, self._updates, result)
        else:
            findings, error = _add_up(scheme, self._updates, result)
        findings.warn_if_coarse()
        scheme.encoding.note_noise(result, error_bound := scheme.encoding.finish(result, error))
        return result_of(result, error_bound, findings, 0, privacy.epsilon() if privacy else None)

    def abort(self) -> None:
        self._updates.clear()


def _blocks(scheme: Scheme, update: Checked) -> list[Floats]:
    return [update.values(block) * update.factors[block.group] for block in scheme.encoding.blocks]


def _add_up(scheme: Scheme, updates: Updates, result: Flat) -> tuple[Findings, float]:
    parameters, valid = scheme.parameters, list(updates)
    degrees = np.zeros(parameters.clients)
    degrees[valid] = np.array(parameters.degrees)[valid]
    require_cohort(degrees, parameters.min_clients)
    for block, *rows in zip(scheme.encoding.blocks, *updates.values(), strict=True):
        scheme.encoding.store(result, block, degrees[valid] @ rows / parameters.divisor(degrees))
    coefficients = degrees / parameters.divisor(degrees)
    return Findings(coefficients), (
        _ROUNDING * parameters.limit + scheme.encoding.step
    ) * coefficients.sum()


def _select(
    configuration: Configuration, scheme: Scheme, updates: Updates, result: Flat
) -> tuple[Findings, float]:
    parameters, valid, choices = scheme.parameters, list(updates), []
    everyone = list(updates.values())
    if (root := checked_root(configuration, scheme)) is not None:
        everyone.append(_blocks(scheme, root))
    for group in scheme.encoding.groups:
        blocks = scheme.encoding.blocks_of(group)
        stacks = [np.array([update[block.index] for update in everyone]) for block in blocks]
        matrix = np.sum([stack @ stack.T for stack in stacks], axis=0)
        floor = _ROUNDING * float(np.median(np.diag(matrix)))
        gram = gram_of(parameters, valid, matrix, floor=floor, blur=0.0, seed=os.urandom(32))
        choices.append(choice := choose(configuration.rule, group, parameters, valid, gram))
        for block, stack in zip(blocks, stacks, strict=True):
            inputs = choice.selection.inputs[:, valid] @ stack[: len(valid)]
            scheme.encoding.store(result, block, parameters.reducer(inputs))
    findings = Findings(choices[PARAMETERS].selection.coefficients, choices=choices)
    return findings, len(
        valid
    ) * parameters.limit / COEFFICIENT_SCALE  # the coefficients are rounded
