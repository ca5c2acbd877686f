"""A robust round's second exchange: the query, the findings, and the rule's choice."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from secagg.ring import arithmetic
from secagg.ring.products import PROBES
from secagg.ring.params import MODULI, Floats, N, Residues, Words, ciphertexts_for
from secagg.encoding.base import PARAMETERS, Checked
from secagg.encoding.robust import GROUP_NAMES
from secagg.protocol.choice import Choice, choose, gram_of
from secagg.protocol.phases import Step
from secagg.protocol import weighing
from secagg.roles.aggregator.exchange import Desk, Masked
from secagg.protocol.messages.framing import Written
from secagg.roles.aggregator.products import products_of
from secagg.roles.aggregator.decryption import RobustRelease
from secagg.protocol.messages.requests import Listing, Query, Shape, flags
from secagg.protocol.schemes.robust import MOST_SQUARE, PROBE_LIMIT, RobustScheme
from secagg.roles.aggregator.sum_exchange import Summing
from secagg.wire.envelope import Subject


@dataclass(frozen=True, repr=False)
class Measured:
    """One group's numbers, in steps, with a row for each client."""

    matrix: Floats  # NaN where nothing was measured
    directions: Floats  # the probes, then any root
    parities: Floats

    def finding(self, client: int, name: str) -> str | None:
        if self.parities[client].any():
            return f"its key shares for the {name} do not belong together"
        if np.abs(self.directions[client, :PROBES]).max() > PROBE_LIMIT:
            return (
                f"the {name} failed a range probe: the values are far out of range, or not under "
                "the key that was shared"
            )
        if not 0 <= self.matrix[client, client] <= MOST_SQUARE:
            return f"the norm of the {name} is over its limit"
        return None


class Measuring(Masked):
    step = Step.MEASURE

    def __init__(self, desk: Desk, scheme: RobustScheme, seats: list[int], live: list[int]) -> None:
        super().__init__(desk, live, 1)
        self._scheme = scheme
        self._listing = Listing.of(desk.tickets, seats)
        self._shape = Shape(desk.terms, len(seats))
        self._groups = scheme.encoding.groups
        self._rows = ciphertexts_for(len(self._groups) * sum(self._shape.sizes))
        self._heads: list[Words] = []  # the aggregator's own term of each entry
        self._root_squares: list[float] = []

    @cached_property
    def _request(self) -> Written:
        desk, shape, root = self._desk, self._shape, self._desk.opener.job.checked_root()
        heads, polynomials = [], []
        for group in self._groups:
            sums = products_of(desk, self._scheme, group, self._listing.seats, root)
            heads += [
                shape.measured(sums.pairs()),
                sums.directions(desk.terms.rooted).reshape(3, -1),
            ]
            heads.append(np.zeros((3, shape.sizes[-1]), np.uint64))
            polynomials.append(sums.polynomials(desk.terms.rooted))
        self._heads = heads
        if root is not None:
            self._root_squares = [self._square(root, group) for group in self._groups]
        query = Query(self._listing, desk.opener.vault.seed("parity"), polynomials)
        panel = flags(self._places, len(desk.opened.offers))
        return desk.written(Subject.QUERY, panel, *query.chunks(desk.terms))

    def _square(self, root: Checked, group: int) -> float:
        blocks = self._scheme.blocks_of(group)
        return sum(float(np.square(self._scheme.steps(root, block)).sum()) for block in blocks)

    def _require_enough(self, answered: list[int]) -> None:
        if answered != self._places:
            raise self._too_few(
                "a measurement needs every key holder that took the shares", answered
            )

    def _opened(self, parts: dict[int, Residues]) -> Residues:
        """Every entry, exactly, as [prime, entry]."""
        heads = np.concatenate(self._heads, axis=1)
        answered = self._total(parts).transpose(1, 0, 2).reshape(3, self._rows * N)
        return ((heads + answered[:, : heads.shape[1]]) % MODULI[:, None]).astype(np.uint32)

    def _measured(self, numbers: Floats) -> Measured:
        shape, n = self._shape, self._shape.clients
        pairs, directions, parities = np.split(numbers, np.cumsum(shape.sizes)[:-1])
        matrix, (rows, columns) = np.full((n, n), np.nan), shape.pairs
        matrix[rows, columns] = matrix[columns, rows] = pairs
        return Measured(matrix, directions.reshape(n, -1), parities.reshape(n, -1))

    def _follow(self, parts: dict[int, Residues]) -> Summing:
        desk, tally, seats = self._desk, self._desk.tally, self._listing.seats
        numbers = arithmetic.lift(self._opened(parts)[None]).reshape(len(self._groups), -1)
        groups = [self._measured(each) for each in numbers]
        for measured, name in zip(groups, GROUP_NAMES, strict=False):
            for client, seat in enumerate(seats):
                if finding := measured.finding(client, name):
                    tally.rejected.setdefault(seat, finding)
        valid = [client for client, seat in enumerate(seats) if seat not in tally.rejected]
        desk.terms.require_quorum(len(valid), tally.rejected)
        tally.choices = [self._choose(group, groups[group], valid) for group in self._groups]
        tally.coefficients = tally.choices[PARAMETERS].selection.coefficients
        releasing = RobustRelease(desk, self._scheme, self._listing, [g.matrix for g in groups])
        return Summing(desk, releasing, dict.fromkeys(self._places, 0), self._number + 1)

    def _choose(self, group: int, measured: Measured, valid: list[int]) -> Choice:
        opener, scheme, terms = self._desk.opener, self._scheme, self._desk.terms
        noise, unit = scheme.noise_share(group), scheme.units[group]
        matrix = measured.matrix[np.ix_(valid, valid)] - noise * np.eye(len(valid))
        if terms.rooted:
            root = measured.directions[valid, PROBES:]
            matrix = np.block([[matrix, root], [root.T, np.array([[self._root_squares[group]]])]])
        seats = [self._listing.seats[client] for client in valid]
        (floor, blur), seed = scheme.uncertainty(group), opener.vault.seed(f"buckets {group}")
        gram = gram_of(terms, seats, matrix * unit**2, floor=floor, blur=blur, seed=seed)
        gram = replace(gram, _unseen=noise**0.5 * unit)
        return choose(opener.job.settings.rule, group, terms, seats, gram, weighing.applied)
