"""A party that is killed with -9 at each moment that the file `NAME.plan` lists, and starts again.

A moment is "before STEP" or "after STEP", with "of statements" if a role is at those. `NAME.deaths`
has the moments that have passed. Each life is a fork of a process that has only loaded the code.
Each key holder's answer to a request for a sum is noted in `decryptions`.
"""

import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np

import secagg
from secagg.audit.checkpoint import Checkpoint
from secagg.audit.sums import SumsCheckpoint
from secagg.cli import main
from secagg.cli.app import app  # noqa: F401
from secagg.net.server import routes  # noqa: F401
from secagg.net.server.history import History
from secagg.net.server.round import Round
from secagg.net.server.rounds import Rounds
from secagg.net.server.sum_history import SumHistory
from secagg.net.site import api, joining, stating  # noqa: F401
from secagg.net.site.routes import AggregatorRoutes
from secagg.roles import AggregatorRole, KeyHolderRole
from secagg.rules.optimisers import Optimiser
from secagg.storage.journals import StatedUpdates
from secagg.storage.ledger import FileLedger
from secagg.sums.entries import Entry

DYING = threading.Lock()
STEPS = {
    "open": (AggregatorRole, "open"),
    "announce": (Round, "store_announcement"),
    "receive": (AggregatorRole, "receive"),
    "close": (AggregatorRole, "close"),
    "accept": (AggregatorRole, "accept"),
    "ranges": (AggregatorRole, "_set_ranges"),
    "conclude": (AggregatorRole, "_conclude"),
    "end": (Rounds, "_end"),
    "answer": (KeyHolderRole, "answer"),
    "offer": (KeyHolderRole, "accept"),
    "join": (joining, "join"),
    "mark": (StatedUpdates, "add"),
    "segment": (AggregatorRoutes, "send_segment"),
    "wait": (stating, "_wait"),
    "shares": (KeyHolderRole, "_take_shares"),
    "query": (KeyHolderRole, "_measure"),
    "sum": (KeyHolderRole, "_add_keys"),
    "step": (Optimiser, "step"),
    "order": (History, "order_rollback"),
    "restore": (History, "restored"),
    "commit": (History, "end"),
    "charge": (FileLedger, "charge"),
    "enter": (Entry, "enter"),
    "sum's segment": (AggregatorRoutes, "send_sum_segment"),
    "begin sum": (SumHistory, "begin"),
    "commit sum": (SumHistory, "end"),
    "sums' checkpoint": (SumsCheckpoint, "signed_by"),  # in a sum's transaction
    "link": (os, "rename"),  # by which a whole file gets its name
    "checkpoint": (Checkpoint, "signed_by"),  # in a round's transaction, after all else
}


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def note(path, *words):
    with open(path, "a") as file:
        print(*words, file=file)


def check(moment):
    with DYING:  # or two threads could note the same death
        if lines(f"{NAME}.plan")[len(lines(f"{NAME}.deaths")) :][:1] == [moment]:
            note(f"{NAME}.deaths", moment)
            os.kill(os.getpid(), signal.SIGKILL)


def stage(role):
    is_stating = isinstance(role, AggregatorRole) and role.phase in ("stating", "ranging")
    if isinstance(role, KeyHolderRole) and role._state.opening:
        is_stating = role._state.opening.is_for_statements
    return " of statements" * is_stating


def arm(name, owner, attribute):
    real = getattr(owner, attribute)

    def armed(*arguments, **options):
        role = arguments[0] if arguments else None
        check(f"before {name}{(before := stage(role))}")
        result = real(*arguments, **options)
        if name == "sum":
            note("decryptions", arguments[1].round_id.hex(), arguments[0]._state.sum_pin.hex())
        check(f"after {name}{stage(role) if isinstance(role, KeyHolderRole) else before}")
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


def regress(formula):
    frame = pandas.read_pickle(f"{NAME}.pickle")
    with secagg.connect("federation.toml", identity=f"{NAME}.key", threads=1) as connection:
        fit = stats.glm(connection, frame, formula, family="binomial")
    np.save(f"{NAME}.npy", [fit.params, fit.bse])


if __name__ == "__main__":
    is_site = sys.argv[1] in ("site", "analyst")
    if sys.argv[1] == "analyst":
        import pandas

        from secagg import stats
    NAME = sys.argv[2] if is_site else Path(sys.argv[sys.argv.index("-i") + 1]).stem
    secagg.aggregate([[1.0]] * 2, rule=secagg.rules.NormClip(), threads=1)  # loads the kernels
    if "[privacy]" in Path("federation.toml").read_text():  # the accountant takes seconds to load
        secagg.Privacy(clip_norm=1, noise_multiplier=1).epsilon()
    for name, (owner, attribute) in STEPS.items():
        arm(name, owner, attribute)
    while child := os.fork():
        Path(f"{NAME}.pid").write_text(str(child))
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)

    if sys.argv[1] == "analyst":
        regress(sys.argv[3])
    else:
        train(np.float32(sys.argv[3])) if is_site else main()
