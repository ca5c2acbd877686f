"""What a private round releases. Each statistical check fails by chance less than once in 10⁶."""

from itertools import cycle

import numpy as np
import pytest
from scipy import stats
from support import Parties

import secagg
from secagg import Privacy, rules
from secagg.encoding import private
from secagg.errors import LimitWarning, PrecisionWarning
from secagg.ring.discrete import discrete_gaussian

SIZE = 200_000
FAINT = Privacy(clip_norm=2.0, noise_multiplier=0.01)


def assert_noise(values, deviation):
    """Check the deviation from both sides, to 0.8% at the usual size."""
    values = np.asarray(values, float).ravel() / deviation
    assert np.sqrt(np.mean(values**2)) == pytest.approx(1, abs=5 / np.sqrt(2 * values.size))
    assert abs(values.mean()) < 5 / np.sqrt(values.size)


@pytest.fixture
def noiseless(monkeypatch):
    monkeypatch.setattr(private, "discrete_gaussian", lambda count, bits: np.zeros(count))


def alone(update, **options):
    """Return what one update adds to a sum, beside one of zeros."""
    zeros = {name: np.zeros_like(value) for name, value in update.items()}
    options = {"privacy": FAINT, "rule": rules.Sum(), "key_holders": 1} | options
    return secagg.aggregate([update, zeros], **options).weights


@pytest.mark.parametrize("bits", [0, 1, 3])
def test_the_sampler_has_each_number_as_often_as_it_should(bits):
    drawn, reach = discrete_gaussian(10**6, bits).astype(int), 4 << bits
    numbers = np.arange(-10 * reach, 10 * reach)
    weights = np.exp(-(numbers**2) / 2 / 4**bits)
    expected = np.bincount(numbers.clip(-reach, reach) + reach, weights / weights.sum())
    counts = np.bincount(drawn.clip(-reach, reach) + reach)
    assert stats.chisquare(counts, expected * len(drawn)).pvalue > 1e-7


@pytest.mark.parametrize("bits", [12, 21])
def test_wide_noise_is_gaussian_down_to_its_last_bits(bits):
    drawn = discrete_gaussian(10**6, bits)
    assert (drawn == np.rint(drawn)).all()
    assert stats.kstest(drawn / 2**bits, "norm").pvalue > 1e-7
    assert stats.chisquare(np.bincount(drawn.astype(int) % 256)).pvalue > 1e-7
    assert stats.binomtest(int((abs(drawn) > 3.5 * 2**bits).sum()), 10**6, 4.653e-4).pvalue > 1e-7
    assert abs(np.corrcoef(drawn[1:], drawn[:-1])[0, 1]) < 0.0053


@pytest.mark.filterwarnings("ignore:a result of 8 updates has 2.0 times the noise")
@pytest.mark.parametrize("senders", [8, 6, 5])
@pytest.mark.parametrize(("rule", "colluding"), [(rules.Mean(), 1), (rules.Sum(), 3)], ids=str)
def test_the_released_noise_with_dropouts_down_to_min_clients(rng, rule, colluding, senders):
    privacy = Privacy(clip_norm=0.5, noise_multiplier=2.0, colluding_clients=colluding)
    updates = rng.normal(0, 1e-3, (senders, SIZE))
    parties = Parties({"w": updates[0]}, 8, 4, privacy=privacy, min_clients=5, rule=rule)
    parties.send({"w": update} for update in updates)
    result = parties.finish()
    total = result.weights["w"] * (senders if colluding == 1 else 1)
    assert_noise(total - updates.sum(axis=0), 1.0 * np.sqrt(senders / (5 - colluding)))
    assert result.epsilon == privacy.epsilon()


def test_what_the_colluders_cannot_take_out_is_all_the_noise(monkeypatch):
    unknown = cycle([0, 0, 1, 1, 1])
    monkeypatch.setattr(
        private, "discrete_gaussian", lambda *given: next(unknown) * discrete_gaussian(*given)
    )
    privacy = Privacy(clip_norm=3.0, noise_multiplier=2.0, colluding_clients=2)
    options = {"rule": rules.Sum(), "min_clients": 5, "key_holders": 4, "threads": 1}
    totals = [secagg.aggregate([np.zeros(4000)] * 5, privacy=privacy, **options) for _ in range(8)]
    assert_noise([total.weights.unboxed() for total in totals], 6.0)


def test_below_min_clients_nothing_is_released():
    parties = Parties({"w": np.zeros(3)}, 8, 4, privacy=FAINT, min_clients=5)
    with pytest.raises(secagg.errors.RoundError, match="5"):
        parties.send([{"w": np.zeros(3)}] * 4).finish()


