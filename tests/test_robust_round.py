import copy
import math

import numpy as np
import pytest
import torch
from support import P, Parties, batchnorm_like, mean64, perturbed, refused
from torch import nn

from secagg import aggregate, rules
from secagg._util.binary import pack
from secagg.ckks import packing
from secagg.ckks.params import N, Q
from secagg.errors import RoundError, UsageError
from secagg.torch import get_weights, set_weights
from secagg.wire.envelope import Message, Subject

HUGE = 2**60
FORGERIES = {
    "just wraps": ([[math.isqrt(Q)]], "range probe"),
    "four halves": ([[(Q + 1) // 2] * 4], "range probe"),
    "just over the limit": ([[int(2**38 * 1.001)]], "norm of the parameters"),
    "hidden in the padding": ([[0] * 100 + [2**39]], "norm of the parameters"),
    "two that cancel": ([[HUGE, 3], [-HUGE, 3]], "range probe"),
    "random residues": ([None], "range probe"),
}


@pytest.mark.parametrize("rule", [rules.GeometricMedian(), rules.NormClip(100.0)], ids=repr)
@pytest.mark.parametrize(("forged", "reason"), FORGERIES.values(), ids=FORGERIES)
def test_signed_forgeries_are_rejected_by_name_and_the_round_completes(rng, rule, forged, reason):
    honest = list(rng.normal(size=(4, 10)))
    parties = Parties(honest[0], 4 + len(forged), rule=rule).send(honest)
    for index, numbers in enumerate(forged, 4):
        if numbers is None:
            noise = rng.integers(0, P, (2, 3, N)).astype(np.uint32)
            parties.aggregator.receive(parties.raw_segment(index, packing.pack(noise)))
        else:
            parties.raw_upload(index, numbers)
    result = parties.finish()
    assert list(result.rejected) == list(range(4, 4 + len(forged)))
    assert all(reason in text for text in result.rejected.values())
    expected = aggregate(honest, rule=rule, plaintext=True).weights.unboxed()
    np.testing.assert_allclose(result.weights.unboxed(), expected, atol=2e-5)


def test_a_forgery_in_the_statistics_is_rejected_in_both_groups():
    state = {"w": np.ones(3), "running_var": np.ones(3)}
    parties = Parties(state, 3, rule=rules.GeometricMedian()).send([state] * 2)
    parties.raw_upload(2, [2**30] * 3, [2**39])
    result = parties.finish()
    assert "statistics" in result.rejected[2]
    assert [group.coefficients[2] for group in result.groups.values()] == [0, 0]


@pytest.mark.parametrize("seed", range(25))
def test_no_honest_client_is_rejected_at_the_limit(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(4, 5000))
    x[1, 1:], x[2], x[3] = 0, 1, 0  # one spike; flat; nothing
    x[:3] *= 256 / np.linalg.norm(x[:3], axis=1, keepdims=True)
    result = aggregate(list(x.astype(np.float32)), rule=rules.NormClip(256.0), engine="native")
    assert result.rejected == {}
    assert (
        np.abs(result.weights.unboxed() - x.astype(np.float32).mean(0, float)).max()
        <= result.error_bound
    )


@pytest.mark.parametrize("plaintext", [False, True])
def test_invalid_updates_are_rejected_with_reasons(rng, plaintext):
    updates = [{"a": np.zeros(2), "b": rng.normal(size=4)} for _ in range(9)]
    for index, value in {0: np.nan, 2: np.inf, 4: 257, 6: 1e300}.items():
        updates[index]["b"][1] = value
    updates[7]["b"] = np.zeros(5)
    reference = {"a": np.zeros(2), "b": np.zeros(4)}
    result = aggregate(
        updates,
        reference=reference,
        rule=rules.NormBound(100),
        engine="native",
        plaintext=plaintext,
    )
    assert list(result.rejected) == [0, 2, 4, 6, 7]
    assert all("'b'" in reason for reason in result.rejected.values())
    assert "NaN" in result.rejected[0]
    assert "max_norm=" in result.rejected[4]
    np.testing.assert_allclose(
        result.weights["b"], mean64([updates[i] for i in (1, 3, 5, 8)], "b"), atol=2e-5
    )


def test_the_first_update_does_not_set_the_dtype():
    updates = [np.ones(2, np.float16), *[np.ones(2, np.float32)] * 3]
    options = {"rule": rules.NormClip(), "engine": "native"}
    for given in (updates, iter(updates)):
        assert list(aggregate(given, reference=np.zeros(2, np.float32), **options).rejected) == [0]
    assert (
        aggregate(updates[::-1], reference=np.zeros(2), **options).weights.unboxed().dtype == "f4"
    )


def test_clip_scales_an_update_to_the_limit():
    result = aggregate([[300.0, 400.0], [0.0, 0.0]], rule=rules.NormBound(6), max_norm=5, clip=True)
    assert result.weights.unboxed() == pytest.approx([1.5, 2], abs=1e-6)


def test_rejections_that_leave_too_few_release_nothing(rng):
    honest = list(rng.normal(size=(4, 10)))
    with pytest.raises(RoundError, match=r"needs 5 valid updates and has 4.*Client 4.*NaN"):
        aggregate([*honest, np.full(10, np.nan)], rule=rules.MultiKrum(1), engine="native")
    parties = Parties(honest[0], 5, rule=rules.MultiKrum(1)).send(honest)
    parties.raw_upload(4, [2**50])
    with pytest.raises(RoundError, match=r"Client 4.*range probe"):
        parties.finish()
    assert parties.aggregator.phase == parties.holder.phase == "failed"
    assert parties.aggregator.result is parties.holder._key is None


def test_the_report_has_every_clients_figures():
    x = np.array([[0.0], [1], [2.5], [6], [9], [np.nan]])
    result = aggregate(list(x), rule=rules.MultiKrum(1), engine="native")
    group = result.groups["parameters"]
    np.testing.assert_allclose(group.norms, x[:, 0], atol=1e-4)
    np.testing.assert_allclose(group.scores, [7.25, 3.25, 8.5, 21.25, 51.25, np.nan], atol=1e-4)
    rows = [line.split() for line in str(result).splitlines()[-6:]]
    assert rows[3] == ["3", "6", "0.25", "21.25", "selected"]
    assert rows[4] == ["4", "9", "0", "51.25", "outvoted"]
    assert rows[5][:5] == ["5", "-", "0", "-", "rejected:"]


@pytest.mark.parametrize("engine", ["seal", "native"])
def test_a_model_with_resnets_ranges_passes_with_the_defaults(rng, engine):
    state = batchnorm_like(rng, 200_000)
    updates = [perturbed(state, rng) for _ in range(5)]
    result = aggregate(updates, reference=state, rule=rules.MultiKrum(1), engine=engine)
    assert (
        np.abs(
            result.weights["conv.weight"] - mean64(updates, "conv.weight", result.coefficients)
        ).max()
        <= result.error_bound
    )
    assert result.error_bound < 4.7e-8 * 256 + 5e-7
    logs = np.log([u["bn.running_var"].astype(float) + 1e-5 for u in updates])
    expected = np.exp(result.groups["statistics"].coefficients @ logs)
    np.testing.assert_allclose(result.weights["bn.running_var"] + 1e-5, expected, rtol=1e-5)
    assert result.weights["bn.num_batches_tracked"] == state["bn.num_batches_tracked"]
    assert result.upload_bytes <= 23 * result.weights.layout.size
    with pytest.raises(UsageError, match=r"num_batches_tracked.*reference="):
        aggregate(updates, rule=rules.MultiKrum(1))


@pytest.mark.parametrize("rule", [rules.MultiKrum(2), rules.GeometricMedian()], ids=repr)
@pytest.mark.parametrize("attack", ["flipped parameters", "negative variance", "shifted mean"])
def test_a_batchnorm_model_survives(rule, attack):
    torch.manual_seed(0)
    x = torch.randn(10, 64, 6) * 30
    y = (x[..., 0] + x[..., 1] > 0).long()
    model = nn.Sequential(
        nn.Linear(6, 16), nn.BatchNorm1d(16, momentum=0.5), nn.ReLU(), nn.Linear(16, 2)
    )

    def trained(site):
        local = copy.deepcopy(model).train()
        for _ in range(10):
            local.zero_grad()
            nn.functional.cross_entropy(local(x[site]), y[site]).backward()
            torch.optim.SGD(local.parameters(), lr=0.2).step()
        update = get_weights(local)
        if site < 2 and attack == "flipped parameters":
            update["3.weight"][:] *= -10
        elif site < 2 and attack == "negative variance":
            update["1.running_var"][0] = -1e4
        elif site < 2:
            update["1.running_mean"][:] += 1e3
        return update

    def accuracy(weights):
        set_weights(tested := copy.deepcopy(model).eval(), weights)
        outputs = tested(x[9])
        return ((outputs.argmax(1) == y[9]) & outputs.isfinite().all(1)).float().mean()

    for _ in range(3):
        updates = [trained(site) for site in range(9)]
        result = aggregate(updates, reference=get_weights(model), rule=rule, engine="native")
        set_weights(model, result.weights)
    assert accuracy(result.weights) > 0.85
    assert accuracy(sum(updates) / 9) < 0.7


@pytest.fixture
def measured(rng):
    """A round of five, whose last client was rejected, with the sum not yet asked for."""
    honest = list(rng.normal(size=(4, 10)))
    parties = Parties(honest[0], 5, rule=rules.GeometricMedian()).send(honest)
    parties.raw_upload(4, [2**50])
    parties.aggregator.close()
    with pytest.raises(RoundError, match="measured before"):
        parties.holder.answer(sum_request(parties, [[0.25] * 4 + [0]]))
    parties.aggregator.accept(parties.holder.answer(parties.aggregator.request()))
    return parties


def sum_request(parties, rows, parts=()):
    multipliers = (np.array(rows) * 2**40).astype(np.uint64)
    return parties.resigned(Subject.SUM, pack("II", len(rows), 0) + multipliers.tobytes(), parts)


def test_the_key_holder_checks_the_coefficients_itself(measured):
    for row, match in [
        ([1, 0, 0, 0, 0], "1/1000"),
        ([1, 9e-4, 0, 0, 0], "1/1000"),
        ([1, 1, 0, 0, 1], "rejected"),
        ([40, 40, 0, 0, 0], "64"),
    ]:
        with pytest.raises(RoundError, match=match):
            measured.holder.answer(sum_request(measured, [row]))
    with refused("malformed", "number of sums"):
        measured.holder.answer(sum_request(measured, [[1, 1, 0, 0, 0], [0, 0, 1, 1, 0]]))
    with pytest.raises(RoundError, match="in the phase"):
        measured.holder.answer(measured.resigned(Subject.QUERY, bytes([1, 1, 1, 0, 0])))
    assert list(measured.aggregator.request()) == list(measured.aggregator.request())
    assert measured.finish().selected == [0, 1, 2, 3]


def test_a_sum_that_is_not_the_stated_one_ends_the_round(measured):
    [_, part] = measured.aggregator.request()
    request = sum_request(measured, [[0.5, 0.5, 0, 0, 0]], [Message.parse(part, Subject.SUM).body])
    with pytest.raises(RoundError, match="not what the Gram matrix predicts"):
        measured.holder.answer(request)
    with pytest.raises(RoundError, match="key is deleted"):
        measured.finish()


def test_overlapping_buckets_are_refused(rng):
    updates = list(rng.normal(size=(6, 10)))
    parties = Parties(updates[0], 6, rule=rules.CoordinateMedian(1)).send(updates)
    parties.aggregator.close()
    parties.aggregator.accept(parties.holder.answer(parties.aggregator.request()))
    with pytest.raises(RoundError, match="overlap"):
        parties.holder.answer(
            sum_request(parties, [[1, 1, 0, 0, 0, 0], [0, 1, 1, 0, 0, 0], [1, 0, 1, 0, 0, 0]])
        )
