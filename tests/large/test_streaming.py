"""Models are read, stored and stepped in pieces. tracemalloc counts NumPy's arrays too."""

import tracemalloc
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
from support import refused

from secagg import Identity, Payload, Weights, segments
from secagg.audit.models import read_model, signed_model
from secagg.roles import model_digest
from secagg.rules import optimisers
from secagg.storage.store import Store
from secagg.weights import parts
from secagg.weights.borrowed import borrowed
from secagg.weights.weights import from_segments, segments_of

SIZE = 12_000_000  # float32 values, which fill twelve segments


def models_taken(work):
    """Return the most memory that `work` allocates at one time, in models, and its result."""
    tracemalloc.start()
    try:
        result = work()
        return tracemalloc.get_traced_memory()[1] / (4 * SIZE), result
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def large():
    return Weights({"b": np.arange(3), "w": np.arange(SIZE, dtype="f4")})


def test_a_model_is_stored_and_read_without_a_second_copy(large, tmp_path):
    with closing(Store(tmp_path, server := Identity.generate())) as store:
        taken, _ = models_taken(lambda: store.put("model", signed_model(server, 1, large)))
        assert taken < 0.3
        taken, model = models_taken(lambda: read_model(store.each("model"), server.public, 1))
    assert taken < 1.4
    assert model == large
    assert model["b"].flags.aligned


@pytest.mark.parametrize("lengths", [[], [0], [5, 0, 20, 3], [7, 7], [3, 4, 7, 1], [30]])
def test_chunks_are_split_as_if_they_were_joined(lengths, rng):
    chunks, size = [rng.bytes(length) for length in lengths], 93 + 7
    split = list(segments.split_joined(chunks, size))
    whole = b"".join(chunks)
    assert [each[93:] for each in split] == [whole[i : i + 7] for i in range(0, len(whole) or 1, 7)]
    assert segments.join(split) == segments.join_in_order(split) == whole


def test_segments_in_order_must_be_all_of_one_payload():
    own, other = (Payload(Weights(np.full(40, x))).to_segments(200) for x in (1.0, 2.0))
    for wrong in (own[::-1], [*own, own[-1]], [*own[:-1], other[-1]]):
        with refused("order"):
            from_segments(wrong)
    for short in ([], own[:-1]):
        with refused("missing"):
            from_segments(short)


@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.bfloat16])
def test_an_update_is_read_where_the_site_has_it(dtype, rng):
    own = {"w": rng.normal(size=(30, 20)).astype(dtype), "mine": np.ones(2)}
    wide = Weights({"w": own["w"].astype("f4")})
    update = borrowed(parts.part_of(own, wide.layout))
    assert np.shares_memory(update._flat()["w"], own["w"])
    assert update == wide == from_segments(segments_of(update))
    assert model_digest(update) == model_digest(wide)


def test_a_server_optimiser_steps_in_place():
    momentum = optimisers.parse("momentum(beta=0.5)")
    reference, result = (Weights({"w": np.full(SIZE, x, "f4")}) for x in (1, 3))
    _, state = momentum.step(reference, result, None)
    assert result["w"][-1] == 3
    taken, (model, _) = models_taken(lambda: momentum.step(reference, result, state, in_place=True))
    assert taken < 0.4
    assert (model["w"] == 1 + 0.5 * 2 + 2).all()
