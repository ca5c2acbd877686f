"""Further sums on a reference that has had one. test_leaks.py has the sums that are refused."""

import itertools
import threading

import numpy as np
import pytest
from committee import Committee
from support import FIXTURES, Parties, mean64, refused, seeded

import secagg
from secagg import rules
from secagg.errors import RoundError, StorageError
from secagg.protocol.repeats import LINEAR, RepeatRule, ServedSum, sums_to_bytes
from secagg.roles import SumMemory

ZERO = {"w": np.zeros(500, np.float32)}
COUNTS = [12_000, 3000, 800, 250, 40]
MEDIAN = {"rule": rules.GeometricMedian()}


def updates(n, seed=0, absent=()):
    rows = np.random.default_rng(seed).normal(0.1, 0.1, (n, 500)).astype("f4")
    return [None if index in absent else {"w": row} for index, row in enumerate(rows)]


def run(sent, like=None, k=4, kind=Parties, **options):
    parties = kind(ZERO, len(sent), k, like=like, **{"reference": ZERO} | options).send(sent)
    return parties, parties.finish()


def assert_is_its_coefficients(result, sent):
    used = result.selected
    expected = result.coefficients[used] @ [sent[client]["w"].astype(float) for client in used]
    assert np.abs(result.weights["w"] - expected).max() <= result.error_bound


@seeded(12)
def test_no_combination_of_allowed_sums_isolates_a_client_even_from_another(seed):
    rng, rule = np.random.default_rng(seed), RepeatRule(3, False, frozenset())
    clients, served = [bytes([c]) * 32 for c in range(12)], set()
    for _ in range(600):
        row = np.repeat(rng.integers(0, 3, 4), 3) + (rng.random(12) < 0.1)
        name = str(rng.choice([LINEAR, "parameters"]))
        row = np.minimum(row, 1) if name == LINEAR else row
        new = {ServedSum.of(name, {c: int(w) for c, w in zip(clients, row, strict=True) if w})}
        if np.count_nonzero(row) >= 6 and not rule.all_exposed(served, new):
            served |= new
    matrix = np.array([[each.weights.get(c, 0) for c in clients] for each in served])
    rank = np.linalg.matrix_rank(matrix)
    assert rank >= 2
    for pair in itertools.combinations(range(12), 2):  # no combination is zero outside a pair
        assert np.linalg.matrix_rank(np.delete(matrix, pair, axis=1)) == rank


@pytest.mark.parametrize("options", [{}, MEDIAN, {"rule": rules.MultiKrum(1)}])
@pytest.mark.parametrize("counts", [COUNTS, None])
def test_five_sites_can_train_from_one_model_again_and_again(options, counts):
    parties, first = run(updates(5), degrees=counts, **options)
    for seed in range(1, 5):
        _, result = run(sent := updates(5, seed), parties, degrees=counts, **options)
        np.testing.assert_allclose(result.coefficients, first.coefficients)
        assert_is_its_coefficients(result, sent)


def test_a_robust_repeat_does_not_keep_the_weight_of_an_update_that_has_gone_bad():
    parties, _ = run(updates(5), **MEDIAN)
    sent = updates(5, 1)
    sent[2]["w"] *= -30
    with pytest.raises(RoundError, match=f"At risk: {parties.roster[2].hex()[:8]}$"):
        run(sent, parties, **MEDIAN)
    _, result = run(sent, parties, may_reveal=parties.roster[2:3], **MEDIAN)
    assert result.selected == [0, 1, 3, 4]
    assert_is_its_coefficients(result, sent)


@pytest.mark.parametrize("rule", [rules.NormBound(), rules.NormClip(), rules.CentredClipping()])
def test_nor_does_it_under_a_rule_of_norms(rule):
    parties, _ = run(sent := updates(5), rule=rule)
    sent[2]["w"] *= -10
    with pytest.raises(RoundError, match="summed before"):
        run(sent, parties, rule=rule)


def test_a_coordinate_wise_repeat_keeps_the_buckets():
    rule, sent = rules.CoordinateMedian(1), updates(12)
    parties, first = run(sent, rule=rule)
    _, again = run(sent, parties, rule=rule)
    assert np.abs(again.weights["w"] - first.weights["w"]).max() <= 2 * first.error_bound
    _, fewer = run(updates(12, absent=[5]), parties, rule=rule)
    assert len(fewer.selected) == 9


