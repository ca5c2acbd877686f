"""Four sites train one network on digits, and average their models under encryption.

Each site is a client, which encrypts its model, and also a key holder, which keeps a share of
every client's key. So no third party is needed. In the second round one site goes down after the
round has opened, and the others finish without it. All roles run in this process, but they pass
each other nothing except bytes. docs/guides/roles.md explains each step.
"""

import argparse
import copy

import datasets
import torch
from two_party import accuracy, new_model, train_one_epoch

import secagg
from secagg.torch import get_weights, set_weights

SAMPLES = [1600, 1200, 700, 500]


def encrypted_mean(server, sites, reference, updates):
    """Run one round, and return the weighted mean. `updates` maps a site's index to its model."""
    everyone = [site.public for site in sites]
    known = {"aggregator": server.public, "key_holders": everyone}
    options = {"degrees": SAMPLES, "reference": reference}  # a degree is a sample count

    # The aggregator proposes the round, and each key holder answers with an offer.
    aggregator = secagg.Aggregator(server, key_holders=everyone, roster=everyone, **options)
    holders = [
        secagg.KeyHolder(site, aggregator.proposal, roster=everyone, **known) for site in sites
    ]
    aggregator.open([holder.offer for holder in holders])

    # Each site checks the announcement against its own options, and states its update's size.
    clients = {
        i: secagg.Client(sites[i], aggregator.announcement, **known, **options) for i in updates
    }
    for index, client in clients.items():
        for segment in client.statement(updates[index]):
            aggregator.receive(segment)

    # With the key holders that are still up, the aggregator sets the ranges. The sites then upload.
    asks = {everyone[index]: holders[index].answer for index in updates}
    ranges = aggregator.settle(asks)
    for index, client in clients.items():
        for segment in client.upload(updates[index], ranges=ranges):
            aggregator.receive(segment)

    # The key holders help the aggregator to decrypt the sum, and no single update.
    result = aggregator.finish(asks)
    for holder in holders:
        holder.abort()  # this deletes the holder's key and its shares
    print(f"{len(result.selected)} sites, error at most {result.error_bound:.1e}", end=", ")
    return client.result(aggregator.release())


def plaintext_mean(reference, updates):
    total = sum(SAMPLES[index] for index in updates)
    return sum(update * SAMPLES[index] for index, update in updates.items()) / total


def train(arrays, rounds, mean):
    """Yield the test accuracy after each round."""
    x, y, *test = map(torch.from_numpy, arrays)
    shards, model = list(zip(x.split(SAMPLES), y.split(SAMPLES), strict=True)), new_model()
    for number in range(rounds):
        updates = {}
        for index, shard in enumerate(shards[:-1] if number == 1 else shards):
            train_one_epoch(own := copy.deepcopy(model), *shard)
            updates[index] = get_weights(own)
        set_weights(model, mean(get_weights(model), updates))
        yield accuracy(model, *test)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args(arguments).rounds
    if rounds < 1:
        parser.error("--rounds must be 1 or more")
    torch.set_num_threads(1)
    arrays = datasets.digits()
    server, *sites = (secagg.Identity.generate() for _ in range(1 + len(SAMPLES)))
    print("Four sites hold shares of each other's keys, so the aggregator decrypts only the mean.")
    print("In the second round one site goes down, and the other three finish without it.")
    for encrypted in train(arrays, rounds, lambda *given: encrypted_mean(server, sites, *given)):
        print(f"accuracy {encrypted:.1f}%")
    *_, plaintext = train(arrays, rounds, plaintext_mean)
    print(f"Without encryption, the same training ends at {plaintext:.1f}%\n")
    return encrypted, plaintext


if __name__ == "__main__":
    main()
