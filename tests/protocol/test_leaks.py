"""Ways in which one party could read an update. Each works without its guard, and fails with it.

The reader always has the result, and may be the aggregator, a key holder and a client at once.
"""

import itertools
from contextlib import nullcontext
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from committee import Committee
from support import P, Parties, integers, residues

from secagg import rules
from secagg.encoding.assembly import Assembly
from secagg.errors import RoundError, UsageError
from secagg.protocol import cohort, committee, configuration, weighing
from secagg.protocol.messages import metrics
from secagg.protocol.messages.framing import VerifiedBody, flags, read_flags
from secagg.protocol.messages.proposal import Proposal
from secagg.protocol.messages.requests import Query
from secagg.ring import floats, ntt, packing, shamir
from secagg.ring.params import N
from secagg.roles import KeyHolderRole, holder_configuration, key_holder
from secagg.roles.aggregator.repeating import Repeat
from secagg.roles.aggregator.share_exchange import ShareExchange
from secagg.wire.envelope import Subject

SIZE = 2000
ZERO = {"w": np.zeros(SIZE, np.float32)}


@pytest.fixture(params=[True, False], ids=["guarded", "unguarded"])
def guarded(request):
    return request.param


@pytest.fixture
def remove(guarded, monkeypatch):
    """Return a function that replaces a guard, in the unguarded run only."""
    return lambda *what: None if guarded else monkeypatch.setattr(*what)


def updates(n, size=SIZE):
    return [{"w": row} for row in np.random.default_rng(0).normal(0, 0.1, (n, size)).astype("f4")]


def distance(guess, update):
    """Return how far the best multiple of the guess is from the update, relative to its norm."""
    guess, update = np.asarray(guess, float), np.asarray(update["w"], float)
    return np.linalg.norm(guess * (guess @ update) / (guess @ guess) - update) / np.linalg.norm(
        update
    )


def refusal(guarded, kind, match):
    return pytest.raises(kind, match=match) if guarded else nullcontext()


def result_of(parties, sent):
    return parties.send(sent).finish().weights["w"].astype(float)


def with_two_clients(remove):
    for module in (configuration, holder_configuration):
        remove(module, "default_min_clients", lambda *_, **__: 2)


def test_the_geometric_median_does_not_settle_on_the_site_with_the_most_samples(guarded, remove):
    remove(cohort, "UNEVENNESS", 254)
    remove(weighing, "UNEVENNESS", 254)
    sent, counts = updates(5), [4500, 2000, 1500, 1000, 1000]
    for update in sent[1:]:  # sites with fewer samples are noisier
        update["w"] = update["w"] * 1.5 + sent[0]["w"]
    result = result_of(Parties(ZERO, 5, 3, rule=rules.GeometricMedian(), degrees=counts), sent)
    assert distance(result, sent[0]) > 0.4 if guarded else distance(result, sent[0]) < 0.03


@pytest.mark.parametrize("counts", [[50_000, 400, 300, 200], [10**6, 2000, 1000, 1000]])
@pytest.mark.parametrize("are_stated", [False, True])
def test_a_mean_is_not_nearly_one_sites_update(guarded, remove, counts, are_stated):
    remove(cohort, "_DOMINANCE", 10**9)
    sent, options = updates(4), {"max_degree": 10**6} if are_stated else {"degrees": counts}
    with refusal(guarded, RoundError if are_stated else UsageError, "client 0 has so many more"):
        parties = Parties(ZERO, 4, 3, **options).send(sent, counts)
        assert distance(parties.finish().weights["w"], sent[0]) < 0.012


def test_key_holders_refuse_a_dominated_cohort_that_the_aggregator_picks(guarded, remove):
    remove(cohort, "_DOMINANCE", 10**9)
    sent = updates(5)
    parties = Committee(ZERO, 5, 3, degrees=[12_000, 3000, 800, 250, 40]).send(sent).handed_over()
    with refusal(guarded, RoundError, "client 0 has so many more"):
        request = parties.sum_request([0, 1, 2], [0, 1, 4])
        key = shamir.combined([parties.heard(h, request) for h in range(3)], [1] * 3)
        assert np.array_equal(key, sum(parties.key(c).astype(int) for c in (0, 1, 4)) % P[:2])


