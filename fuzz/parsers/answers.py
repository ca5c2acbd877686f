"""A key holder's answers as the aggregator reads them. The other key holders' are honest."""

import numpy as np

from parsers.common import named
from parsers.rounds import HOLDERS, LINEAR, PUBLICS, ROBUST, SINGLE, long_body_of
from secagg._util.binary import Reader, pack, raw
from secagg.protocol.messages import answers
from secagg.protocol.messages.framing import SignedBody
from secagg.ring import packing
from secagg.ring.params import MODULI, N
from secagg.wire.envelope import Message, Subject
from secagg.wire.sealing import apply_seal


def request_of(step):
    return Message.parse(step.answers[PUBLICS[0]][0], Subject.ANSWER).series


def accept(played, step, *body):
    frame = HOLDERS[0], Subject.ANSWER, played.round_id
    written = SignedBody.of(*frame, *body, answers=request_of(step))
    (aggregator := played.before(step)).accept(step.answers | {PUBLICS[0]: written.messages})
    return aggregator


def answer_target(name, played, number):
    step = played.steps[number]
    body = long_body_of(step.answers[PUBLICS[0]])

    @named(name, body[:64])
    def parse(data):
        accept(played, step, data, body[64:])


answer_target("linear_shares_answer", LINEAR, 0)
answer_target("robust_shares_answer", ROBUST, 0)
answer_target("query_answer", ROBUST, 1)
answer_target("linear_sum_answer", LINEAR, 1)
answer_target("robust_sum_answer", SINGLE, 2)


def measurement_target(name, played):
    """Shift chosen entries. Changed bytes would be garbage modulo Q, and never reach the rule."""
    step, key = played.steps[1], played.sealing
    request = request_of(step)
    reader = Reader(long_body_of(step.answers[PUBLICS[0]]), "it")
    honest = answers.unsealed_answer(reader, step.exchange._rows, key, played.opening, 0, request)
    seal = answers._seal(key, played.opening.offers[0].key, played.opening, 0, request)

    @named(name, b"".join(pack("HbB", entry, 1, 8) for entry in range(6)))
    def parse(data):
        """Each four bytes add m·2^e to one entry. The seed has those of the Gram matrix."""
        reader, value = Reader(data, "it"), honest.astype(np.int64)
        while reader._rest:
            entry, mantissa, exponent = reader.unpack("HbB")
            value[0, :, entry % N] += [(mantissa << exponent % 88) % int(p) for p in MODULI]
        packed = packing.pack((value % MODULI.astype(np.int64)[:, None]).astype(np.uint32))
        accept(played, step, raw(apply_seal(seal, 0, raw(packed)))).request(PUBLICS[0])


measurement_target("measurement", ROBUST)
measurement_target("weighted_measurement", SINGLE)
