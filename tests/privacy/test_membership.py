"""Does a site send a planted update, or zero? The aggregator and one site try to tell."""

from itertools import cycle

import numpy as np
import pytest
from gaussian import analytic
from scipy import stats

import secagg
from secagg.encoding import private
from secagg.ring.discrete import discrete_gaussian

PRIVACY = secagg.Privacy(clip_norm=1.0, noise_multiplier=2.0)
DIRECTION = np.array([0.6, 0, -0.8])
PLANTED = 15 * DIRECTION  # within the round's range, even if it is not clipped

pytestmark = pytest.mark.slow


def observed(monkeypatch, rounds, shares=(0, 1, 1)):
    """Return each real round's sum along the planted update, without it and with it.

    `shares` scale the three sites' noise. The colluder takes its own out.
    """
    shares = cycle(shares)
    monkeypatch.setattr(
        private, "discrete_gaussian", lambda *given: next(shares) * discrete_gaussian(*given)
    )
    options = {"privacy": PRIVACY, "key_holders": 1, "min_clients": 3, "threads": 1}

    def one(update):
        result = secagg.aggregate([{"w": x} for x in (*np.zeros((2, 3)), update)], **options)
        return 3 * result.weights["w"] @ DIRECTION

    return np.array([[one(update) for _ in range(rounds)] for update in (0 * PLANTED, PLANTED)])


def found(scores):
    """The threshold is halfway to the planted update, clipped or whole."""
    return max(found_at(scores, threshold) for threshold in (0.5, 7.5))


def found_at(scores, threshold):
    """Return a lower bound on ε, with a confidence of 1 − 2e-6.

    Clopper and Pearson's limits on the two error rates bound the μ of any Gaussian mechanism that
    could have given them.
    """
    errors = np.array([(scores[0] > threshold).sum(), (scores[1] <= threshold).sum()])
    rates = stats.beta.ppf(1 - 1e-6, errors + 1, np.maximum(scores.shape[1] - errors, 1e-9))
    mu = stats.norm.isf(rates).sum()
    return analytic(1 / mu) if mu > 0 else 0.0


def test_it_finds_no_more_than_epsilon(monkeypatch):
    """So few rounds show only gross faults, like the next two. The long test is the sharp one."""
    assert found(observed(monkeypatch, 60)) <= PRIVACY.epsilon()


def test_it_finds_more_without_the_noise(monkeypatch):
    assert found(observed(monkeypatch, 30, shares=[0])) > PRIVACY.epsilon()


def test_it_finds_more_without_the_clipping(monkeypatch):
    real = private.PrivateEncoding.check

    def unclipped(self, *arguments):
        self._clip_norm = 1e9
        return real(self, *arguments)

    monkeypatch.setattr(private.PrivateEncoding, "check", unclipped)
    assert found(observed(monkeypatch, 60)) > PRIVACY.epsilon()


@pytest.mark.long
def test_many_rounds_come_near_epsilon_and_stay_below_it(monkeypatch):
    """Also for an attacker who sees sixteen rounds at a time."""
    scores = observed(monkeypatch, 8000)
    for rounds in (1, 16):
        epsilon = found(scores.reshape(2, -1, rounds).mean(axis=2))
        print(f"{rounds} at a time: found {epsilon:.2f} of {PRIVACY.epsilon(rounds):.2f}")
        assert 0.3 * PRIVACY.epsilon(rounds) < epsilon <= PRIVACY.epsilon(rounds)
