"""The audit log: its records and checkpoint, signed models, and a reader's memory of the log."""

import json
import tempfile
from pathlib import Path

import secagg
from parsers.common import MODEL, SERVER, target
from secagg.audit import chain
from secagg.audit.checkpoint import Checkpoint, KeptModel
from secagg.audit.models import read_model, signed_model
from secagg.audit.seen import SeenRecords
from secagg.errors import MessageError


def loaded(data):
    try:
        return json.loads(data)
    except ValueError:
        raise MessageError("malformed", "it is not JSON") from None


FIELDS = {"round": 1, "metrics": {"a": 0.5}, "sites": [{"name": "é", "coefficient": 1}]}
RECORD = chain.signed_record(FIELDS, chain.START, SERVER)


@target(chain.canonical(RECORD))
def audit_record(data):
    if (found := chain.Chain([loaded(data)], 1, SERVER.public)).faults:
        raise MessageError("rewritten", str(found.faults[0]))
    assert found.digests == {1: chain.digest_of(RECORD)}


HEAD = Checkpoint(kept={0: KeptModel.of(secagg.Weights(MODEL), [], [], 0)})


@target(chain.canonical(HEAD.signed_by(SERVER)))
def audit_checkpoint(data):
    assert Checkpoint.verified(loaded(data), SERVER.public) == HEAD


SIGNED, *SEGMENTS = signed_model(SERVER, 3, secagg.Weights(MODEL))


@target(SIGNED)
def audit_model(data):
    read_model([data, *SEGMENTS], SERVER.public, 3)
    assert data == SIGNED


FOLDER = tempfile.TemporaryDirectory()
SeenRecords(Path(FOLDER.name)).keep(chain.Chain([RECORD], 1, SERVER.public))


@target(Path(FOLDER.name, "seen").read_bytes())
def audit_seen(data):
    Path(FOLDER.name, "seen").write_bytes(data)
    SeenRecords(Path(FOLDER.name)).recall()