def test_a_round_after_a_rollback_does_not_lack_one_site(guarded, remove):
    remove(Proposal, "topic", None)
    sent, first = updates(5), Parties(ZERO, 5, 4, reference=ZERO)
    before = result_of(first, sent)
    with refusal(guarded, RoundError, f"summed before.*may_reveal=.*{first.roster[4].hex()[:8]}"):
        after = result_of(Parties(ZERO, 5, 4, reference=ZERO, like=first), [*sent[:4], None])
        assert distance(5 * before - 4 * after, sent[4]) < 1e-4


def test_a_repeat_does_not_change_one_sites_sample_count(guarded, remove):
    remove(Proposal, "topic", None)
    sent, options = updates(5), {"reference": ZERO, "degrees": [4, 3, 3, 3, 3]}
    before = result_of(first := Parties(ZERO, 5, 3, **options), sent)
    with refusal(guarded, RoundError, "summed before"):
        after = result_of(Parties(ZERO, 5, 3, reference=ZERO, like=first), sent)
        assert distance(16 * before - 15 * after, sent[0]) < 1e-3


@pytest.mark.parametrize("min_clients", [None, 3])
def test_a_site_cannot_miss_the_second_of_two_equal_sums(guarded, remove, min_clients):
    with_two_clients(remove)
    remove(Proposal, "topic", None)
    sent, options = updates(5), {"rule": rules.Sum(), "min_clients": min_clients}
    before = result_of(first := Parties(ZERO, 5, 3, **options), sent)
    with refusal(guarded, RoundError, "summed before" if min_clients else "needs 5 valid updates"):
        after = result_of(Parties(ZERO, 5, 3, like=first, **options), [*sent[:4], None])
        assert distance(before - after, sent[4]) < 1e-4


def test_an_aggregator_that_is_a_site_cannot_sum_itself_and_one_other(guarded, remove):
    with_two_clients(remove)
    sent = updates(5)
    with refusal(guarded, RoundError, "needs 3 valid updates and has 2"):
        result = result_of(Parties(ZERO, 5, 3), [*sent[:2], None, None, None])
        assert distance(2 * result - sent[0]["w"], sent[1]) < 1e-4


@pytest.fixture
def reckless(monkeypatch):
    """Make the aggregator ask for whatever sum it has uploads for."""
    monkeypatch.setattr(Repeat, "cohort", lambda *_: [])
    monkeypatch.setattr(Repeat, "selection", lambda *arguments: arguments[-1])


@pytest.mark.parametrize("hides_the_first", [False, True])
def test_the_aggregator_cannot_repeat_a_round_that_it_calls_failed(
    guarded, remove, reckless, monkeypatch, hides_the_first
):
    remove(KeyHolderRole, "_remember", lambda *_: None)
    sent, first = updates(5), Committee(ZERO, 5, 4, reference=ZERO)
    before = result_of(first, sent)
    if hides_the_first:
        real = Repeat.__init__
        monkeypatch.setattr(Repeat, "__init__", lambda s, opening, _: real(s, opening, frozenset()))
    second = Committee(ZERO, 5, 4, reference=ZERO, like=first, label=b"again")
    with refusal(guarded, RoundError, "leaves out a sum" if hides_the_first else "summed before"):
        assert distance(5 * before - 4 * result_of(second, [*sent[:4], None]), sent[4]) < 1e-4


def test_two_rounds_cannot_have_disjoint_key_holders(guarded, remove):
    remove(committee.Committee, "smallest_panel", 2)
    sent = updates(5)
    with refusal(guarded, RoundError, "needs offers from 3 key holders and has 2"):
        first = Parties(ZERO, 5, 4, reference=ZERO, absent=(2, 3))
        second = Parties(ZERO, 5, 4, reference=ZERO, absent=(0, 1), like=first)
        before, after = result_of(first, sent), result_of(second, [*sent[:4], None])
        assert distance(5 * before - 4 * after, sent[4]) < 1e-4


def test_three_cohorts_that_each_differ_by_three_sites_do_not_isolate_one(
    guarded, remove, reckless
):
    remove(KeyHolderRole, "_remember", lambda *_: None)
    sent, parties, sums = updates(7), None, []
    with refusal(guarded, RoundError, "summed before"):
        for members in (range(7), (0, 1, 2, 6), (3, 4, 5, 6)):
            parties = Parties(ZERO, 7, 3, reference=ZERO, like=parties)
            own = [update if index in members else None for index, update in enumerate(sent)]
            sums.append(len(members) * result_of(parties, own))
        assert distance(sums[1] + sums[2] - sums[0], sent[6]) < 1e-4
    assert len(sums) == (2 if guarded else 3)


