"""What a study adds: the messages of metrics, and the trail's records, head, models and memory."""

import json
import tempfile
from pathlib import Path

import secagg
from parsers.common import MODEL, SERVER, SITES, target
from parsers.v2_rounds import PLAIN, PUBLICS, body_of, fresh, long_body_of
from secagg._util.binary import Reader
from secagg.audit import chain
from secagg.audit.head import Head, Kept
from secagg.audit.seen import Seen
from secagg.errors import MessageError
from secagg.audit.models import read_model, signed_model
from secagg.roles.aggregator.metrics import Evaluating
from secagg.protocol.messages.framing import ENVELOPE, Written
from secagg.protocol.messages.metrics import Request, Slip, metrics_id
from secagg.wire.envelope import Subject

ID, EVALUATION = metrics_id(PLAIN.opened), Evaluating(SERVER, PLAIN.opened, PLAIN.sealing)
SLIP = Slip.signed_by(SITES[0], PLAIN.opened, {"é": 0.5, "loss": -3.0}, 5)
SERIES = ENVELOPE.parse(SLIP, Subject.UPLOAD).series


@target(body_of(SLIP))
def metrics_slip(data):
    slip = ENVELOPE.signed(SITES[0], Subject.UPLOAD, ID, data, series=SERIES)
    assert EVALUATION.seat_of(slip, SITES[0].public) == 0
    EVALUATION.poll([slip], PUBLICS)


@target(long_body_of(list(EVALUATION.poll([SLIP], PUBLICS).request(PUBLICS[0]))))
def metrics_request(data):
    holder = fresh(PLAIN.steps[0].holders[0])
    holder.answer_metrics(Written.of(SERVER, Subject.SUM, ID, data).messages)
    parsed = Request.read(Reader(data, "it"), PLAIN.opened.proposal, holder.offer)
    assert b"".join(parsed.chunks()) == data


def loaded(data):
    try:
        return json.loads(data)
    except ValueError:
        raise MessageError("malformed", "it is not JSON") from None


FIELDS = {"round": 1, "metrics": {"a": 0.5}, "sites": [{"name": "é", "coefficient": 1}]}
RECORD = chain.sealed(FIELDS, chain.START, SERVER)


@target(chain.canonical(RECORD))
def trail_record(data):
    if (found := chain.Chain([loaded(data)], 1, SERVER.public)).faults:
        raise MessageError("rewritten", str(found.faults[0]))
    assert found.digests == {1: chain.digest_of(RECORD)}


HEAD = Head(kept={0: Kept.of(secagg.Weights(MODEL), [], 0)})


@target(chain.canonical(HEAD.signed_by(SERVER)))
def trail_head(data):
    assert Head.verified(loaded(data), SERVER.public) == HEAD


SIGNED, *SEGMENTS = signed_model(SERVER, 3, secagg.Weights(MODEL))


@target(SIGNED)
def trail_model(data):
    read_model([data, *SEGMENTS], SERVER.public, 3)
    assert data == SIGNED


FOLDER = tempfile.TemporaryDirectory()
Seen(Path(FOLDER.name)).keep(chain.Chain([RECORD], 1, SERVER.public))


@target(Path(FOLDER.name, "seen").read_bytes())
def trail_seen(data):
    Path(FOLDER.name, "seen").write_bytes(data)
    Seen(Path(FOLDER.name)).recall()
