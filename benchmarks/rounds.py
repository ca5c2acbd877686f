"""Runs a round through the public roles, and times each party separately."""

import time
from collections import Counter
from contextlib import contextmanager
from functools import partial

import numpy as np

import secagg


def random_updates(clients, values):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(values, np.float32) / 100 for _ in range(clients)]


def fine_tuned(clients, values):
    """Return updates that are near a model, as ten steps of Adam at 2e-5 leave them, and options
    for a round with that reference and stated sample counts."""
    rng = np.random.default_rng(0)
    model = rng.standard_normal(values, np.float32) / 20
    updates = [model + rng.uniform(-2e-4, 2e-4, values).astype("f4") for _ in range(clients)]
    counts = [1000 + 100 * client for client in range(clients)]
    return updates, {"reference": secagg.Weights(model), "max_degree": 1_000_000, "counts": counts}


def timed_round(
    updates,
    key_holders=4,
    engine="native",
    threads=1,
    spool=None,
    counts=None,
    then=lambda aggregator, client, update: None,
    **options,
):
    """Return the seconds by party, the result, and the bytes to and from the busiest key holder.

    The parties are "clients", "key holders", "intake" (the aggregator receiving the uploads) and
    "aggregator" (the rest of its work). `options` go to the aggregator and to each client,
    and `counts` are the sample counts that the clients state. `then` gets the finished round.
    """
    seconds, stack = Counter(), []

    @contextmanager
    def clock(party):
        """Charge the block to `party`, and take that time off the enclosing block's party."""
        start = time.perf_counter()
        stack.append(party)
        yield
        seconds[stack.pop()] += (spent := time.perf_counter() - start)
        if stack:
            seconds[stack[-1]] -= spent

    def clocked(party, messages):
        """Charge `party` for making these messages, which it does only as they are read."""
        while True:
            with clock(party):
                message = next(messages, None)
            if message is None:
                return
            yield message

    def counted(holder, messages):
        for message in messages:
            traffic[holder] += len(message)
            yield message

    def ask(holder, request):
        with clock("key holders"):
            answer = holder.answer(counted(holder, clocked("aggregator", request)))
            return list(counted(holder, answer))

    server, *members = (secagg.Identity.generate() for _ in range(len(updates) + 1))
    identities = [secagg.Identity.generate() for _ in range(key_holders)]
    committee = {"key_holders": [each.public for each in identities]}
    known = committee | {"aggregator": server.public}
    own = {"engine": engine, "threads": threads}
    agreed = {key: options[key] for key in options.keys() & {"min_clients"}}
    shared = {"roster": [member.public for member in members], "threads": threads}
    with clock("aggregator"):
        aggregator = secagg.Aggregator(
            server, updates[0], spool=spool, **committee | shared | own | options
        )
        with clock("key holders"):
            holders = {
                each.public: secagg.KeyHolder(each, aggregator.proposal, **shared | known | agreed)
                for each in identities
            }
        aggregator.open([holder.offer for holder in holders.values()])
    traffic = Counter({h: len(aggregator.proposal) + len(h.offer) for h in holders.values()})
    asks = {name: partial(ask, each) for name, each in holders.items()}

    def send(segments):
        for segment in segments:
            with clock("intake"):
                aggregator.receive(segment)

    with clock("clients"):
        joining = aggregator.announcement
        clients = [secagg.Client(member, joining, **known, **own, **options) for member in members]
        everyone = list(zip(clients, updates, counts or [None] * len(updates), strict=True))
        for client, update, count in everyone:
            send(client.statement(update, degree=count))
        with clock("aggregator"):
            ranges = aggregator.settle(asks)
        for client, update, count in everyone:
            send(client.upload(update, degree=count, ranges=ranges))
    with clock("aggregator"):
        result = aggregator.finish(asks)
    then(aggregator, clients[0], updates[0])
    return seconds, result, max(traffic.values())
