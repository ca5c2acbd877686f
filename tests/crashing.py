"""Run the command, and `kill -9` it where the file `crash` says: "before NAME" or "after NAME".

It also notes each decryption of a sum in the file `decryptions`.
"""

import os
import signal
from pathlib import Path

from secagg.cli import main
from secagg.net import rounds
from secagg.net.key_holder import RemoteKeyHolder
from secagg.roles import KeyHolder, measuring, opening

POINTS = {
    "announce": (RemoteKeyHolder, "announce"),
    "receive": (rounds.ReplayableAggregator, "receive"),
    "close": (rounds.ReplayableAggregator, "close"),
    "select": (rounds.ReplayableAggregator, "_select"),
    "conclude": (rounds.ReplayableAggregator, "_conclude"),
    "end": (rounds.Rounds, "_end"),
    "make key": (KeyHolder, "_announce"),
    "open products": (measuring, "_open"),
    "measure": (KeyHolder, "_measure"),
    "decrypt": (opening, "open_robust"),
    "answer": (KeyHolder, "answer"),
}


def check(moment):
    order = Path("crash")
    if order.exists() and order.read_text() == moment:
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def arm(name, owner, attribute):
    real = getattr(owner, attribute)

    def armed(*arguments):
        check(f"before {name}")
        if name == "decrypt":
            with open("decryptions", "a") as file:
                print(arguments[0].head.round_id.hex(), arguments[0].head.digest.hex(), file=file)
        result = real(*arguments)
        check(f"after {name}")
        if name == "answer":
            check(f"after it is {arguments[0].phase}")
        return result

    setattr(owner, attribute, armed)


if __name__ == "__main__":
    for name, (owner, attribute) in POINTS.items():
        arm(name, owner, attribute)
    main()
