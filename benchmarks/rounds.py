"""A round through the public roles, with each party's time kept apart."""

import time
from collections import Counter
from contextlib import contextmanager

import numpy as np

import secagg


def random_updates(clients, values):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(values, np.float32) / 100 for _ in range(clients)]


def timed_round(updates, engine="native", threads=1, **options):
    """Seconds for the clients, the aggregator's intake, its sums and products, and the key
    holder."""
    seconds, stack = Counter(), []

    @contextmanager
    def clock(party):
        start = time.perf_counter()
        stack.append(party)
        yield
        seconds[stack.pop()] += (spent := time.perf_counter() - start)
        if stack:
            seconds[stack[-1]] -= spent

    def clocked(party, messages):
        while True:
            with clock(party):
                message = next(messages, None)
            if message is None:
                return
            yield message

    def ask(request):
        with clock("key holder"):
            return list(holder.answer(clocked("aggregator", request)))

    server, holder_id, *members = (secagg.Identity.generate() for _ in range(len(updates) + 2))
    shared = {"roster": [member.public for member in members], "threads": threads}
    with clock("aggregator"):
        aggregator = secagg.Aggregator(
            server, updates[0], key_holder=holder_id.public, engine=engine, **shared, **options
        )
        with clock("key holder"):
            holder = secagg.KeyHolder(
                holder_id, aggregator.proposal, aggregator=server.public, **shared
            )
        aggregator.open(holder.announcement)
    for member, update in zip(members, updates, strict=True):
        with clock("clients"):
            client = secagg.Client(
                member,
                holder.announcement,
                key_holder=holder_id.public,
                engine=engine,
                threads=threads,
            )
            for segment in client.upload(update):
                with clock("intake"):
                    aggregator.receive(segment)
    with clock("aggregator"):
        result = aggregator.finish(ask)
    return seconds, result