def test_one_cohort_cannot_be_summed_under_two_sets_of_weights(guarded, remove, reckless):
    remove(KeyHolderRole, "_remember", lambda *_: None)
    sent, options = updates(5), {"reference": ZERO, "max_norm": 8.0}
    before = result_of(first := Parties(ZERO, 5, 3, rule=lambda _: [1] * 5, **options), sent)
    second = Parties(ZERO, 5, 3, rule=lambda _: [2, 1, 1, 1, 1], like=first, **options)
    with refusal(guarded, RoundError, "summed before"):
        assert distance(result_of(second, sent) - before, sent[0]) < 1e-4


def test_the_aggregator_cannot_weigh_updates_255_to_1(guarded, remove, monkeypatch):
    remove(cohort, "UNEVENNESS", 255)
    monkeypatch.setattr(weighing, "UNEVENNESS", 255)  # the aggregator's own cap
    monkeypatch.setattr(rules.MultiKrum, "_decide", lambda *_: rules.base.Selection(weights))
    sent, weights = updates(5), np.array([[255, 1, 1, 0, 0]]) / 257
    with refusal(guarded, RoundError, "at least half of the largest weight"):
        result = result_of(Parties(ZERO, 5, 3, rule=rules.MultiKrum(1)), sent)
        assert distance(result, sent[0]) < 0.007


def crafted_entries(parties, query):
    """Return the total of the key holders' answers to a query, as [prime, entry]."""
    chunks = query.chunks(parties.opening.proposal.parameters)
    request = parties.request(Subject.QUERY, flags(range(3), 3), *chunks)
    total = shamir.combined([parties.heard(h, request) for h in range(3)], [1] * 3)
    return total[0].astype(np.int64)


def true_query(parties):
    request = parties.aggregator.request(parties.publics[0])
    reader = VerifiedBody.of(request, parties.server.public, None, Subject.QUERY).reader()
    read_flags(reader, 3)
    return Query.read(reader, parties.opening.proposal)


def ciphertext(parties, client):
    b = np.empty((parties.scheme.blocks[0].count, 3, N), np.uint32)
    packing.unpack_into(parties.stored(client, 0), b)
    return integers(ntt.inverse(b))[0]


def picking(parties, position, factor):
    """Return the w of the direction that is `factor` at one position, and 0 elsewhere."""
    direction = ntt.forward(residues([factor * (i == position) for i in range(N)]))[0]
    a = parties.public(parties.scheme.blocks[0])[0, 0].astype(np.int64)
    return a[:, ::-1] * direction % P


def as_numbers(entries, own):
    padded = np.pad(entries, ((0, 0), (0, N - entries.shape[1])))
    total = (padded + residues([*own, *[0] * (N - len(own))])[0]) % P
    return integers(total)[: len(own)].astype(float)


def test_the_aggregator_cannot_craft_the_probes(guarded, remove):
    sent, real = updates(3, 31), key_holder.checked_squares
    parties = Committee(sent[0], 3, 3, rule=rules.GeometricMedian()).send(sent).handed_over()
    query, step = true_query(parties), parties.scheme.units[0]
    remove(key_holder, "checked_squares", lambda _, *rest: real(query, *rest))
    crafted = query.polynomials[0].copy()
    crafted[0, 3 : 3 + 31] = [picking(parties, position, 2**40) for position in range(31)]
    with refusal(guarded, RoundError, "probes are not those of its seed"):
        entries = crafted_entries(parties, replace(query, polynomials=[crafted]))[:, 6 : 6 + 31]
        values = as_numbers(entries, ciphertext(parties, 0)[:31] * 2**40) * 2.0**-40 * step
        assert np.abs(values - sent[0]["w"]).max() < 1e-4
    assert parties.holders[0].phase == ("failed" if guarded else "selected")


def test_the_aggregator_cannot_craft_another_clients_u(guarded, remove):
    remove(KeyHolderRole, "_require_signed", lambda *_: None)
    sent = updates(3, 31)
    parties = Committee(sent[0], 3, 3, rule=rules.GeometricMedian()).send(sent).handed_over()
    query = true_query(parties)
    crafted = query.polynomials[0].copy()
    crafted[0, 1] = (crafted[0, 1] + picking(parties, 7, 2**50)) % P
    with refusal(guarded, RoundError, "u that client 1 has signed"):
        entry = crafted_entries(parties, replace(query, polynomials=[crafted]))[:, 1:2]
        own = parties.aggregator._exchange._own_terms[0][:, 1:2].astype(np.int64)
        [value] = as_numbers(entry + own, ciphertext(parties, 0)[7:8] * 2**50)
        assert value * 2.0**-50 * parties.scheme.units[0] == pytest.approx(
            sent[0]["w"][7], abs=1e-4
        )


