"""What a sum takes and returns, through real rounds in one process."""

import math
from collections import Counter, deque, namedtuple
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from support import refused

import secagg
from secagg.errors import RangeError, UsageError
from secagg.sums import limbs
from secagg.sums.description import Description, differences
from secagg.sums.summand import Summand


def added(*values):
    """Return what each site gets."""
    summands = [Summand(each, "total", None) for each in values]
    [description] = {each.description for each in summands}
    sent = [limbs.tensors(each.vector, description.limbs) for each in summands]
    result = secagg.aggregate(sent, rule=secagg.rules.Sum(), key_holders=1, threads=1).weights
    return [each.total(result) for each in summands]


def is_rounded_once(values):
    pairs = zip(added(*values)[0], values.T, strict=True)
    return all(
        abs(Fraction(x) - sum(map(Fraction, terms))) <= math.ulp(x) / 2 for x, terms in pairs
    )


def test_ordinary_floats_are_added_exactly_and_rounded_once(rng):
    values = rng.normal(size=(4, 500)) * 10.0 ** rng.integers(-9, 20, (4, 500))
    values[:, :100] = rng.integers(-(10**6), 10**6, (4, 100))
    values[1, 100:200] = -values[0, 100:200]  # float64 itself would lose the other two
    assert is_rounded_once(values)


def test_every_magnitude_of_float64_needs_no_range(rng):
    scales = 2.0 ** np.arange(-1074, 1021)
    values = np.stack([scales, scales * rng.uniform(1, 2, len(scales)), scales * -0.75])
    exact = [float(sum(map(Fraction, column))) for column in values.T]
    np.testing.assert_allclose(added(*values)[0], exact, rtol=5e-16, atol=0)
    with pytest.raises(RangeError, match="'x' is beyond the range of float64"):
        added({"x": 1.7e308}, {"x": 1.7e308})


def test_an_ordinary_value_has_one_limb_so_no_carry_is_revealed(rng):
    values = np.concatenate([10.0 ** rng.uniform(-14, 21, 300), [1e-14, 4e21]])
    rows = limbs.tensors(values, 13)["values.000"].reshape(13, -1)
    assert rows[6].tolist() == values.tolist()
    assert not np.delete(rows, 6, axis=0).any()


def test_a_large_sum_is_exact_within_a_stated_range(rng):
    values = 10.0 ** rng.uniform(-9, 15, (2, limbs.MOST_SPLIT + 1))
    np.testing.assert_allclose(added(*values)[0], values.sum(axis=0), rtol=2**-52)
    for scale in (1e10, 1e-40):
        with pytest.raises(RangeError, match=r"not within 1e-20 to .*other units"):
            Summand(values[0] * scale, "total", None)


def test_the_sum_has_the_form_of_the_values():
    one = {"n": 3, "more": [np.int8([[100]]), (0.5, 1)], 7: torch.ones(2, requires_grad=True)}
    two = {7.0: [1, 2], "more": [np.uint8([[200]]), (np.float32(2), 2)], "n": True}
    first, second = added(one | {"none": np.zeros((0, 2))}, two | {"none": np.zeros((0, 2))})
    assert (list(first), list(second)) == (["n", "more", 7, "none"], [7, "more", "n", "none"])
    assert (first["n"], type(first["n"]), first["more"][1]) == (4, int, (2.5, 3))
    assert (first["more"][0].tolist(), first["more"][0].dtype) == ([[300]], np.int64)
    assert (first[7].tolist(), first[7].dtype, second[7].dtype) == ([2, 3], np.float64, np.int64)
    assert first["none"].shape == (0, 2)


def test_tuples_and_lists_of_unequal_rows_keep_their_form():
    values = namedtuple("Moments", "n rows")(3, [[1, 2], [3]])
    total, _ = added(values, values)
    assert (total.n, [row.tolist() for row in total.rows]) == (6, [[2, 4], [6]])


def test_integers_stay_integers_only_while_that_is_exact():
    assert added(2**53 - 2, 1)[0] == 2**53 - 1
    assert added(0, 0.25) == [0.25, 0.25]  # Python's sum of no floats is the integer 0
    assert type(added(2**52 + 1, 2**52)[0]) is float


def test_pandas_labels_are_matched_in_any_order_and_kept():
    columns = [pd.Series(list("aab")), pd.Series(list("bbba"), dtype="category")]
    counts = [column.value_counts() for column in columns]
    for total, own in zip(added(*counts), counts, strict=True):
        assert (total.to_dict(), total.name, total.dtype) == ({"a": 3, "b": 4}, "count", np.int64)
        pd.testing.assert_index_equal(total.index, own.index)
    index = pd.MultiIndex.from_tuples([("f", 1), ("m", 0), ("m", 1)], names=["sex", "arm"])
    frame = pd.DataFrame({"n": [1, 2, 3], "dose": [0.5, 1.5, 2.5], "ok": True}, index)
    other = frame.iloc[[2, 0, 1], ::-1].convert_dtypes().rename(index=float, level="arm")
    first, second = added(frame, other)
    pd.testing.assert_frame_equal(first, frame * 2)
    assert (second.index.equals(other.index), second["n"].tolist()) == (True, [6, 2, 4])


