"""The fuzzer's targets, on seeded changes: only a SecAggError, and one encoding for each value."""

import tracemalloc

import numpy as np
import pytest
from targets import TARGETS

from secagg._util.binary import pack, text

pytestmark = pytest.mark.slow

EDGES = [0, 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
# The number of bytes at the start of a target's first seed that hold sizes or counts.
SIZED = dict.fromkeys(["segment", "layout", "payload", "cipher_payload"], 260) | {
    "envelope": 120,
    "long_body": 10,
    "proposal": 530,
    "safeguards": 102,
    "announcement": 1459,
    "linear_shares": 1200,
    "stage": 40,
    "query": 40,
    "robust_sum": 62,
    "sums": 190,
    "sum_memory": 195,
    "state_fields": 272,
    "shares_note": 50,
    "release_parts": 10,
    "migrated_model": 330,
}


def changed(rng, seed):
    data, at = bytearray(seed), int(rng.integers(len(seed)))
    match rng.integers(5):
        case 0:
            data[at] ^= 1 << rng.integers(8)
        case 1:
            data[at] = rng.integers(4)
        case 2:
            field = EDGES[rng.integers(len(EDGES))].to_bytes(8, "little")[: rng.choice([4, 8])]
            data[at : at + len(field)] = field
        case 3:
            del data[at:]
        case 4:
            data.insert(at, rng.integers(256))
    return data


@pytest.mark.parametrize("name", TARGETS)
def test_changed_input_is_refused_or_encodes_the_same(rng, name):
    parse, seeds = TARGETS[name]
    assert all(map(parse, seeds))
    assert not all([parse(changed(rng, seed)) for seed in seeds for _ in range(100)])  # noqa: C419


@pytest.mark.parametrize("name", SIZED)
def test_a_claimed_size_allocates_nothing(name):
    parse, [seed, *_] = TARGETS[name]
    parse(seed)
    tracemalloc.start()
    try:
        for at in range(min(len(seed), SIZED[name])):
            parse(seed[:at] + np.uint32(2**31).tobytes() + seed[at + 4 :])
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_a_note_that_names_a_key_holder_twice_is_refused():
    parse, [seed] = TARGETS["shares_note"]
    count, entries = seed[5], seed[6:]
    assert not parse(seed[:5] + pack("B", count + 1) + entries + entries[: len(entries) // count])


def test_a_note_of_a_close_without_senders_is_refused():
    parse, [seed] = TARGETS["closed_note"]
    assert not parse(seed[:-3] + bytes(3))


def test_a_shape_too_large_to_print_is_refused():
    tensor = text("w") + pack("BBIB", 2, 0, 0, 255) + b"\xff" * 8 * 255
    assert not TARGETS["payload"][0](b"SAPL" + pack("BBQBI", 1, 0, 1, 0, 1) + tensor)
