"""The size and the weights that a sum needs, and the key holders that a round believes."""

import numpy as np
import pytest
from committee import Committee
from support import Parties, mean64, refused, seeded

import secagg
from secagg import rules
from secagg.errors import RoundError
from secagg.protocol import weighing
from secagg.protocol.cohort import is_dominated, is_even
from secagg.protocol.messages.framing import flags
from secagg.roles import Committee as Holders
from secagg.roles import Configuration, Mode

ZERO = {"w": np.zeros(500, np.float32)}
COUNTS = [12_000, 3000, 800, 250, 40]
PRIVATE = secagg.Privacy(clip_norm=1, noise_multiplier=1)


def updates(n):
    return [{"w": row} for row in np.random.default_rng(0).normal(0, 0.1, (n, 500)).astype("f4")]


@pytest.mark.parametrize(
    ("sites", "holders", "options", "expected"),
    [
        (2, range(100, 103), {}, 3),
        (5, range(100, 103), {}, 3),
        (10, range(100, 103), {}, 6),
        (10, range(100, 103), {"rule": rules.MultiKrum(1)}, 6),
        (10, range(100, 103), {"rule": rules.CoordinateMedian(1)}, 3),
        (20, range(10), {"rule": rules.NormClip(then=rules.TrimmedMean(1))}, 5),
        (5, range(5), {"colluding": 2}, 4),
        (10, range(100, 103), {"rule": rules.Sum()}, 10),
        (10, range(100, 103), {"rule": rules.Sum(), "privacy": PRIVATE}, 6),
        (10, range(100, 103), {"min_clients": 2}, 2),
    ],
)
def test_the_default_min_clients(sites, holders, options, expected):
    options = dict(options)
    committee = Holders.of([bytes([h]) * 32 for h in holders], options.pop("colluding", None))
    roster = [bytes([site]) * 32 for site in range(sites)]
    assert Configuration.for_committee(committee, roster, **options).min_clients == expected


@pytest.mark.parametrize("options", [{}, {"rule": rules.Sum()}])
def test_key_holders_and_clients_ask_for_that_default_by_themselves(options):
    least = 6 if options else 3
    parties = Parties(ZERO, 7, 3, min_clients=least, **options)
    with refused("policy", f"result of {least} clients"):
        parties.holder(0, parties.aggregator.proposal, min_clients=None)
    with refused("policy", f"result of {least} clients"):
        parties.client(0, min_clients=None)


def test_any_two_panels_of_a_committee_share_an_honest_key_holder():
    for size in range(1, 33):
        for colluding in range(size):
            panel = Holders.of([bytes([h]) * 32 for h in range(size)], colluding).needed(
                Mode.LINEAR
            )
            assert 2 * panel - size > colluding >= 2 * (panel - 1) - size


@pytest.mark.parametrize(
    ("counts", "min_clients", "expected"),
    [
        (COUNTS, 3, False),
        ([50_000, 400, 300, 200], 3, True),
        ([2000, 2000, 60, 40], 3, False),
        ([2001, 2000, 60, 40], 3, True),
        ([2000, 2000, 60, 40], 4, False),
        ([2000, 100], 2, False),
        ([2001, 100], 2, True),
        ([2**40, 1], 1, False),
    ],
)
def test_the_rest_must_have_a_twentieth_of_the_largest_count(counts, min_clients, expected):
    assert is_dominated(counts, min_clients) is expected


def test_dominance_takes_every_partys_consent_and_then_reweighs_nothing():
    sent, counts = updates(4), [10**6, 400, 300, 1]
    parties = Parties(ZERO, 4, 3, degrees=counts, allow_dominance=True)
    with refused("policy", "dominate.*allow_dominance=True"):
        parties.client(0, allow_dominance=False)
    with refused("policy", "dominate.*allow_dominance=True"):
        parties.holder(0, parties.aggregator.proposal, allow_dominance=False)
    for result in (parties.send(sent).finish(), secagg.aggregate(sent, degrees=counts)):
        assert np.abs(result.weights["w"] - mean64(sent, "w", counts)).max() < 2e-6


def test_a_dominated_round_stays_open_for_more_statements_and_for_more_uploads():
    sent, parties = updates(5), Parties(ZERO, 5, 3, degrees=COUNTS)
    for send, close in ((parties.state, parties.settle), (parties.send, parties.finish)):
        send([*sent[:2], None, *sent[3:]])
        with pytest.raises(RoundError, match="client 0 has so many more samples") as caught:
            close()
        assert caught.value.party == 0
        send([None, None, sent[2]])
        close()
    assert np.abs(parties.finish().weights["w"] - mean64(sent, "w", COUNTS)).max() < 1e-7


