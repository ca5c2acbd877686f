"""`aggregate` under a robust rule."""

import numpy as np
import pytest
from support import batchnorm_like, mean64, perturbed, seeded

from secagg import aggregate, rules
from secagg.errors import LimitWarning, UsageError

SIGMA = 2**10 / 2**36  # the deviation of a client's noise in each value, relative to the limit


@seeded(12)
def test_no_honest_client_is_rejected_at_the_limit(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(4, 5000))
    x[1, 1:], x[2], x[3] = 0, 1, 0  # one spike; flat; nothing
    x[:3] *= 256 / np.linalg.norm(x[:3], axis=1, keepdims=True)
    result = aggregate(list(x.astype(np.float32)), rule=rules.NormClip(256.0), max_norm=256)
    assert result.rejected == {}
    assert (
        np.abs(result.weights.unboxed() - x.astype(np.float32).mean(0, float)).max()
        <= result.error_bound
    )


@pytest.mark.parametrize("plaintext", [False, True])
@pytest.mark.parametrize(
    ("max_norm", "large", "reason"), [(None, 5000, "256 times the median"), (256, 257, "max_norm=")]
)
def test_invalid_updates_are_rejected_with_reasons(rng, plaintext, max_norm, large, reason):
    updates = [{"a": np.zeros(2), "b": rng.normal(size=4)} for _ in range(9)]
    for index, value in {0: np.nan, 2: np.inf, 4: large, 6: 1e300}.items():
        updates[index]["b"][1] = value
    updates[7]["b"] = np.zeros(5)
    reference = {"a": np.zeros(2), "b": np.zeros(4)}
    result = aggregate(
        updates,
        reference=reference,
        rule=rules.NormBound(100),
        max_norm=max_norm,
        plaintext=plaintext,
    )
    assert list(result.rejected) == [0, 2, 4, 6, 7]
    assert all("'b'" in result.rejected[index] for index in (0, 2, 6, 7))
    assert "NaN" in result.rejected[0]
    assert reason in result.rejected[4]
    np.testing.assert_allclose(
        result.weights["b"], mean64([updates[i] for i in (1, 3, 5, 8)], "b"), atol=2e-5
    )


def test_the_first_update_does_not_set_the_dtype():
    updates = [np.ones(2, np.int32), *[np.ones(2, np.float32)] * 3]
    options = {"rule": rules.NormClip()}
    for given in (updates, iter(updates)):
        assert list(aggregate(given, reference=np.zeros(2, np.float32), **options).rejected) == [0]
    assert (
        aggregate(updates[::-1], reference=np.zeros(2), **options).weights.unboxed().dtype == "f4"
    )
    updates[0] = np.ones(2)
    result = aggregate(updates, reference=np.zeros(2), **options)
    assert (result.weights.unboxed().dtype, result.rejected) == ("f4", {})


def test_clip_scales_an_update_to_the_limit():
    with pytest.warns(LimitWarning, match="scaled update 0 down .* by '0'"):
        result = aggregate(
            [[300.0, 400.0], [0.0, 0.0]], rule=rules.NormBound(6), max_norm=5, clip=True
        )
    assert result.weights.unboxed() == pytest.approx([1.5, 2], abs=1e-6)


def test_the_report_has_every_clients_figures():
    x = np.array([[0.0], [1], [2.5], [6], [9], [np.nan]])
    # A score's noise is up to 4·σ·√score·max_norm, so under this limit 1e-4 is 14 deviations.
    result = aggregate(list(x), rule=rules.MultiKrum(1), max_norm=16)
    group = result.groups["parameters"]
    np.testing.assert_allclose(group.norms, x[:, 0], atol=1e-4)
    np.testing.assert_allclose(group.scores, [7.25, 3.25, 8.5, 21.25, 51.25, np.nan], atol=1e-4)
    rows = [line.split() for line in str(result).splitlines()[-6:]]
    assert rows[3] == ["3", "6", "0.25", "21.25", "selected"]
    assert rows[4] == ["4", "9", "0", "51.25", "outvoted"]
    assert rows[5][:5] == ["5", "-", "0", "-", "rejected:"]


@pytest.mark.parametrize("engine", [pytest.param("seal", marks=pytest.mark.slow), "native"])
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
    # The mean of four has half of one client's noise, and the bound is 8.1 deviations and a step.
    # Taking a change within that for none doubles it. The norms are 4.5, so the limit is 8.
    # To that comes the cast to float32: 2⁻²¹ for values below 16, and 2⁻²⁴ twice for a variance.
    relative = 2 * (8.1 * SIGMA / 2 + 2**-36)
    assert result.error_bound == pytest.approx(relative * 8 + 2**-21, rel=1e-3)
    logs = np.log([u["bn.running_var"].astype(float) + 1e-5 for u in updates])
    expected = np.exp(result.groups["statistics"].coefficients @ logs)
    rtol = relative * 16 * 128**0.5 + 2**-23  # the limit of 128 statistics is 16·√128
    np.testing.assert_allclose(result.weights["bn.running_var"] + 1e-5, expected, rtol=rtol)
    assert result.weights["bn.num_batches_tracked"] == state["bn.num_batches_tracked"]
    # A coefficient takes 87 bits. The rest is padding, and the third key holder's two shares.
    hashes = 2 * 2 * 87 * 4096 // 8  # two polynomials for each of two keys
    assert result.upload_bytes <= 87 / 8 * (result.weights.layout.size + 6 * 4096) + hashes
    with pytest.raises(UsageError, match=r"num_batches_tracked.*reference="):
        aggregate(updates, rule=rules.MultiKrum(1))