def test_no_two_blocks_or_uploads_share_noise():
    first, second = (alone({"w": np.zeros(2**19)})["w"] for _ in range(2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.008
    spectrum = np.fft.rfft(first)
    assert abs(np.fft.irfft(abs(spectrum) ** 2)[1:] / (first @ first)).max() < 0.012


@pytest.mark.parametrize("plaintext", [False, True])
@pytest.mark.parametrize(("norm", "z"), [(1e-20, 0.01), (1.0, 1e4), (1e20, 1.0)])
def test_noise_at_the_ends_of_the_parameters(norm, z, plaintext):
    privacy = Privacy(clip_norm=norm, noise_multiplier=z)
    total = alone({"w": np.zeros(50_000)}, privacy=privacy, plaintext=plaintext)
    assert_noise(total["w"], norm * z * 2**0.5)


def test_all_that_travels_is_clipped_as_one_vector(noiseless):
    update = {"w": np.array([30.0]), "bn.running_var": np.array([40.0]), "n": np.array([120])}
    total = alone(update, privacy=Privacy(clip_norm=13.0, noise_multiplier=0.01))
    # The ciphertexts are rounded to 1/64 of a client's noise, whose deviation is at most 0.13.
    assert [total[name].item() for name in update] == pytest.approx([3, 4, 12], abs=0.13 / 64)
    assert total["n"].dtype == np.int64


@pytest.mark.parametrize("scale", [0.5, 1, 1e100])
def test_the_grid_never_lengthens_an_update(noiseless, scale):
    """Each value is 10.9 steps, so rounding to the nearest would add 1%."""
    privacy = Privacy(clip_norm=1.0, noise_multiplier=1e4)
    size = int((2**21 / 1e4 / 10.9) ** 2)
    total = alone({"w": np.full(size, -scale / size**0.5)}, privacy=privacy, plaintext=True)
    assert 0.9 < np.linalg.norm(total["w"]) / min(scale, 1) <= 1


def test_the_difference_is_clipped_and_integers_are_the_references(noiseless):
    reference = {"w": np.array([100.0, 100.0]), "steps": np.array(7)}
    updates = [{"w": reference["w"] + d, "steps": np.array(9)} for d in ([30, 40], [0.2, 0])]
    result = secagg.aggregate(updates, reference=reference, privacy=FAINT, key_holders=1)
    assert result.weights["w"] == pytest.approx([100.7, 100.8], abs=result.error_bound)
    assert result.error_bound < 0.02 / 64
    assert result.weights["steps"] == 7


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_a_spoiled_update_is_sent_as_zero_plus_noise(bad):
    update = {"v": np.full(50_000, 1e-3), "w": np.array([1.0, bad])}
    with pytest.warns(LimitWarning, match="'w'.*zero plus noise"):
        total = alone(update)
    assert_noise(total["v"], 0.02 * 2**0.5)
    assert abs(total["w"]).max() < 0.2


def test_a_site_without_samples_sends_its_noise_all_the_same():
    parties = Parties(update := {"w": np.full(50_000, 0.008)}, 2, 1, privacy=FAINT, min_clients=2)
    for index in range(2):
        parties.deliver(parties.client(index).upload(update, degree=0))
    assert_noise(parties.finish().weights["w"], 0.02 / 2**0.5)


def test_a_write_after_the_clipping_does_not_reach_the_upload(noiseless):
    parties = Parties(update := {"w": np.full(300_000, 1e-3)}, 2, 1, privacy=FAINT, min_clients=2)
    uploads = [parties.client(index).upload(update) for index in range(2)]
    update["w"] += 1e-2
    for upload in uploads:
        parties.deliver(upload)
    result = parties.finish()
    np.testing.assert_allclose(result.weights["w"], 1e-3, atol=result.error_bound)
    assert result.weights["w"].mean() == pytest.approx(1e-3, abs=1e-6)  # rounding has no bias


def test_a_change_below_the_noise_counts_and_only_an_infinity_stays():
    reference = {"eye": np.eye(300), "mask": np.array([0, -np.inf], np.float32)}
    updates = [reference | {"eye": np.eye(300) + 0.005}] * 2
    result = secagg.aggregate(updates, reference=reference, privacy=FAINT, key_holders=1)
    assert_noise(result.weights["eye"] - updates[0]["eye"], 0.02 / 2**0.5)
    assert result.weights["mask"][1] == -np.inf


def test_a_tie_that_the_aggregator_declares_cannot_stop_an_upload():
    """Or it would learn, free of charge, whether the site has moved one of the two."""
    import torch

    tied = torch.zeros(50_000)
    parties = Parties({"a": tied, "b": tied}, 2, 1, privacy=FAINT, min_clients=2)
    for index in range(2):
        with pytest.warns(LimitWarning, match="broken tie in 'b'"):
            parties.deliver(parties.client(index).upload({"a": tied + 0.005, "b": tied}, degree=57))
    assert_noise(parties.finish().weights["a"], 0.02 / 2**0.5)


def test_a_count_that_no_float_holds_is_sent_as_zero_plus_noise():
    with pytest.warns(LimitWarning, match="'n'.*zero plus noise"):
        assert alone({"n": np.array([1, 2**60 + 1])})["n"].tolist() == [0, 0]


def test_heavy_clipping_is_pointed_out():
    models = [{"w": np.full(4, 10.5)}] * 2
    with pytest.warns(LimitWarning, match="over 10 times.*whole model, pass reference="):
        secagg.aggregate(models, privacy=FAINT, key_holders=1)
    with pytest.warns(LimitWarning, match="the update is over 10 times"):
        Parties(models[0], 2, 1, privacy=FAINT, min_clients=2).client(0).upload(models[0])


def test_noisy_counts_are_whole_and_unbiased():
    privacy = Privacy(clip_norm=500.0, noise_multiplier=0.02)
    total = alone({"counts": np.ones(SIZE, np.uint8)}, privacy=privacy)["counts"]
    assert total.dtype == np.int64
    assert_noise(total - 1, 10 * 2**0.5)


def test_needless_noise_is_pointed_out():
    with pytest.warns(PrecisionWarning, match="3.0 times the noise.*raise min_clients="):
        secagg.aggregate([[0.0]] * 9, privacy=FAINT, key_holders=1)
    parties = Parties([0.0], 4, 1, privacy=FAINT, min_clients=2).send([[0.0]] * 4)
    with pytest.warns(PrecisionWarning, match="2.0 times the noise"):
        parties.finish()


def test_a_limit_that_has_no_effect_is_pointed_out():
    with pytest.warns(LimitWarning, match="bound has no effect in a private round"):
        alone({"w": np.zeros(2)}, bound=1.0)