def test_a_metric_that_one_client_dominates_has_no_mean():
    parties = Committee(ZERO, 5, 3, degrees=COUNTS)
    own = [{"all": 1, "some": 1}, {"all": 1, "some": 1}, {"all": 1}, {"all": 1, "some": 1}]
    sent = [parties.client_role(c).metrics_message(m, COUNTS[c]) for c, m in enumerate(own)]
    exchange = parties.aggregator.metrics_collector().exchange(sent, parties.publics)
    pairs = zip(parties.publics, parties.holders, strict=True)
    means = exchange.means({p: list(h.answer_metrics(exchange.request(p))) for p, h in pairs})
    assert (means.values, means.too_few) == ({"all": 1}, ["some"])


@seeded(20)
def test_the_aggregators_whole_weights_are_always_even(seed):
    rng = np.random.default_rng(seed)
    for _ in range(50):
        n = int(rng.integers(1, 30))
        least, wanted = int(rng.integers(1, n + 1)), np.exp(rng.normal(0, rng.uniform(0, 6), n))
        wanted, norms = (
            wanted / (wanted.sum() if seed % 2 else wanted.max()),
            rng.lognormal(0, 2, n),
        )
        applied = weighing.applied(weighing.evened(wanted, norms, False, least), norms, least)
        weights, scale = weighing.whole(applied, least)
        assert is_even(weights.tolist(), least)
        assert weights.max() <= 255
        np.testing.assert_allclose(weights * scale, applied, rtol=1e-9)


def progress(counts, rule, attacks, **options):
    """Return how far a result goes in the good updates' direction, where they go about 1."""
    sent = [{"w": update["w"] * 0.3 + 0.1} for update in updates(len(counts))]
    for client, factor in attacks.items():
        sent[client]["w"] *= factor
    result = Parties(ZERO, len(counts), 3, rule=rule, degrees=counts, **options).send(sent).finish()
    return result.weights["w"].mean() / 0.1


@pytest.mark.parametrize("factor", [-8, -100])
@pytest.mark.parametrize(
    "rule", [rules.GeometricMedian(), rules.NormClip(), rules.CentredClipping()]
)
def test_a_round_fails_where_the_cap_would_let_an_outlier_back_in(rule, factor):
    with pytest.raises(RoundError, match=r"relies on only 2 of the updates.*add clients"):
        progress([1] * 3, rule, {0: factor})
    assert progress([1] * 4, rule, {0: factor}) > 0.45


@pytest.mark.parametrize("attacks", [{1: -20}, {1: -100, 2: -100}, {3: -5, 4: 100}])
def test_the_cap_gives_no_weight_to_bad_sites_with_few_samples(attacks):
    assert progress(COUNTS, rules.GeometricMedian(), attacks) > 0.9


def test_a_clipped_mean_keeps_its_length_under_unlike_sample_counts():
    sent = [{"w": np.ones(500, np.float32)}] * 5
    result = Parties(ZERO, 5, 3, rule=rules.NormClip(), degrees=COUNTS).send(sent).finish()
    np.testing.assert_allclose(result.weights["w"], 1, atol=0.01)
    np.testing.assert_allclose(result.coefficients * 4290, [1600, 1600, 800, 250, 40], atol=7)


def deny(parties, holder, clients):
    """Have a key holder claim that it cannot open these clients' shares."""
    role, n = parties.holders[holder], len(parties.roster)
    real = role._take_shares
    role._take_shares = lambda *a: flags(set(range(n)) - set(clients), n) + real(*a)[n:]


@pytest.mark.parametrize("rule", [rules.Mean(), rules.GeometricMedian()])
@pytest.mark.parametrize(
    ("holders", "denials", "excluded", "rejected"),
    [
        (5, {1: [0, 1]}, [1], []),
        (5, {1: [0], 3: [0]}, [], [0]),  # more than c cannot open it
        (5, {1: [0, 1], 3: [2]}, [1], [2]),  # only one can be spared
        (3, {1: [0]}, [], [0]),
    ],
)
def test_a_client_is_left_out_only_if_no_panel_has_its_shares(
    rule, holders, denials, excluded, rejected
):
    parties = Committee(ZERO, 5, holders, rule=rule).send(updates(5))
    for holder, clients in denials.items():
        deny(parties, holder, clients)
    result = parties.finish()
    assert list(result.rejected) == rejected
    assert result.selected == [client for client in range(5) if client not in rejected]
    assert list(parties.aggregator.excluded) == [parties.publics[h] for h in excluded]
