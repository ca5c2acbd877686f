"""A key holder's answers in protocol 2, through `Aggregator.accept`. The others' are honest."""

import numpy as np

from parsers.common import named
from parsers.v2_rounds import HOLDERS, PLAIN, PUBLICS, ROBUST, SINGLE, long_body_of
from secagg._util.binary import Reader, pack, raw
from secagg.ring import packing
from secagg.ring.params import MODULI, N
from secagg.protocol.messages import answers
from secagg.protocol.messages.framing import ENVELOPE, Written
from secagg.wire.envelope import Subject
from secagg.wire.sealing import masked


def request_of(step):
    return ENVELOPE.parse(step.answers[PUBLICS[0]][0], Subject.ANSWER).series


def accept(played, step, *body):
    frame = HOLDERS[0], Subject.ANSWER, played.round_id
    written = Written.of(*frame, *body, answers=request_of(step))
    (aggregator := played.before(step)).accept(step.answers | {PUBLICS[0]: written.messages})
    return aggregator


def answer_target(name, played, number):
    step = played.steps[number]
    body = long_body_of(step.answers[PUBLICS[0]])

    @named(name, body[:64])
    def parse(data):
        accept(played, step, data, body[64:])


answer_target("v2_plain_shares_answer", PLAIN, 0)
answer_target("v2_robust_shares_answer", ROBUST, 0)
answer_target("v2_query_answer", ROBUST, 1)
answer_target("v2_plain_sum_answer", PLAIN, 1)
answer_target("v2_robust_sum_answer", SINGLE, 2)


def measurement_target(name, played):
    """A change of bytes is garbage modulo Q, and so never reaches the rule. A chosen shift does."""
    step, key = played.steps[1], played.sealing
    request = request_of(step)
    reader = Reader(long_body_of(step.answers[PUBLICS[0]]), "it")
    honest = answers.unsealed(reader, step.exchange._rows, key, played.opened, 0, request)
    seal = answers._seal(key, played.opened.offers[0].key, played.opened, 0, request)

    @named(name, b"".join(pack("HbB", entry, 1, 8) for entry in range(6)))
    def parse(data):
        """Each four bytes add m·2^e to one entry. The seed has those of the Gram matrix."""
        reader, value = Reader(data, "it"), honest.astype(np.int64)
        while reader._rest:
            entry, mantissa, exponent = reader.unpack("HbB")
            value[0, :, entry % N] += [(mantissa << exponent % 88) % int(p) for p in MODULI]
        packed = packing.pack((value % MODULI.astype(np.int64)[:, None]).astype(np.uint32))
        accept(played, step, raw(masked(seal, 0, raw(packed)))).request(PUBLICS[0])


measurement_target("v2_measurement", ROBUST)
measurement_target("v2_weighted_measurement", SINGLE)
