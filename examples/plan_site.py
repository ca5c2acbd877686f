"""A site that trains from a plan. It has its data and the plan's files, but no model class.

plan_training.py starts this script, and exchanges the round's messages with it over standard input
and output. Each line is a JSON list of messages in hexadecimal.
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


def main(data, folder, digest, aggregator, key_holder, *degrees):
    """Train on the records in `data`, and send the encrypted update.

    The other arguments are what the parties have agreed in advance: the digest of the plan that
    this site has read and approved, the servers' identities, and each site's sample count.
    """
    identity, records = secagg.Identity.generate(), np.load(data)
    x, y = records["x"], records["y"]
    plan = Plan.load(folder, digest=bytes.fromhex(digest))
    send(identity.public)
    (announcement,) = receive()
    client = secagg.Client(  # this raises if the round differs from what was agreed
        identity,
        announcement,
        aggregator=bytes.fromhex(aggregator),
        key_holders=[bytes.fromhex(key_holder)],
        degrees=[int(degree) for degree in degrees],
        min_clients=2,
        reference=plan.state,
        plan=plan.digest,
    )
    run = plan.start()
    for start in range(0, len(y), 32):  # the last batch is shorter
        run(x[start : start + 32], y[start : start + 32])
    send(*client.statement(run.state))
    (ranges,) = receive()
    send(*client.upload(run.state, ranges=ranges))


if __name__ == "__main__":
    main(*sys.argv[1:])
