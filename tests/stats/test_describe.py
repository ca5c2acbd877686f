import numpy as np
import pandas as pd
import pytest

from secagg import stats
from secagg.errors import UsageError
from secagg.stats import levels


def test_the_table_equals_that_of_pandas(survey, split):
    table = stats.describe(None, split(survey), by="party")
    assert table.attrs["dropped"] == survey.party.isna().sum()
    for party, rows in survey.groupby("party"):
        expected = rows.describe().T
        ours = table.loc[party].loc[expected.index]
        exact = ["count", "mean", "std"]
        np.testing.assert_allclose(ours[exact], expected[exact], rtol=1e-12)
        np.testing.assert_array_equal(ours.missing, len(rows) - expected["count"])
        assert table.loc[(party, "city[True]"), "count"] == rows.city.sum()
        for field, share in {"25%": 0.25, "50%": 0.5, "75%": 0.75}.items():
            values, reach = rows[expected.index], 11 / len(rows)
            low = values.quantile(share - reach, interpolation="lower")
            high = values.quantile(share + reach, interpolation="higher")
            np.testing.assert_allclose(ours[field], ours[field].clip(low, high), rtol=1e-3)


def test_offsets_outliers_and_ties(rng, split):
    noise = rng.normal(size=4001)
    frame = pd.DataFrame(
        {"offset": 1e9 + noise, "outlier": np.r_[noise[1:], 1e15], "tiny": 1e-30 * noise}
    )
    frame = frame.assign(score=np.round(2 * noise) / 10, constant=0.1)
    table, expected = stats.describe(None, split(frame)), frame.describe().T
    np.testing.assert_allclose(table[["mean", "std"]][:4], expected[["mean", "std"]][:4], 1e-7)
    for field, share in {"25%": 0.25, "50%": 0.5, "75%": 0.75}.items():
        np.testing.assert_allclose((frame < table[field]).mean()[:3], share, atol=0.005)
        assert table[field]["score"] == expected[field]["score"]
    assert table.loc["constant"].tolist() == [4001, 0, 0.1, 0, 0.1, 0.1, 0.1]


def test_columns_as_real_frames_have_them(split):
    rows = np.arange(3000)
    frame = pd.DataFrame(
        {
            "patient id": [f"P{row}" for row in rows],
            "seen": pd.date_range("2020-01-01", periods=3000).where(rows % 3 > 0),
            "nothing": None,
            "postcode": (rows // 10).astype(str),
            "band": pd.cut(rows, [-1, 4, 999, 3000]),
            7: pd.array(rows % 2, "Int64"),
        }
    )
    table = stats.describe(None, split(frame))
    assert table["count"].to_dict() == {
        **{"patient id": 3000, "seen": 2000, "nothing": 0, "postcode": 3000, "band": 3000},
        **{"band[(-1, 4]]": 5, "band[(4, 999]]": 995, "band[(999, 3000]]": 2000, 7: 3000},
    }
    assert table.index[5:8].tolist() == ["band[(-1, 4]]", "band[(4, 999]]", "band[(999, 3000]]"]
    assert table["mean"].dropna().to_dict() == {7: 0.5}
    with pytest.raises(UsageError, match="more than 100 categories"):
        stats.describe(None, split(frame), by="postcode")


def test_labels_that_share_a_bucket_are_told_apart(split):
    labels = [
        "",
        " ",
        "Zürich 東京",
        "x" * 500,
        *(f"ward {n}" for n in range(levels.MOST_LEVELS - 4)),
    ]
    frame = pd.DataFrame({"ward": np.repeat(labels, np.arange(len(labels)) % 7 + 5)})
    expected = {f"ward[{label}]": n for label, n in frame.ward.value_counts().items()}
    assert stats.describe(None, split(frame))["count"][1:].to_dict() == expected


@pytest.mark.parametrize(
    ("orders", "expected"),
    [(["lmh", "lmh"], "lmh"), (["mh", "lm"], "lmh"), (["lmh", "hml"], "hlm"), (["m", "hl"], "hlm")],
)
def test_categoricals_keep_their_order_unless_the_sites_disagree(orders, expected):
    parts = [pd.DataFrame({"x": pd.Categorical([*each] * 5, [*each]), "y": 1}) for each in orders]
    assert "".join(stats.describe(None, parts, by="x").index.get_level_values("x")) == expected


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (pd.DataFrame({"x": ["1"]}), "numbers at some sites and text at others"),
        (pd.DataFrame({"x": [1, "<5"]}), "at site 1, 'x' must hold only numbers"),
        (pd.DataFrame({"x": [np.inf]}), "at site 1, 'x' has a value that is infinite"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "several columns"),
        (pd.DataFrame({"y": [1]}), "no column 'y'"),
        ({"x": [1]}, "must be a pandas DataFrame"),
    ],
)
def test_bad_frames(second, message):
    with pytest.raises(UsageError, match=message):
        stats.describe(None, [pd.DataFrame({"x": range(9)}), second])
