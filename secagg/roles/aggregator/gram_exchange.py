"""A robust round's second exchange: it measures the updates, and runs the rule (spec §6, "Query").

With x = b − a·s a client's noisy update, the aggregator computes the terms of each ⟨x_i, x_j⟩ that
involve no key. The key holders' total gives it the rest, and nothing else.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from secagg._util.binary import raw
from secagg.encoding.base import PARAMETERS, Checked
from secagg.encoding.robust import GROUP_NAMES
from secagg.protocol.choice import Choice, choose, gram_of
from secagg.protocol.messages.framing import SignedBody
from secagg.protocol.messages.requests import Listing, Query, QueryShape
from secagg.protocol.messages.shares import hash_digest, projection_digest
from secagg.protocol.phases import Step
from secagg.protocol.schemes import checked_root
from secagg.protocol.schemes.robust import MOST_SQUARE, PROBE_LIMIT, RobustScheme
from secagg.ring import arithmetic, packing
from secagg.ring.params import MODULI, Floats, N, Residues, Words, ciphertexts_for
from secagg.ring.products import PROBES, Sums
from secagg.roles.aggregator.decryption import RobustDecryption
from secagg.roles.aggregator.exchange import ClosedRound, MaskedExchange
from secagg.roles.aggregator.products import products_of
from secagg.roles.aggregator.repeating import Repeat
from secagg.roles.aggregator.sum_exchange import SumExchange
from secagg.wire.envelope import Subject


@dataclass(frozen=True, repr=False)
class Measurement:
    """What was measured of one group, in steps of the encoding, with a row for each client."""

    matrix: Floats  # the Gram matrix, with NaN where nothing was measured
    directions: Floats  # the products with the probes, then with any root update
    parities: Floats

    def fault(self, row: int, group: str) -> str | None:
        """Return why this client's upload is invalid, if it is."""
        if self.parities[row].any():  # [Q3]
            return f"its key shares for the {group} do not belong together"
        if np.abs(self.directions[row, :PROBES]).max() > PROBE_LIMIT:  # [Q4]
            return (
                f"the {group} failed a range probe: the values are far out of range, or not under "
                "the key that was shared"
            )
        if not 0 <= self.matrix[row, row] <= MOST_SQUARE:  # [Q5]
            return f"the norm of the {group} is over its limit"
        return None