def test_labels_are_equal_however_a_site_spells_them():
    ints = pd.Series([1, 2, 3], [pd.Interval(0, 1), None, "é"], dtype=object)
    floats = pd.Series([1, 2, 3], ["e\u0301", np.nan, pd.Interval(0.0, 1.0)])
    assert added(ints, floats)[0].tolist() == [4, 4, 4]


def test_a_transposed_table_is_another_sum():
    table = pd.crosstab(pd.Series([0, 1, 1], name="exposed"), pd.Series([0, 0, 1], name="ill"))
    for one, other in ((table, table.T), (table.stack(), table.stack().swaplevel())):
        assert Summand(one, "a", None).description != Summand(other, "a", None).description


def test_large_whole_labels_stay_distinct():
    one = pd.Series([1, 10], [2**60, 2**60 + 1])
    assert added(one, one[::-1])[0].tolist() == [2, 20]


@pytest.mark.parametrize(
    ("values", "name", "match"),
    [
        ({"x": [1, np.nan]}, "a", "'x' has NaN or an infinity"),
        (pd.Series([1, None], dtype="Int64"), "a", "NaN"),
        (np.ma.masked_equal([1, -9], -9), "a", "masked"),
        (pd.DataFrame({"a": [1], "b": ["text"]}), "a", "other things than numbers"),
        ({"note": "text"}, "a", "'note' is a str; pass a number"),
        ({"n": 1, "x": None}, "a", "'x' is a NoneType"),
        (deque([pd.Series([1], ["a"])]), "a", "is a deque"),
        (secagg.Weights({"x": pd.Series([1], ["a"])}), "a", "pass the pandas objects"),
        ({"dx": Counter("aab")}, "a", "'dx' is a Counter, whose keys come from the data"),
        (pd.DataFrame({"a": np.uint64([2**64 - 1]), "b": -1, "c": 0.5}), "a", r"2\^53"),
        (pd.Series([1, 2], ["a", "a"]), "a", "same label twice"),
        (2**53, "a", r"2\^53"),
        ({}, "a", "1 to 4,000,000 values"),
        (np.broadcast_to(0.0, (10**5, 10**5)), "a", "1 to 4,000,000 values"),
        (dict.fromkeys(range(1001), 1), "a", "1,000 arrays"),
        ({"a.b": 1, "a": {"b": 1}}, "a", "'a.b' twice"),
        ({"a\n": 1}, "a", "keys must be one line"),
        *(
            (1, name, "name must be one line")
            for name in ("", " ", "a\x1b", "a" * 201, 5, "\ud800")
        ),
    ],
    ids=lambda value: ascii(value)[:20] if isinstance(value, str) else "",
)
def test_bad_values_are_refused_by_name(values, name, match):
    with pytest.raises(UsageError, match=match):
        Summand(values, name, None)


def test_values_that_hold_themselves_are_refused():
    values = {}
    values["again"] = values
    with pytest.raises(UsageError, match="holds itself"):
        Summand(values, "a", None)


def test_only_rounding_may_differ_when_values_are_computed_again():
    summand = Summand({"f": np.float32(1), "i": 10**15, "x": 1.0}, "a", None)
    assert summand.is_near(np.array([1 + 1e-6, 1e15, 1 + 1e-11]))
    for other in ([1.001, 1e15, 1], [1, 1e15 + 1, 1], [1, 1e15, 1 + 1e-8]):
        assert not summand.is_near(np.array(other))
    assert not Summand(np.float32(10**6), "a", None).is_near(np.array([10**6 + 5.0]))


GOOD = {"name": "a", "entries": [["x", [2], ""]], "clip_norm": None}


@pytest.mark.parametrize(
    "fields",
    [
        None,
        GOOD | {"name": ["a"]},
        GOOD | {"clip_norm": -1},
        *(GOOD | {"entries": [["x", shape, ""]]} for shape in ([-1, -2], [2.0], [1] * 33, [10**7])),
        GOOD | {"entries": [["x", [2], "<b>"]]},
        GOOD | {"entries": [[5, [2], ""]]},
    ],
)
def test_another_partys_description_is_checked(fields):
    assert Description.from_json(GOOD).to_json() == GOOD
    with refused("malformed", "description"):
        Description.from_json(fields)


def test_a_difference_names_only_what_differs():
    def asked(**values):
        return Summand({"n": 1} | values, "table", None).description

    series = pd.Series([1], ["a"])
    text = differences({"a": asked(), "b": asked(x=[1, 2]), "c": asked(), "d": asked(x=series)})
    assert text.startswith(
        "'a', 'c' for 'table' (nothing more); 'b' for 'table' ('x': shape (2,)); "
        "'d' for 'table' ('x': shape (1,) with the labels "
    )
