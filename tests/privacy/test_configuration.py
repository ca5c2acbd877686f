"""What ε a `Privacy` states, and where it is refused."""

import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest
from committee import Committee
from gaussian import analytic
from support import Parties, refused

import secagg
from secagg import Privacy, rules
from secagg.errors import UsageError
from secagg.roles import accounting

PRIVACY = Privacy(clip_norm=1.0, noise_multiplier=2.0)
MODEL = {"w": np.zeros(3)}


@pytest.mark.parametrize("delta", [0.01, 1e-5, 1e-12, 1e-30])
def test_epsilon_is_the_analytic_gaussian_mechanisms(delta):
    for z in (0.01, 0.7, 2.0, 50.0, 1e4):
        privacy = replace(PRIVACY, noise_multiplier=z, delta=delta)
        for rounds in (1, 50, 10_000):
            expected = analytic(z, rounds, delta)
            assert privacy.epsilon(rounds) == pytest.approx(expected, rel=1e-7, abs=1e-10)
    assert PRIVACY.epsilon(rounds=0) == 0


def test_unlike_rounds_compose_as_their_loss_distributions_do():
    from dp_accounting import GaussianDpEvent, pld

    accountant, multipliers = pld.PLDAccountant(value_discretization_interval=1e-2), [2, 2, 5, 1.5]
    for z in multipliers:
        accountant.compose(GaussianDpEvent(z))
    ours = accounting.epsilon_of(accounting.cost_of(multipliers), 1e-5)
    assert ours == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-3)


@pytest.mark.parametrize(("epsilon", "rounds"), [(0.05, 1), (1, 50), (8, 50), (300, 10_000)])
def test_the_multiplier_for_a_target_is_enough_and_no_more(epsilon, rounds):
    z = secagg.multiplier_for(epsilon, rounds=rounds, delta=1e-6)
    assert analytic(z, rounds, 1e-6) <= epsilon < analytic(z / 1.001, rounds, 1e-6)


def test_a_target_that_no_multiplier_reaches_is_refused():
    with pytest.raises(UsageError, match=r"10,000.*raise epsilon"):
        secagg.multiplier_for(0.01, rounds=10**6)


def test_a_result_states_its_epsilon_and_never_rounds_it_down():
    result = secagg.aggregate([MODEL] * 2, privacy=PRIVACY)
    assert result.epsilon == pytest.approx(1.99309, abs=1e-5)
    assert repr(result).endswith("epsilon 2>")
    assert pickle.loads(pickle.dumps(result)).epsilon == result.epsilon
    assert secagg.aggregate([MODEL] * 2).epsilon is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("clip_norm", x) for x in (0, np.inf, "1", None)),
        *(("noise_multiplier", x) for x in (0, 0.009, 2e4, np.nan, True)),
        *(("delta", x) for x in (0, 1, 1e5)),
        *(("colluding_clients", x) for x in (0, -1, 1.5)),
    ],
)
def test_an_unusable_value_is_named(name, value):
    with pytest.raises(UsageError, match=name):
        replace(PRIVACY, **{name: value})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"rule": rules.MultiKrum(f=0)}, "measures single updates.*the mean or the sum"),
        ({"rule": rules.NormClip()}, "measures single updates"),
        ({"degrees": [1, 2, 1]}, "equal weights"),
        ({"privacy": replace(PRIVACY, colluding_clients=2)}, "no noise but.*raise min_clients="),
        ({"privacy": {"clip_norm": 1}}, "must be a secagg.Privacy"),
    ],
)
def test_options_under_which_epsilon_would_not_hold(options, reason):
    with pytest.raises(UsageError, match=reason):
        secagg.aggregate([MODEL] * 3, **{"privacy": PRIVACY} | options)


def test_stated_sample_counts_are_refused():
    with pytest.raises(UsageError, match="stated degrees"):
        Parties(MODEL, privacy=PRIVACY, max_degree=100)


def test_equal_sample_counts_and_absent_sites_are_taken():
    result = secagg.aggregate([MODEL] * 3, degrees=[50, 0, 50], privacy=PRIVACY)
    assert result.coefficients.tolist() == [0.5, 0, 0.5]


def test_a_mean_with_integers_needs_the_reference():
    with pytest.raises(UsageError, match=r"private mean takes integer.*'n'.*reference="):
        secagg.aggregate([MODEL | {"n": np.array(1)}] * 2, privacy=PRIVACY)


def test_an_aggregator_that_is_a_site_counts_as_a_colluder():
    server, *sites = (secagg.Identity.generate() for _ in range(4))
    holders = [site.public for site in sites]
    options = {"roster": [server.public, *holders], "key_holders": holders, "min_clients": 4}
    with pytest.raises(UsageError, match="can be 2 of the sites"):
        secagg.Aggregator(server, MODEL, privacy=PRIVACY, **options)


def test_key_holders_that_are_sites_count_as_colluders():
    server, *sites = (secagg.Identity.generate() for _ in range(6))
    roster = [site.public for site in sites]
    options = {"roster": roster, "key_holders": roster, "colluding": 2, "min_clients": 5}
    with pytest.raises(UsageError, match=r"can be 2 of the sites.*colluding_clients= to 2"):
        secagg.Aggregator(server, MODEL, privacy=PRIVACY, **options)
    secagg.Aggregator(server, MODEL, privacy=replace(PRIVACY, colluding_clients=2), **options)


@pytest.mark.parametrize(
    "own",
    [
        {"privacy": None},
        {"privacy": replace(PRIVACY, clip_norm=0.5)},
        {"privacy": replace(PRIVACY, noise_multiplier=3.0)},
        {"privacy": replace(PRIVACY, colluding_clients=2)},
        {"min_clients": 4},
    ],
    ids=["none", "norm", "multiplier", "colluders", "min_clients"],
)
def test_a_client_holds_the_round_to_its_own_parameters(own):
    parties = Parties(MODEL, 4, 1, privacy=PRIVACY, min_clients=3)
    parties.client(0, privacy=replace(PRIVACY, delta=1e-9))
    with refused("policy", next(iter(own))):
        parties.client(0, **own)


def test_a_private_client_keeps_out_of_a_round_without_noise():
    with refused("policy", "the round adds no noise"):
        Parties(MODEL, bound=1.0).client(0, privacy=PRIVACY)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    accounting.epsilon_of.cache_clear()
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(ImportError, match=r"\[privacy\]"):
        secagg.aggregate([MODEL] * 2, privacy=PRIVACY)


def test_a_client_sends_no_metrics_in_a_private_round():
    client = Committee(MODEL, k=1, privacy=PRIVACY).client_role(0)
    with pytest.raises(UsageError, match="private"):
        client.metrics_message({"loss": 0.5}, 1)
