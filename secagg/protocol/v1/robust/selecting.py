"""The aggregator's first exchange: it asks for a verdict, and runs the rule on it."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from secagg._util.binary import pack
from secagg.ckks.gram import Products
from secagg.ckks.params import Floats, Words
from secagg.ckks.weighted import weighted_sum
from secagg.encoding.base import PARAMETERS, Block
from secagg.protocol.choice import COEFFICIENT_SCALE, Choice, choose, gram_of
from secagg.protocol.interface import Answers
from secagg.protocol.phases import Step
from secagg.protocol.spool import Stored
from secagg.protocol.v1.desk import Asking, Desk
from secagg.protocol.v1.robust.geometry import Geometry, sum_noise
from secagg.protocol.v1.robust.query import compute_query, query_head, query_messages
from secagg.protocol.v1.robust.verdict import Verdict
from secagg.protocol.v1.scheme import Scheme
from secagg.protocol.v1.summing import Sum, SumExchange
from secagg.rules.base import Selection
from secagg.wire.envelope import Subject


class QueryExchange(Asking[Verdict]):
    step = Step.MEASURE

    def __init__(self, desk: Desk, scheme: Scheme) -> None:
        super().__init__(desk)
        self._scheme = scheme
        self._geometry: Geometry = scheme.geometry()
        self._senders = desk.intake.complete()
        self._writer = desk.request(Subject.QUERY, query_head(scheme.terms.clients, self._senders))
        self._query: list[Products] = []

    def request(self, holder: bytes) -> Iterator[bytes]:
        if not self._query:
            self._query = self._measure()
        return query_messages(self._writer, self._query, self._desk.opener.compute.threads)

    def _measure(self) -> list[Products]:
        intake, opener, clients = self._desk.intake, self._desk.opener, len(self._senders)
        root, pairs = opener.job.checked_root(), len(self._geometry.pairs(clients))
        engine = opener.compute.engine(self._desk.announcement.key, pairs)

        def stored(block: Block) -> list[Stored]:
            rows = intake.stored(self._senders, block.index)
            if root is not None:
                rows.append(intake.park(block.index, self._scheme.encrypt(root, block, 1, engine)))
            return rows

        return compute_query(self._geometry, clients, stored, engine, opener.compute)

    def read(self, answers: Answers) -> Verdict:
        series = self._desk.answer_to(self._writer, self._desk.sole(answers), Subject.VERDICT)
        series.end()
        return Verdict.read(series.head.reader(), self._geometry, self._senders)

    def follow(self, answer: Verdict) -> SumExchange:
        tally = self._desk.tally
        tally.rejected |= answer.rejected
        self._scheme.terms.require_quorum(len(answer.valid), tally.rejected)
        tally.choices = [self._choose(answer, group) for group in self._geometry.groups]
        selections = [choice.selection for choice in tally.choices]
        tally.coefficients = selections[PARAMETERS].coefficients
        sums = [list(map(_weighted, selection.sums)) for selection in selections]
        return SumExchange(self._desk, b"".join(map(_selection_bytes, selections)), sums)

    def _choose(self, verdict: Verdict, group: int) -> Choice:
        opener, geometry, terms = self._desk.opener, self._geometry, self._scheme.terms
        matrix = verdict.matrix(geometry, group) * geometry.units[group] ** 2
        floor, blur = geometry.uncertainty(group)
        seed = opener.vault.seed(f"buckets {group}")
        gram = gram_of(terms, verdict.valid, matrix, floor=floor, blur=blur, seed=seed)
        return choose(opener.job.settings.rule, group, terms, verdict.valid, gram)


def _multipliers(coefficients: Floats) -> Words:
    return np.rint(coefficients * COEFFICIENT_SCALE).astype(np.uint64)


def _weighted(coefficients: Floats) -> Sum:
    members = np.flatnonzero(coefficients).tolist()
    add = partial(weighted_sum, multipliers=_multipliers(coefficients[members]).tolist())
    return Sum(members, add, float(sum_noise(coefficients)))


def _selection_bytes(selection: Selection) -> bytes:
    mix = np.zeros((0, 0)) if selection.mix is None else selection.mix
    sizes = pack("II", len(selection.sums), len(mix))
    return sizes + _multipliers(selection.sums).tobytes() + mix.tobytes()