def test_each_group_of_a_robust_round_has_its_own_earlier_sums():
    def states(seed):
        return [u | {"bn.running_mean": u["w"][:8] * 9} for u in updates(5, seed)]

    model = ZERO | {"bn.running_mean": np.zeros(8, np.float32)}
    parties = Parties(model, 5, 3, reference=model, **MEDIAN)
    first = parties.send(states(0)).finish()
    again = Parties(model, 5, 3, reference=model, like=parties, **MEDIAN).send(states(1)).finish()
    assert not np.allclose(*(group.coefficients for group in first.groups.values()))
    for name, group in first.groups.items():
        np.testing.assert_allclose(again.groups[name].coefficients, group.coefficients)


@pytest.mark.parametrize("options", [{}, MEDIAN])
def test_a_large_federation_finds_a_cohort_by_itself(options):
    parties, _ = run(updates(8), **options)
    _, result = run(sent := updates(8, absent=[4]), parties, **options)
    assert len(result.selected) == 5
    assert len(result.rejected) == (0 if options else 2)
    assert_is_its_coefficients(result, sent)


def test_it_leaves_out_the_fewest_samples_that_hide_the_absent_site():
    counts = [5000, 4000, 4000, 4000, 4000, 4000, 4000, 300, 200, 100, 90]
    parties, _ = run(updates(11), degrees=counts)
    _, result = run(updates(11, absent=[0]), parties, degrees=counts)
    assert list(result.rejected) == [7, 8, 9, 10]  # 90 + 100 is under 5% of the absent site's


def test_a_newcomer_to_a_repeat_waits_for_the_next_model():
    parties, _ = run(updates(5, absent=[4]))
    _, result = run(sent := updates(5), parties)
    assert list(result.rejected) == [4]
    assert np.abs(result.weights["w"] - mean64(sent[:4], "w")).max() < 2e-6


def test_neither_the_names_nor_the_order_nor_the_ties_make_another_topic():
    torch = pytest.importorskip("torch")  # only its tensors can be tied

    def topic(model, **options):
        options = options or {"reference": model}
        return Committee(model, 3, 3, like=first, **options).opening.proposal.topic

    first, a, b = Committee(ZERO, 3, 3), torch.ones(3), torch.arange(4.0)
    models = [{"a": a, "b": b}, {"module.b": b, "x": a}, {"a": a, "b": b, "c": a}]
    models.append({"a": a, "b": b, "c": a.clone()})
    assert len({topic(model) for model in models}) == 1
    assert topic(models[0]) != topic({"a": a, "b": b + 1})
    assert topic(models[0], rule=rules.Sum()) == topic(ZERO, rule=rules.Sum()) is not None


def test_a_round_that_failed_before_its_sum_can_be_repeated_with_other_sites():
    first = Parties(ZERO, 5, 4, reference=ZERO, **MEDIAN).send(updates(5)).handed_over()
    first.exchange()
    first.aggregator.abort()
    assert run(updates(5, absent=[0]), first, **MEDIAN)[1].selected == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "options",
    [
        {"reference": {"w": np.full(500, 0.5, np.float32)}},
        {"privacy": secagg.Privacy(clip_norm=1, noise_multiplier=1)},
    ],
)
def test_other_rounds_may_lack_one_site(options):
    parties, _ = run(updates(5))
    assert run(updates(5, absent=[0]), parties, **options)[1].selected == [1, 2, 3, 4]


def test_means_without_a_reference_are_no_repeats():
    parties, _ = run(updates(5), reference=None)
    assert run(updates(5, absent=[0]), parties, reference=None)[1].selected == [1, 2, 3, 4]


def test_revealing_a_site_takes_every_key_holder():
    parties, _ = run(updates(5))
    sent, waiver = updates(5, absent=[4]), {"may_reveal": parties.roster[4:]}
    with pytest.raises(RoundError, match="summed before"):
        run(sent, parties, absent=[3], **waiver)
    with pytest.raises(RoundError, match="summed before"):
        run(sent, parties, may_reveal=parties.roster[:1])
    second, result = run(sent, parties, **waiver)
    assert result.selected == [0, 1, 2, 3]
    with refused("policy", "may reveal the update of"):
        second.holder(0, second.aggregator.proposal, may_reveal=())


def test_a_site_that_holds_a_key_cannot_stop_the_others_by_staying_away():
    parties = Parties(ZERO, 5, 4)
    parties.ids[-1] = parties.members[4]
    parties, _ = run(updates(5), parties)
    _, result = run(updates(5, absent=[4]), parties, absent=[3], may_reveal=parties.roster[4:])
    assert result.selected == [0, 1, 2, 3]


def test_a_key_holder_that_missed_the_first_sum_cannot_be_used_to_forget_it():
    parties, _ = run(updates(5), absent=[0])
    with pytest.raises(RoundError, match="summed before"):
        run(updates(5, absent=[4]), parties, absent=[3])


