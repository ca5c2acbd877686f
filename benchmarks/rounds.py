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


def timed_round(updates, key_holders=4, engine="native", threads=1, spool=None, **options):
    """Return the seconds by party, the result, and the bytes to and from the busiest key holder.

    The parties are "clients", "key holders", "intake" (the aggregator receiving the uploads) and
    "aggregator" (the rest of its work). `options` go to the aggregator and to each client.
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
    shared = {"roster": [member.public for member in members], "threads": threads}
    with clock("aggregator"):
        aggregator = secagg.Aggregator(
            server, updates[0], spool=spool, **committee | shared | own | options
        )
        with clock("key holders"):
            holders = {
                each.public: secagg.KeyHolder(each, aggregator.proposal, **shared, **known)
                for each in identities
            }
        aggregator.open([holder.offer for holder in holders.values()])
    traffic = Counter({h: len(aggregator.proposal) + len(h.offer) for h in holders.values()})
    for member, update in zip(members, updates, strict=True):
        with clock("clients"):
            client = secagg.Client(member, aggregator.announcement, **known, **own, **options)
            for segment in client.upload(update):
                with clock("intake"):
                    aggregator.receive(segment)
    with clock("aggregator"):
        result = aggregator.finish({name: partial(ask, each) for name, each in holders.items()})
    return seconds, result, max(traffic.values())
