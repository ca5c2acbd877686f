"""A site that trains from a plan. It has no model class: only its data and the plan's bytes.

plan_training.py starts it, and speaks to it in lines of JSON with bytes as hexadecimal.
"""

import json
import sys

import numpy as np

import secagg
from secagg.torch import Plan


def send(*messages):
    print(json.dumps([message.hex() for message in messages]), flush=True)


def receive():
    return [bytes.fromhex(message) for message in json.loads(sys.stdin.readline())]


def main(data, folder, digest, key_holder):
    """`digest` is that of the plan which this site's auditor has read and approved."""
    identity, records = secagg.Identity.generate(), np.load(data)
    x, y = records["x"], records["y"]
    plan = Plan.load(folder, digest=bytes.fromhex(digest))
    send(identity.public)
    (announcement,) = receive()
    client = secagg.Client(
        identity,
        announcement,
        key_holder=bytes.fromhex(key_holder),
        reference=plan.state,
        plan=plan.digest,
    )
    run = plan.start()
    for start in range(0, len(y), 32):  # the last batch is shorter
        run(x[start : start + 32], y[start : start + 32])
    send(*client.upload(run.state))


if __name__ == "__main__":
    main(*sys.argv[1:])