class GramExchange(MaskedExchange):
    step = Step.MEASURE

    def __init__(
        self,
        closed: ClosedRound,
        scheme: RobustScheme,
        clients: list[int],
        holders: list[int],
        repeat: Repeat,
    ) -> None:
        """Compute the aggregator's terms, which takes most of a robust round's time."""
        super().__init__(closed, holders, 1)
        self._scheme, self._repeat, self._groups = scheme, repeat, scheme.encoding.groups
        root, rooted = checked_root(closed.configuration, scheme), closed.parameters.rooted
        seeds = [closed.journal.seed(f"directions {group}") for group in self._groups]
        while True:
            sums = [products_of(closed, scheme, g, seeds[g], clients, root) for g in self._groups]
            polynomials = [each.polynomials(rooted) for each in sums]
            if (truthful := self._truthful(clients, sums)) == clients:
                break
            clients = truthful
        self._listing = Listing.of(closed.commitments, clients)
        self._shape = shape = QueryShape(closed.parameters, len(clients))
        self._rows = ciphertexts_for(len(self._groups) * sum(shape.sizes))
        self._own_terms: list[Words] = []  # what the aggregator adds to each entry of the total
        for each in sums:
            self._own_terms += [
                shape.measured(each.pairs()),
                each.directions(rooted).reshape(3, -1),
            ]
            self._own_terms.append(np.zeros((3, shape.sizes[-1]), np.uint64))  # for the parities
        self._root_squares = [self._square(root, group) for group in self._groups] if root else []
        query = Query(self._listing, closed.journal.seed("parity"), seeds, polynomials)
        self._query = self._signed(Subject.QUERY, *query.chunks(closed.parameters))

    @property
    def _request(self) -> SignedBody:
        return self._query

    def _truthful(self, clients: list[int], sums: list[Sums]) -> list[int]:
        """Reject each client that has signed another hash than its upload's. Return the rest."""
        closed, rejected = self._closed, self._closed.findings.rejected
        for row, client in enumerate(clients):  # [H9]
            signed = closed.intake.uploads[client].commitment
            hashed = np.array([each.hash_of(row) for each in sums])
            true = projection_digest(hashed[:, :-1]), hash_digest(raw(packing.pack(hashed)))
            if not signed or (signed.projection, signed.hashed) != true:
                rejected[client] = "its ciphertexts are not those that it has signed"
        truthful = [client for client in clients if client not in rejected]
        closed.parameters.require_quorum(len(truthful), rejected)
        return truthful

    def _square(self, root: Checked, group: int) -> float:
        blocks = self._scheme.blocks_of(group)
        return sum(float(np.square(self._scheme.steps(root, block)).sum()) for block in blocks)

    def _require_enough(self, answered: list[int]) -> None:
        if answered != self._holders:  # [Q2]
            need = "a measurement needs every key holder that took the shares"
            raise self._too_few(need, answered)

    def follow(self, parts: dict[int, Residues]) -> SumExchange:
        closed, findings, clients = self._closed, self._closed.findings, self._listing.clients
        numbers = arithmetic.lift(self._entries(parts)[None]).reshape(len(self._groups), -1)
        groups = [self._measurement(each) for each in numbers]
        for measurement, name in zip(groups, GROUP_NAMES, strict=False):
            for row, client in enumerate(clients):
                if fault := measurement.fault(row, name):
                    findings.rejected.setdefault(client, fault)
        valid = [row for row, client in enumerate(clients) if client not in findings.rejected]
        closed.parameters.require_quorum(len(valid), findings.rejected)  # [Q6]
        findings.choices = [self._choose(group, groups[group], valid) for group in self._groups]
        findings.coefficients = findings.choices[PARAMETERS].selection.coefficients
        matrices = [measurement.matrix for measurement in groups]
        decryption = RobustDecryption(
            closed, self._scheme, self._listing, matrices, self._repeat.earlier
        )
        return SumExchange(closed, decryption, dict.fromkeys(self._holders, 0), self._number + 1)

    def _entries(self, parts: dict[int, Residues]) -> Residues:
        """Add the aggregator's terms to the panel's total. Return residues [prime, entry]."""
        own = np.concatenate(self._own_terms, axis=1)
        answered = self._total(parts).transpose(1, 0, 2).reshape(3, self._rows * N)
        return ((own + answered[:, : own.shape[1]]) % MODULI[:, None]).astype(np.uint32)

    def _measurement(self, numbers: Floats) -> Measurement:
        shape, n = self._shape, self._shape.clients
        pairs, directions, parities = np.split(numbers, np.cumsum(shape.sizes)[:-1])
        matrix, (rows, columns) = np.full((n, n), np.nan), shape.pairs
        matrix[rows, columns] = matrix[columns, rows] = pairs
        return Measurement(matrix, directions.reshape(n, -1), parities.reshape(n, -1))

    def _choose(self, group: int, measurement: Measurement, valid: list[int]) -> Choice:
        """Run the rule on the valid rows, with what the noise adds taken off the diagonal."""
        closed, scheme, parameters = self._closed, self._scheme, self._closed.parameters
        noise, unit = scheme.noise_share(group), scheme.units[group]
        matrix = measurement.matrix[np.ix_(valid, valid)] - noise * np.eye(len(valid))
        if parameters.rooted:
            root = measurement.directions[valid, PROBES:]
            matrix = np.block([[matrix, root], [root.T, np.array([[self._root_squares[group]]])]])
        clients = [self._listing.clients[row] for row in valid]
        (floor, blur), seed = scheme.uncertainty(group), closed.journal.seed(f"buckets {group}")
        gram = gram_of(parameters, clients, matrix * unit**2, floor=floor, blur=blur, seed=seed)
        gram = replace(gram, _unseen=noise**0.5 * unit)
        amend = partial(self._repeat.selection, group, clients, gram)
        return choose(closed.configuration.rule, group, parameters, clients, gram, amend)