def test_a_key_holder_that_makes_up_an_earlier_sum_is_left_out():
    parties = Committee(ZERO, 8, 4, reference=ZERO).send(updates(8))
    real, story = parties.holders[0]._take_shares, dict.fromkeys(parties.roster[:7], 1)
    made_up = sums_to_bytes([ServedSum.of(LINEAR, story)])
    parties.holders[0]._take_shares = lambda *request: real(*request)[:8] + made_up
    assert len(parties.finish().selected) == 8
    assert list(parties.aggregator.excluded) == parties.publics[:1]


def test_a_site_cannot_get_its_story_believed_by_spoiling_a_share():
    parties = Committee(ZERO, 7, 4, reference=ZERO).send(updates(7))
    liar, honest = (holder._take_shares for holder in parties.holders[:2])
    story = sums_to_bytes([ServedSum.of(LINEAR, dict.fromkeys(parties.roster[:5], 1))])
    parties.holders[0]._take_shares = lambda *request: liar(*request)[:7] + story
    parties.holders[1]._take_shares = lambda *request: b"\0" + honest(*request)[1:]
    assert parties.finish().selected == [1, 2, 3, 4, 5, 6]
    assert list(parties.aggregator.excluded) == parties.publics[:1]


def test_a_key_holder_serves_one_of_two_rounds_that_are_open_on_one_model():
    first = Parties(ZERO, 9, 3, reference=ZERO).send(updates(9))
    second = Parties(ZERO, 9, 3, reference=ZERO, like=first).send(updates(9, absent=[0, 1, 2]))
    first.finish()
    with pytest.raises(RoundError, match="summed while this one was open"):
        second.finish()


def test_a_metric_of_one_model_keeps_its_cohort():
    def means(clients, name="loss", counts=(1,) * 5, **options):
        parties = Committee(ZERO, 5, 3, reference=ZERO, like=first, **options)
        sent = [parties.client_role(c).metrics_message({name: 2}, counts[c]) for c in clients]
        exchange = parties.aggregator.metrics_collector().exchange(sent, parties.publics)
        pairs = zip(parties.publics, parties.holders, strict=True)
        return exchange.means({p: list(h.answer_metrics(exchange.request(p))) for p, h in pairs})

    first = Committee(ZERO, 5, 3)
    assert means(range(5)).values == means(range(5)).values == {"loss": 2}
    with pytest.raises(RoundError, match="these metrics have been summed before"):
        means(range(4))
    with pytest.raises(RoundError, match="these metrics have been summed before"):
        means(range(5), counts=(1, 1, 2, 1, 1))
    assert means(range(4), "accuracy").clients == {"accuracy": 4}
    assert means(range(4), may_reveal=first.roster[4:]).clients == {"loss": 4}


def test_a_key_holder_with_a_key_file_remembers_in_its_next_process_and_for_any_aggregator(
    tmp_path,
):
    parties = Parties(ZERO, 5, 1)
    parties.holder_ids[0].save(path := tmp_path / "holder.key")
    run(updates(5), parties, k=1)
    parties.ids[0], parties.ids[-1] = secagg.Identity.generate(), secagg.Identity.load(path)
    with pytest.raises(RoundError, match="summed before"):
        run(updates(5, absent=[4]), parties, k=1)
    [entry] = tmp_path.glob("holder.state/*-sums/*/1")
    entry.write_bytes(entry.read_bytes()[:-1])
    with pytest.raises(StorageError, match=r"record of a sum in .* is truncated"):
        run(updates(5), parties, k=1)


def test_of_two_processes_that_add_at_once_the_second_sees_the_first(tmp_path):
    both, seen = threading.Barrier(2), []

    def add(name):
        def check(served):
            seen.append((name, {each.name for sums in served for each in sums}))
            if not served:
                both.wait(10)

        SumMemory(tmp_path).add(b"topic", {ServedSum.of(name, {bytes(32): 1})}, check)

    threads = [threading.Thread(target=add, args=(name,)) for name in "ab"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    [winner], [loser] = SumMemory(tmp_path).recall(b"topic")
    assert (loser.name, {winner.name}) in seen


def test_a_stored_memory_opens(tmp_path):
    (folder := tmp_path / "00").mkdir()
    (folder / "1").write_bytes((FIXTURES / "served-sums-v1.bin").read_bytes())
    weights = {bytes([client]) * 32: count for client, count in enumerate(COUNTS)}
    assert SumMemory(tmp_path).recall(b"\0") == [{ServedSum.of(LINEAR, weights)}]