@pytest.mark.parametrize("holders", [5, 3])
def test_a_key_holder_cannot_choose_the_cohort(guarded, remove, monkeypatch, holders):
    remove(ShareExchange, "_credible", lambda _, reports: list(reports))
    remove(cohort, "_DOMINANCE", 10**9)
    sent, counts = updates(5), [12_000, 3000, 800, 250, 40]
    parties = Committee(ZERO, 5, holders, degrees=counts).send(sent)
    liar, real = parties.holders[2], parties.holders[2]._take_shares
    monkeypatch.setattr(liar, "_take_shares", lambda *a: flags([0, 2, 4], 5) + real(*a)[5:])
    # With no key holder to spare, the round has to believe it, and then fails.
    with refusal(guarded and holders == 3, RoundError, "client 0 has so many more"):
        result = parties.finish()
        guess = result.weights["w"] - result.coefficients[2] * sent[2]["w"]
        assert distance(guess, sent[0]) > 0.2 if guarded else distance(guess, sent[0]) < 0.004
        assert result.selected == ([0, 1, 2, 3, 4] if guarded else [0, 2, 4])
        assert list(parties.aggregator.excluded) == parties.publics[2:3] * guarded


def best_fits(totals, counts, candidates):
    """For each total, return the candidates whose weighted sum is nearest to it."""
    sums = candidates @ np.array(counts)
    order = np.argsort(sums)
    middles = (sums[order][1:] + sums[order][:-1]) / 2
    return candidates[order[np.searchsorted(middles, totals)]]


@pytest.mark.parametrize(
    ("dtype", "place", "bound"),
    [(ml_dtypes.bfloat16, 2.0**-8, None), (ml_dtypes.bfloat16, 2.0**-8, 1), ("f4", 2.0**-24, 1e-5)],
)
def test_a_precise_mean_cannot_be_split(guarded, remove, monkeypatch, dtype, place, bound):
    remove(floats, "add_blur", lambda *_: None)
    counts, seen = [4513, 2027, 1571, 1093], []
    steps = np.random.default_rng(0).integers(-3, 4, (4, SIZE))
    start = {"w": np.full(SIZE, 0.75, dtype)}
    sent = [{"w": (0.75 + row * place).astype(dtype)} for row in steps]
    real = Assembly.store
    monkeypatch.setattr(Assembly, "store", lambda *a: (seen.append(a[3] * a[4]), real(*a)))
    Parties(start, 4, 3, reference=start, degrees=counts, bound=bound).send(sent).finish()
    candidates = np.array(list(itertools.product(range(-3, 4), repeat=4)))
    found = best_fits(seen[0] * sum(counts) / place, counts, candidates)
    share = (found == steps.T).all(axis=1).mean()
    assert share < 0.02 if guarded else share > 0.85


def test_a_mean_of_short_metrics_cannot_be_split(guarded, remove, monkeypatch):
    remove(metrics, "_BLUR", 24)
    monkeypatch.setattr(metrics, "mean_of", lambda total, _: total % metrics.PRIME / metrics.SCALE)
    counts, hits = [45_131, 20_273, 15_719], np.random.default_rng(0).integers(60, 100, (3, 32))
    parties = Committee(ZERO, 3, 3, max_degree=10**6)
    sent = [
        parties.client_role(c).metrics_message({f"{i:02}": x / 100 for i, x in enumerate(row)}, n)
        for c, (row, n) in enumerate(zip(hits, counts, strict=True))
    ]
    exchange = parties.aggregator.metrics_collector().exchange(sent, parties.publics)
    pairs = zip(parties.publics, parties.holders, strict=True)
    means = exchange.means({p: list(h.answer_metrics(exchange.request(p))) for p, h in pairs})
    candidates = np.array(list(itertools.product(range(60, 100), repeat=3)))
    found = best_fits(100 * np.array(list(means.values.values())), counts, candidates)
    share = (found == hits.T).all(axis=1).mean()
    assert share < 0.2 if guarded else share > 0.75
