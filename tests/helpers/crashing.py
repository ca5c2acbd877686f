"""A party that is killed with -9 at each moment that the file `NAME.plan` lists, and starts again.

A moment is "before STEP" or "after STEP", and `NAME.deaths` has those that have passed. Each life
is a fork of a process that has only loaded the code. Every decryption of a sum, or answer towards
one, is noted in `decryptions`.
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import secagg
from secagg.audit.checkpoint import Checkpoint
from secagg.cli import main
from secagg.cli.app import app  # noqa: F401
from secagg.storage.ledger import FileLedger
from secagg.net import aggregator, key_holder, rounds, site  # noqa: F401
from secagg.net.server.history import History
from secagg.net.site import joining
from secagg.net.remote_key_holder import RemoteKeyHolder
from secagg.protocol.v1.key_holder import Holding
from secagg.protocol.v1.messages import Announcement
from secagg.protocol.v1.robust import decrypting, verdict
from secagg.protocol.v1.robust.selecting import QueryExchange
from secagg.protocol.v2 import key_holder as member
from secagg.roles import Aggregator, KeyHolder
from secagg.rules.optimisers import Optimiser

STEPS = {
    "announce": (RemoteKeyHolder, "announce"),
    "open": (Aggregator, "open"),
    "receive": (Aggregator, "receive"),
    "close": (Aggregator, "close"),
    "accept": (Aggregator, "accept"),
    "select": (QueryExchange, "follow"),
    "conclude": (Aggregator, "_conclude"),
    "end": (rounds.Rounds, "_end"),
    "make key": (Announcement, "signed_by"),
    "decrypt products": (verdict, "_decrypt"),
    "measure": (Holding, "_measure"),
    "decrypt": (decrypting, "release"),
    "answer": (KeyHolder, "answer"),
    "offer": (member.Invited, "accept"),
    "join": (joining, "join"),
    "shares": (member.Holding, "_open"),
    "query": (member.Holding, "_measure"),
    "sum": (member.Holding, "_add"),
    "step": (Optimiser, "step"),
    "order": (History, "order_rollback"),
    "restore": (History, "restored"),
    "commit": (History, "end"),
    "charge": (FileLedger, "charge"),
    "link": (os, "link"),  # by which a whole file gets its name
    "head": (Checkpoint, "signed_by"),  # within a round's transaction, after its model and record
}


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def note(path, *words):
    with open(path, "a") as file:
        print(*words, file=file)


def check(moment):
    if lines(f"{NAME}.plan")[len(lines(f"{NAME}.deaths")) :][:1] == [moment]:
        note(f"{NAME}.deaths", moment)
        os.kill(os.getpid(), signal.SIGKILL)


def arm(name, owner, attribute):
    real = getattr(owner, attribute)

    def armed(*arguments, **options):
        check(f"before {name}")
        if name == "decrypt":
            head = arguments[-1]._series.head
            note("decryptions", head.round_id.hex(), head.digest.hex())
        result = real(*arguments, **options)
        if name == "sum":
            note("decryptions", arguments[1].round_id.hex(), arguments[0]._state.summed.hex())
        check(f"after {name}")
        if name in ("answer", "accept"):
            check(f"after it is {arguments[0].phase}")
        return result

    setattr(owner, attribute, armed)


def train(step):
    def progress(sent, total):
        check("amid upload" if sent < total else "after upload")

    with secagg.connect("federation.toml", identity=f"{NAME}.key", threads=1) as connection:
        for current in connection.rounds(model := {}):
            if current.submit({"w": model["w"] + step}, degree=1, progress=progress):
                note(f"{NAME}.acknowledged", current.number)
    np.save(f"{NAME}.npy", model["w"])


if __name__ == "__main__":
    is_site = sys.argv[1] == "site"
    NAME = sys.argv[2]
    for holders in (None, 3):  # which loads the kernels
        secagg.aggregate([[1.0]] * 2, rule=secagg.rules.NormClip(), threads=1, key_holders=holders)
    for name, (owner, attribute) in STEPS.items():
        arm(name, owner, attribute)
    while child := os.fork():
        Path(f"{NAME}.pid").write_text(str(child))
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)

    train(np.float32(sys.argv[3])) if is_site else main()
