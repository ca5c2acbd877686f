"""Run the command, and `kill -9` it where the file `crash` says: "before NAME" or "after NAME".

It also notes each decryption of a sum in the file `decryptions`.
"""

import os
import signal
from pathlib import Path

from secagg.cli import main
from secagg.net import rounds
from secagg.net.remote_key_holder import RemoteKeyHolder
from secagg.protocol.v1.key_holder import Holding
from secagg.protocol.v1.messages import Announcement
from secagg.protocol.v1.robust import decrypting, verdict
from secagg.protocol.v1.robust.selecting import QueryExchange
from secagg.roles import Aggregator, KeyHolder

POINTS = {
    "announce": (RemoteKeyHolder, "announce"),
    "receive": (Aggregator, "receive"),
    "close": (Aggregator, "close"),
    "select": (QueryExchange, "follow"),
    "conclude": (Aggregator, "_conclude"),
    "end": (rounds.Rounds, "_end"),
    "make key": (Announcement, "signed_by"),
    "decrypt products": (verdict, "_decrypt"),
    "measure": (Holding, "_measure"),
    "decrypt": (decrypting, "release"),
    "answer": (KeyHolder, "answer"),
}


def check(moment):
    order = Path("crash")
    if order.exists() and order.read_text() == moment:
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def arm(name, owner, attribute):
    real = getattr(owner, attribute)

    def armed(*arguments, **options):
        check(f"before {name}")
        if name == "decrypt":
            head = arguments[-1]._series.head
            with open("decryptions", "a") as file:
                print(head.round_id.hex(), head.digest.hex(), file=file)
        result = real(*arguments, **options)
        check(f"after {name}")
        if name == "answer":
            check(f"after it is {arguments[0].phase}")
        return result

    setattr(owner, attribute, armed)


if __name__ == "__main__":
    for name, (owner, attribute) in POINTS.items():
        arm(name, owner, attribute)
    main()
