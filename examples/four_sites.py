"""Four sites train one network on digits under protocol 2, with no third party.

Each site is also a key holder, and no key is common to them. In the second round one site goes
down after its offer. All roles run in this process, and pass each other nothing but bytes.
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
    """One round. `updates` has those of the sites that stay up, by their place."""
    everyone = [site.public for site in sites]
    seats = {"key_holders": everyone, "roster": everyone}
    terms = {"degrees": SAMPLES, "reference": reference}  # each site checks these for itself
    aggregator = secagg.Aggregator(server, **seats, **terms)
    holders = [
        secagg.KeyHolder(site, aggregator.proposal, aggregator=server.public, **seats)
        for site in sites
    ]
    aggregator.open([holder.offer for holder in holders])
    for place, update in updates.items():
        client = secagg.Client(sites[place], aggregator.announcement, key_holders=everyone, **terms)
        for segment in client.upload(update):
            aggregator.receive(segment)
    result = aggregator.finish({everyone[place]: holders[place].answer for place in updates})
    for holder in holders:
        holder.abort()  # deletes its key
    print(f"{len(result.selected)} sites, error at most {result.error_bound:.1e}", end=", ")
    return client.result(aggregator.release())


def plaintext_mean(reference, updates):
    total = sum(SAMPLES[place] for place in updates)
    return sum(update * SAMPLES[place] for place, update in updates.items()) / total


def train(arrays, rounds, mean):
    """Yield the test accuracy after each round."""
    x, y, *test = map(torch.from_numpy, arrays)
    shards, model = list(zip(x.split(SAMPLES), y.split(SAMPLES), strict=True)), new_model()
    for number in range(rounds):
        updates = {}
        for place, shard in enumerate(shards[:-1] if number == 1 else shards):
            train_one_epoch(own := copy.deepcopy(model), *shard)
            updates[place] = get_weights(own)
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
    print("Four sites share each other's keys; the aggregator and any one of them read no update")
    for encrypted in train(arrays, rounds, lambda *given: encrypted_mean(server, sites, *given)):
        print(f"accuracy {encrypted:.1f}%")
    *_, plaintext = train(arrays, rounds, plaintext_mean)
    print(f"Without encryption, the same training ends at {plaintext:.1f}%\n")
    return encrypted, plaintext


if __name__ == "__main__":
    main()
