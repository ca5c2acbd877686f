"""Measure what verification costs: a client's hash, a site's check of a result, and its download.

Any argument names a checkout of another release, whose whole rounds are timed in turn with these.
"""

import copy
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from numba import njit
from rounds import fine_tuned, random_updates, timed_round
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import secagg
from secagg import rules
from secagg.ring import ntt
from secagg.ring.hashing import add_hash
from secagg.ring.params import N

VALUES = 4_000_000
ROUND = """
from rounds import fine_tuned, timed_round
updates, options = fine_tuned(10, 4_000_000)
print(min(timed_round(updates, **options)[0].total() for _ in range(4)))
"""


def fastest(function, values):
    """Return the least of five times, in nanoseconds a value."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times) * 1e9 / values


@njit
def hash_only(count, words, width, a, table):
    """Repeat the hash's part of the encryption kernel, on data that is in the cache as there."""
    work, totals = np.empty_like(a), np.zeros((len(a), N), np.uint64)
    for _ in range(count):
        add_hash(words, width, a, table, work, totals)


def hash_call(scheme, block):
    rounded, [a] = scheme.format(block), scheme.public(bytes(32), block).take(1)
    words = np.zeros(rounded.words, np.uint64)
    return partial(hash_only, block.count, words, rounded.width, a, ntt.tables()[0])


def minilm(sites=5, name="sentence-transformers/all-MiniLM-L6-v2"):
    """Return updates and options as `fine_tuned` does, from ten real steps of AdamW at 2e-5.

    The task is to tell which page of the guides a line is from.
    """
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    pages = sorted((Path(__file__).parents[1] / "docs" / "guides").glob("*.md"))
    lines = [(x, n) for n, page in enumerate(pages) for x in page.read_text().splitlines() if x]
    first = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(pages))
    tokenizer, updates = AutoTokenizer.from_pretrained(name), []
    for _ in range(sites):
        model = copy.deepcopy(first).train()
        optimiser = torch.optim.AdamW(model.parameters(), 2e-5)
        for batch in torch.randint(len(lines), (10, 4)):
            texts, labels = zip(*(lines[i] for i in batch), strict=True)
            inputs = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
            optimiser.zero_grad()
            model(**inputs, labels=torch.tensor(labels)).loss.backward()
            optimiser.step()
        updates.append(secagg.Weights(model.state_dict()))
    return updates, fine_tuned(sites, 1)[1] | {"reference": secagg.Weights(first.state_dict())}


def row(name, updates, options):
    values = secagg.Weights(updates[0]).layout.size
    best = partial(fastest, values=values)

    def measure(aggregator, client, update):
        count, ranges = options.get("counts", [None])[0], aggregator.ranges
        upload = best(lambda: list(client.upload(update, degree=count, ranges=ranges)))
        scheme, release, hashing = client._role.scheme, aggregator.release(), ""
        if "rule" not in options:
            calls = [hash_call(scheme, block) for block in scheme.blocks]
            hashing = f"{best(lambda: [call() for call in calls]):.1f}"
        verifying, size = best(lambda: client.result(release)), sum(map(len, release)) / values
        print(f"| {name} | {upload:.1f} | {hashing} | {verifying:.1f} | {size:.2f} |", flush=True)

    timed_round(updates, then=measure, **options)


def whole_round(checkout):
    folder = Path(checkout).absolute()
    options = {"cwd": folder / "benchmarks", "env": os.environ | {"PYTHONPATH": str(folder)}}
    return float(subprocess.check_output([sys.executable, "-c", ROUND], **options))


if __name__ == "__main__":
    print("| Round | Upload, ns a value | Its hash | Verifying and decrypting | Bytes a value |")
    print("|---|---|---|---|---|")
    whole = random_updates(10, VALUES)
    row("Fine-tuning, 5 sites", *fine_tuned(5, VALUES))
    row("MiniLM, 5 sites", *minilm())
    row("Whole values, 10 sites", whole, {})
    row("The same with `bits=8`", whole, {"bits": 8})
    row("Robust, 10 sites", whole, {"rule": rules.GeometricMedian()})
    for other in sys.argv[1:]:
        pairs = [(whole_round(other), whole_round(Path(__file__).parents[1])) for _ in range(3)]
        theirs, ours = map(min, zip(*pairs, strict=True))
        print(f"A round of 10 takes {ours:.2f} s, which is {ours / theirs:.2f} times {other}'s.")
