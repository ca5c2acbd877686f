"""What a round sends: only what has changed, in the fewest bits, or in as many as `bits` says."""

import numpy as np
import pytest
from support import Parties, verifying_bytes

import secagg
from secagg import rules
from secagg.errors import MessageError, RoundError, UsageError
from secagg.local import held

pytestmark = pytest.mark.filterwarnings("error")

SIZE = 8 * 4096


def bits_a_value(updates_of, **options):
    """Return what each further value adds to an upload, which leaves out the key shares."""
    sizes = []
    for size in SIZE, 2 * SIZE:
        updates, reference = updates_of(size)
        sizes.append(secagg.aggregate(updates, reference=reference, **options).upload_bytes)
    return 8 * (sizes[1] - sizes[0]) / SIZE


def fine_tuned(size, clients=5):
    rng = np.random.default_rng(0)
    reference = rng.uniform(-1, 1, size).astype("f4")
    changes = rng.uniform(-2e-4, 2e-4, (clients, size)).astype("f4")
    return list(reference + changes), reference


def whole(size):
    return list(np.random.default_rng(0).normal(0, 1, (10, size)).astype("f4")), None


def test_the_widths_of_usual_rounds():
    assert bits_a_value(fine_tuned) == 18
    assert bits_a_value(whole, degrees=range(100, 1100, 100)) == 29
    assert bits_a_value(whole, bits=8) == 8
    privacy = secagg.Privacy(clip_norm=1e3, noise_multiplier=1)
    assert bits_a_value(whole, privacy=privacy, min_clients=10) == 16


def test_a_frozen_tensor_is_not_sent(rng):
    sizes = []
    for size in 300, 300_000:
        first = {"head": np.zeros(500, "f4"), "body": rng.normal(0, 1, size).astype("f4")}
        first["steps"], first["bn.running_var"] = np.arange(size), np.ones(size, "f4")
        updates = [first | {"head": np.full(500, value, "f4")} for value in (1, 2)]
        result = secagg.aggregate(updates, reference=first)
        assert all(np.array_equal(result.weights[n], first[n]) for n in first.keys() - {"head"})
        sizes.append(result.upload_bytes)
    assert sizes[0] == sizes[1]


def test_a_round_in_which_nothing_has_changed_returns_the_reference():
    first = np.array([-np.inf, -0.0, np.finfo("f4").min] * 100, "f4")
    result = secagg.aggregate([first, first], reference=first)
    assert result.weights.unboxed().tobytes() == first.tobytes()


def test_tensors_of_many_widths_share_ciphertexts_and_each_keeps_its_precision(rng):
    first = {str(n): rng.uniform(0.5, 1, 1500).astype("f4") for n in range(14)}
    updates = [
        {
            n: (old + rng.uniform(-1, 1, 1500) * 2.0 ** -int(n)).astype("f4")
            for n, old in first.items()
        }
        for _ in range(3)
    ]
    result = secagg.aggregate(updates, reference=first)
    for name, got in result.weights.items():
        exact = np.mean([update[name].astype("f8") for update in updates], axis=0)
        assert np.abs(got - exact).max() <= 2 * 2.0**-24
    fixed = 110_000 + 2 * verifying_bytes(3)  # the first term is the shares and the statement
    assert result.upload_bytes < 4 * 14 * 1500 + fixed


@pytest.mark.parametrize("options", [{}, {"bound": 1.0}])
def test_few_bits_give_noise_and_no_bias(rng, options):
    """A change of a tenth of a step is in the mean, where rounding or snapping would lose it."""
    update = np.full(40_000, 2.0**-10, "f4")
    update[0] = 1
    result = secagg.aggregate([update] * 3, bits=8, **options)
    errors = result.weights.unboxed() - update
    assert np.abs(errors).max() <= result.error_bound < 0.02
    assert errors.std() > 2.0**-10
    assert abs(errors.mean()) < 6 * errors.std() / 200


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 5},
        {"bits": 33},
        {"bits": 8.5},
        {"bits": 8, "rule": rules.GeometricMedian()},
        {"bits": 8, "privacy": secagg.Privacy(clip_norm=1, noise_multiplier=1)},
    ],
)
def test_bits_that_cannot_work_are_refused(options):
    with pytest.raises(UsageError, match="bits") as raised:
        secagg.aggregate([np.ones(100)] * 3, **options)
    assert raised.value.option == "bits"


def test_a_client_joins_only_a_round_with_its_own_bits():
    for theirs, own in (8, None), (None, 8), (8, 12):
        with pytest.raises(MessageError, match="agree on bits="):
            Parties(np.ones(100), bits=theirs).client(0, bits=own)


def test_a_mean_of_few_bits_is_refused_if_dropouts_leave_it_swamped():
    degrees, update = [10, 10, 10, 500, 500], np.ones(100, "f4")
    parties = Parties(update, 5, 1, degrees=degrees, bits=7)
    clients = [parties.client(index) for index in range(5)]
    for client in clients:
        parties.deliver(client.statement(update))
    ranges = parties.aggregator.settle(parties.asks())
    for client in clients[:3]:
        parties.deliver(client.upload(update, ranges=ranges))
    with pytest.raises(RoundError, match=r"swamp a mean of 7 bits.*raise bits= to 9"):
        parties.finish()


def test_an_iterators_updates_wait_on_disk_encrypted_and_are_then_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(held, "_IN_MEMORY", 2000)
    reused, on_disk = secagg.Weights(np.zeros(301, "f4")), []

    def updates():
        for value in 1, 2, 3, 6:
            reused.binary_op(reused, lambda old, _, new=value: old * 0 + new, inplace=True)
            yield reused
        on_disk.extend(path.read_bytes() for path in tmp_path.glob("*/*"))

    result = secagg.aggregate(updates(), spool=tmp_path)
    np.testing.assert_allclose(result.weights.unboxed(), 3, rtol=2.0**-22)
    assert len(on_disk) == 3
    assert all(len(set(data)) > 200 for data in on_disk)
    assert not list(tmp_path.iterdir())
