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
from secagg.weights.flat import Flat

_ROUNDING = 1e-13  # a generous bound on what sums in float64 lose, relative to their terms


class PlaintextRound:
    def __init__(self, configuration: Configuration, scheme: Scheme, clip: bool) -> None:
        self._configuration, self._scheme = configuration, scheme
        self._clip = clip
        self._updates: dict[int, list[Floats]] = {}  # by client, the values of each block

    def add(self, client: int, update: Flat) -> Checked:
        checked = self._scheme.encoding.check(update, self._clip)
        self._updates[client] = self._blocks(checked)
        return checked

    def finish(self) -> Result:
        scheme, privacy = self._scheme, self._configuration.privacy
        result = scheme.encoding.new_result(scheme.parameters.result_layout)
        is_robust = scheme.parameters.mode is Mode.ROBUST
        findings, error = self._select(result) if is_robust else self._add_up(result)
        findings.warn_if_coarse()
        scheme.encoding.note_noise(result, error_bound := scheme.encoding.finish(result, error))
        return result_of(result, error_bound, findings, 0, privacy.epsilon() if privacy else None)

    def abort(self) -> None:
        self._updates.clear()

    def _blocks(self, update: Checked) -> list[Floats]:
        return [update.values(b) * update.factors[b.group] for b in self._scheme.encoding.blocks]

    def _add_up(self, result: Flat) -> tuple[Findings, float]:
        parameters, encoding = self._scheme.parameters, self._scheme.encoding
        valid, degrees = list(self._updates), np.zeros(parameters.clients)
        degrees[valid] = np.array(parameters.degrees)[valid]
        for block, *rows in zip(encoding.blocks, *self._updates.values(), strict=True):
            encoding.store(result, block, degrees[valid] @ rows / parameters.divisor(degrees))
        coefficients = degrees / parameters.divisor(degrees)
        error = (_ROUNDING * parameters.limit + encoding.step) * coefficients.sum()
        return Findings(coefficients), error

    def _select(self, result: Flat) -> tuple[Findings, float]:
        parameters, encoding = self._scheme.parameters, self._scheme.encoding
        valid, everyone, choices = list(self._updates), list(self._updates.values()), []
        if (root := checked_root(self._configuration, self._scheme)) is not None:
            everyone.append(self._blocks(root))
        for group in encoding.groups:
            blocks = encoding.blocks_of(group)
            stacks = [np.array([update[block.index] for update in everyone]) for block in blocks]
            matrix = np.sum([stack @ stack.T for stack in stacks], axis=0)
            floor = _ROUNDING * float(np.median(np.diag(matrix)))
            gram = gram_of(parameters, valid, matrix, floor=floor, blur=0.0, seed=os.urandom(32))
            choice = choose(self._configuration.rule, group, parameters, valid, gram)
            choices.append(choice)
            for block, stack in zip(blocks, stacks, strict=True):
                inputs = choice.selection.inputs[:, valid] @ stack[: len(valid)]
                encoding.store(result, block, parameters.reducer(inputs))
        error = len(valid) * parameters.limit / COEFFICIENT_SCALE  # the coefficients are rounded
        return Findings(choices[PARAMETERS].selection.coefficients, choices=choices), error
