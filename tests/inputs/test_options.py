"""Options as people pass them: sample counts, flags, limits and rules of their own."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from support import Parties

from secagg import Weights, aggregate, rules
from secagg.errors import LimitWarning, RoundError, UsageError

UPDATES = [[1.0], [2.0], [30.0]]


@pytest.mark.parametrize(
    "degrees",
    [
        {1: 100, 2: 1, 3: 1},
        {100, 2, 3},
        b"abc",
        "123",
        {1: 1, 2: 1, 3: 1}.keys(),
        pd.DataFrame([[1, 1, 1]]),
    ],
    ids=lambda degrees: type(degrees).__name__,
)
def test_sample_counts_that_are_no_list_are_refused(degrees):
    for start in (
        lambda: aggregate(UPDATES, degrees=degrees),
        lambda: Parties([1.0], degrees=degrees),
    ):
        with pytest.raises(UsageError, match="list of sample counts") as caught:
            start()
        assert caught.value.option == "degrees"


@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        np.array,
        torch.tensor,
        pd.Series,
        np.vstack,
        lambda d: dict(enumerate(d)).values(),
    ],
)
def test_sample_counts_in_any_sequence_count_in_their_order(form):
    result = aggregate(UPDATES, degrees=form([6, 3, 1]), plaintext=True)
    assert result.weights.unboxed() == pytest.approx([4.2])


@pytest.mark.parametrize("value", ["false", "0", 0.5, 2, [False]], ids=repr)
@pytest.mark.parametrize("option", ["clip", "plaintext", "progress"])
def test_a_flag_is_true_or_false(option, value):
    with pytest.raises(UsageError, match=f"{option} must be True or False"):
        aggregate(UPDATES, **{option: value})


def test_the_other_entrances_check_their_flags_too(cipher):
    with pytest.raises(UsageError, match="clip must be True or False"):
        Parties([1.0]).upload(0, [100.0], clip="false")
    with pytest.raises(UsageError, match="inplace must be True or False"):
        Weights([1.0]).encrypted(cipher, inplace="no")
    assert aggregate(UPDATES, clip=np.False_, plaintext=1).upload_bytes == 0


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("idle", [0, 2])
def test_a_sample_count_of_zero_is_left_out_and_listed(kind_of_round, form, idle):
    updates, degrees = [[1.0], [2.0]], [10, 30]
    updates.insert(idle, {"never read": None})
    degrees.insert(idle, 0)
    result = aggregate(form(updates), degrees=degrees, **kind_of_round)
    assert result.weights.unboxed() == pytest.approx([1.75], abs=1e-5)
    assert result.rejected == {idle: "its degree is 0, so it is left out"}
    assert result.coefficients.tolist() == [degree / 40 for degree in degrees]


def test_a_sample_count_of_zero_has_no_part_in_a_robust_round(kind_of_round):
    options = {"degrees": [1, 0, 1], "rule": rules.NormBound(50)} | kind_of_round
    result = aggregate([[1.0], [40.0], [3.0]], **options)
    assert result.weights.unboxed() == pytest.approx([2], abs=1e-4)
    assert result.outcomes == ["selected", "rejected", "selected"]


@pytest.mark.parametrize("rule", [None, rules.NormBound(50)])
def test_the_roles_leave_a_sample_count_of_zero_out(rule):
    parties = Parties(np.zeros(300), degrees=[10, 30, 0], rule=rule, min_clients=2)
    updates = [np.full(300, value / 10) for [value] in UPDATES]
    assert parties.statement(2, [np.nan]) == parties.upload(2, [np.nan]) == []
    # On the wire that count is 1, so a client with such a configuration joins, and sends.
    assert not any(parties.deliver(parties.client(2, degrees=[10, 30, 1]).statement(updates[2])))
    assert parties.aggregator.awaited == [0, 1]
    result = parties.send(updates).finish()
    # A robust round caps the weights at 1 to 2.
    assert result.weights.unboxed() == pytest.approx(1 / 6 if rule else 0.175, abs=1e-5)
    assert list(result.rejected) == [2]


def test_a_sample_count_of_zero_does_not_count_towards_min_clients():
    parties = Parties([0.0], degrees=[10, 30, 0], min_clients=2).send([[1.0], None, [3.0]])
    with pytest.raises(RoundError, match="needs 2 valid updates and has 1"):
        parties.finish()


def test_a_client_that_states_a_sample_count_of_zero_sends_nothing():
    for options in ({"max_degree": 100}, {"degrees": [10, 30, 0]}):
        assert Parties([0.0], min_clients=2, **options).upload(2, [1.0], degree=0) == []


def test_one_warning_names_what_clip_has_cut(kind_of_round):
    masked = {"w": [1.0], "mask": [-1e4, 0.0]}
    updates = [masked, {"w": [1.0], "mask": [0.0, 0.0]}, masked]
    with pytest.warns(LimitWarning, match="cut values of 'mask' in updates 0, 2 ") as caught:
        aggregate(updates, bound=64, clip=True, **kind_of_round)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_client_names_what_clip_has_cut():
    client = Parties({"w": [0.0], "mask": [0.0]}, bound=64).client(0)
    with pytest.warns(LimitWarning, match="'mask' in the update .* raise bound="):
        client.upload({"w": [1.0], "mask": [-1e4]}, clip=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_norm": 1, "clip": True}, "max_norm has no effect under Mean"),
        ({"max_norm": 1, "bound": 50, "clip": True}, "max_norm has no effect"),
        ({"max_norm": 1, "rule": rules.Sum()}, "max_norm has no effect under Sum"),
        ({"bound": 1, "rule": rules.NormBound(50)}, "bound has no effect .* set max_norm="),
        ({"clip": True}, "clip has no effect.* set the bound= to cut to"),
    ],
)
def test_a_limit_that_the_rule_ignores_gets_a_warning(options, words):
    with pytest.warns(LimitWarning, match=words):
        aggregate(UPDATES, plaintext=True, **options)


def test_the_roles_warn_of_an_ignored_limit():
    with pytest.warns(LimitWarning, match="max_norm has no effect"):
        Parties([0.0], max_norm=1)
    with pytest.warns(LimitWarning, match="max_norm has no effect"):
        Parties([0.0]).client(0, max_norm=1).upload([5.0], clip=True)


@pytest.mark.parametrize("options", [{"bound": 50, "clip": True}, {"bound": 50, "max_norm": 50}])
def test_limits_that_mislead_nobody_get_no_warning(options):
    with warnings.catch_warnings(action="error"):
        assert aggregate(UPDATES, **options).weights.unboxed() == pytest.approx([11], abs=1e-5)


class OwnMedian(rules.CoordinateMedian):
    def __call__(self, gram):
        return gram.shares


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda gram: rules.TrimmedMean(1)(gram),
        lambda: lambda gram: rules.NormClip(then=rules.CoordinateMedian(1))(gram),
        lambda: rules.NormClip(then=lambda gram: rules.TrimmedMean(1)(gram)),
        lambda: OwnMedian(1),
        lambda: rules.NormClip(then=OwnMedian(1)),
    ],
)
def test_a_rule_for_each_coordinate_cannot_become_coefficients(make, kind_of_round):
    with pytest.raises(UsageError, match="chooses separately in each coordinate"):
        aggregate(UPDATES, rule=make(), min_clients=1, **kind_of_round)


@pytest.mark.parametrize("base", [rules.GeometricMedian, rules.NormBound, rules.CentredClipping])
@pytest.mark.parametrize("is_behind_a_step", [False, True])
def test_an_override_of_call_runs_for_both_groups(base, is_behind_a_step):
    class LastTwo(base):
        def __call__(self, gram):
            assert len(super().__call__(gram)) == 3
            return [0, 0.5, 0.5]

    rule = rules.NormClip(100, then=LastTwo()) if is_behind_a_step else LastTwo()
    updates = [{"w": update, "running_mean": [1.0]} for update in UPDATES]
    result = aggregate(updates, rule=rule)
    assert result.weights["w"] == pytest.approx([16], abs=1e-4)
    assert result.groups["statistics"].coefficients == pytest.approx([0, 0.5, 0.5], abs=1e-3)
