"""A coordinator sends a training step to two sites as a plan, and aggregates their updates.

A plan is a traced function with its initial weights, so the sites need none of the model's code.
Each site is a process that runs plan_site.py. docs/guides/plans.md explains plans.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from datasets import digits
from torch import nn

import secagg
from secagg.torch import Plan, set_weights


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Unflatten(1, (1, 28, 28)),
            nn.Conv2d(1, 8, 5),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(8 * 12 * 12, 10),
        )


def loss(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def optimizer(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def receive(site):
    line = site.stdout.readline()
    if not line:
        raise SystemExit("a site stopped; its error is above")
    return [bytes.fromhex(message) for message in json.loads(line)]


def exchange(aggregator, sites, message):
    """Send each site a message, and give the segments of its reply to the aggregator."""
    for site in sites:
        print(json.dumps([message.hex()]), file=site.stdin, flush=True)
    for site in sites:
        for segment in receive(site):
            aggregator.receive(segment)


def one_round(plan, shards):
    """Start a site for each shard of data, run one round, and return its result.

    This process plays both the aggregator and the only key holder. In a real deployment they must
    be separate parties, because together they can read every update.
    """
    server, holder = secagg.Identity.generate(), secagg.Identity.generate()
    degrees = [len(y) for _, y in shards]
    with ExitStack() as stack:
        folder, sites = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        plan.save(folder / "plan")
        for number, (x, y) in enumerate(shards):
            np.savez(data := folder / f"site{number}.npz", x=x, y=y)
            command = [sys.executable, Path(__file__).with_name("plan_site.py"), data]
            command += [
                folder / "plan",
                plan.digest.hex(),
                server.public.hex(),
                holder.public.hex(),
            ]
            command += map(str, degrees)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            sites.append(stack.enter_context(subprocess.Popen(command, **pipes)))
        parties = {"roster": [receive(site)[0] for site in sites], "key_holders": [holder.public]}
        parties["min_clients"] = 2  # so each site could work out the other's update from the result
        aggregator = secagg.Aggregator(
            server, **parties, degrees=degrees, reference=plan.state, plan=plan.digest
        )
        key_holder = secagg.KeyHolder(
            holder, aggregator.proposal, aggregator=server.public, **parties
        )
        aggregator.open([key_holder.offer])
        exchange(aggregator, sites, aggregator.announcement)  # they train, and send statements
        exchange(aggregator, sites, aggregator.settle(key_holder.answer))  # they upload
        result = aggregator.finish(key_holder.answer)
        key_holder.abort()  # this deletes the holder's key and its shares
        return result


def main():
    torch.manual_seed(0)
    x, y, test_x, test_y = digits()
    model = Net()
    plan = Plan(loss, model, optimizer=optimizer).build(x[:32], y[:32], trace_autograd=True)
    result = one_round(plan, [(x[:2500], y[:2500]), (x[2500:], y[2500:])])
    set_weights(model, result.weights)
    guesses = model.eval()(torch.from_numpy(test_x)).argmax(1).numpy()
    print(f"{plan}, {len(plan.to_bytes()):,} bytes")
    print(f"accuracy after one round: {np.mean(guesses == test_y):.1%}")


if __name__ == "__main__":
    main()
