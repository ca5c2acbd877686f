"""A round without encryption, for tuning and comparison: the same checks, groups and rules."""

import os

import numpy as np

from secagg.encoding.assembly import Assembly
from secagg.encoding.base import PARAMETERS, Checked
from secagg.encoding.changes import Changes
from secagg.protocol.choice import COEFFICIENT_SCALE, Findings, choose, gram_of
from secagg.protocol.configuration import Configuration
from secagg.protocol.modes import Mode
from secagg.protocol.ranges import limit_of
from secagg.protocol.schemes import Scheme, checked_root
from secagg.protocol.schemes.statements import norm_level
from secagg.ring.params import Floats
from secagg.roles.aggregator import norms
from secagg.roles.result import Result, result_of
from secagg.weights.flat import Flat

_ROUNDING = 1e-13  # a generous bound on what sums in float64 lose, relative to their terms


class PlaintextRound:
    def __init__(self, configuration: Configuration, scheme: Scheme, clip: bool) -> None:
        self._configuration, self._scheme = configuration, scheme
        self._clip = clip
        self._updates: dict[int, list[Floats]] = {}  # by client, the values of each block
        self._norms: dict[int, float] = {}
        self._largest = 0.0  # of any change

    def add(self, client: int, update: Flat) -> Checked:
        encoding = self._scheme.encoding
        checked = encoding.check(Changes(update, encoding.reference), self._clip)
        norm_level(checked.norm if self._sets_norm else 0)  # this raises as a statement would
        self._updates[client], self._norms[client] = self._blocks(checked), checked.norm
        self._largest = max([self._largest, *checked.changes.values()])
        return checked

    def finish(self) -> Result:
        scheme, privacy = self._scheme, self._configuration.privacy
        result = scheme.encoding.assembly(scheme.parameters.result_layout)
        findings = Findings(np.zeros(scheme.parameters.clients))
        if self._sets_norm:
            self._limit_norms(findings)
        is_robust = scheme.parameters.mode is Mode.ROBUST
        error = self._select(result, findings) if is_robust else self._add_up(result, findings)
        findings.warn_if_coarse()
        error += scheme.encoding.error_bound(result)
        return result_of(result.values, error, findings, 0, privacy.epsilon() if privacy else None)

    def abort(self) -> None:
        self._updates.clear()

    @property
    def _sets_norm(self) -> bool:
        return self._scheme.parameters.mode is Mode.ROBUST and not self._scheme.parameters.limit

    def _blocks(self, update: Checked) -> list[Floats]:
        return [update.values(block) for block in self._scheme.encoding.blocks]

    def _limit_norms(self, findings: Findings) -> None:
        """Treat outliers as a round does that sets its own limit."""
        levels = {client: norm_level(norm) for client, norm in self._norms.items()}
        ranges = norms.ranges_for(self._configuration, self._scheme, levels, findings)
        self._updates = {client: self._updates[client] for client in ranges.clients}
        self._largest = limit = limit_of(ranges.levels[0])
        for client, update in self._updates.items():
            for block in self._scheme.encoding.blocks_of(PARAMETERS):
                update[block.index] *= limit / max(self._norms[client], limit)

    def _add_up(self, result: Assembly, findings: Findings) -> float:
        parameters, encoding = self._scheme.parameters, self._scheme.encoding
        valid, degrees = list(self._updates), np.zeros(parameters.clients)
        degrees[valid] = np.array(parameters.degrees)[valid]
        divisor = parameters.divisor(degrees)
        truncation = len(valid) / divisor if parameters.noise else 0.0  # a step for each client
        for block, *rows in zip(encoding.blocks, *self._updates.values(), strict=True):
            encoding.store(result, block, degrees[valid] @ rows / divisor, 1.0, truncation)
        findings.coefficients = degrees / divisor
        return _ROUNDING * (parameters.limit or self._largest) * float(findings.coefficients.sum())

    def _select(self, result: Assembly, findings: Findings) -> float:
        parameters, encoding = self._scheme.parameters, self._scheme.encoding
        valid, everyone = list(self._updates), list(self._updates.values())
        if (root := checked_root(self._configuration, self._scheme)) is not None:
            everyone.append(self._blocks(root))
        for group in encoding.groups:
            blocks = encoding.blocks_of(group)
            stacks = [np.array([update[block.index] for update in everyone]) for block in blocks]
            matrix = np.sum([stack @ stack.T for stack in stacks], axis=0)
            floor = _ROUNDING * float(np.median(np.diag(matrix)))
            gram = gram_of(parameters, valid, matrix, floor=floor, blur=0.0, seed=os.urandom(32))
            choice = choose(self._configuration.rule, group, parameters, valid, gram)
            findings.choices.append(choice)
            for block, stack in zip(blocks, stacks, strict=True):
                inputs = choice.selection.inputs[:, valid] @ stack[: len(valid)]
                encoding.store(result, block, parameters.reducer(inputs), 1.0, 0.0)
        findings.coefficients = findings.choices[PARAMETERS].selection.coefficients
        limit = parameters.limit or self._largest
        return len(valid) * limit / COEFFICIENT_SCALE  # the coefficients are rounded
