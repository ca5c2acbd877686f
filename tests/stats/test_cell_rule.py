"""What is summed, and what is shown, when a cell is small."""

from hashlib import sha256

import numpy as np
import pandas as pd
import pytest

from secagg import stats
from secagg.errors import UsageError

ROW = np.arange(200)


@pytest.fixture
def frame(rng):
    return pd.DataFrame(
        {
            "y": rng.normal(size=200),
            "x": rng.normal(size=200),
            "died": ROW % 2,
            "arm": np.where(ROW % 4 < 2, "a", "b"),
        }
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"arm": lambda t: t.arm.mask(ROW < 4, "rare")},
        {
            "x": lambda t: t.x.where((ROW < 4) | (t.arm == "a")),
            "arm": lambda t: t.arm.mask(ROW < 4, "b"),
        },
    ],
    ids=["a rare group", "few values in a group"],
)
def test_the_values_of_a_small_cell_reach_no_sum(frame, split, recorder, changes):
    seen, frame = [], frame.assign(**changes)
    for shift in (0, 1000):
        table, sums = frame.assign(x=frame.x + shift * (ROW < 4)), recorder()
        result = sums.run(lambda site, part: stats.describe(site, part, by="arm"), split(table))[0]
        seen.append(repr([{k: x.tolist() for k, x in t.items()} for t in sums.totals.values()]))
    assert seen[0] == seen[1]
    assert result.xs("x", level=1).iloc[-1].isna().all()
    assert result.loc[("a", "x")].notna().all()


def test_a_rare_label_is_not_summed_even_in_a_common_labels_bucket(split, recorder):
    def bucket(label):
        return sha256(label.encode() + b"\1").digest()[4]

    rare = [label for n in range(900) if bucket(label := f"secret {n}") == bucket("common")][:2]
    table, sums = pd.DataFrame({"x": ["common"] * 50 + rare + ["secret"] * 4}), recorder()
    result = sums.run(stats.describe, split(table))[0]
    assert result["count"].to_dict() == {"x": 56, "x[common]": 50, "x[(other)]": 6}
    assert sums.steps().count("bits") > 1
    [labels] = [total for name, total in sums.totals.items() if "labels" in name]
    assert list(labels) == ["0", "census"]
    assert (labels["0"] / 50).astype("<u2").tobytes().rstrip(b"\0\1") == b"common"
    assert "common" not in str(list(sums.totals))


@pytest.mark.parametrize(
    ("counts", "shown"),
    [([50, 9, 2], [50]), ([50, 9, 2, 3], [50, 9, 5]), ([50, 4], []), ([50, 9, 5], [50, 9, 5])],
)
def test_a_hidden_count_does_not_follow_from_the_total(counts, shown):
    table = pd.DataFrame({"x": np.repeat(list("abcd")[: len(counts)], counts)})
    assert stats.describe(None, [table])["count"].dropna().tolist() == [sum(counts), *shown]


def test_equal_hidden_counts_do_not_follow_from_their_sum():
    labels = [*np.repeat(list("abcd"), [4, 4, 9, 50]), *np.repeat(list("ab"), 9)]
    table = pd.DataFrame({"x": labels, "arm": [0] * 67 + [1] * 18})
    assert stats.describe(None, [table], by="arm").loc[0, "count"].dropna().tolist() == [67, 50]


ODD = {
    "two ones": (ROW % 100 == 50) * 1,
    "two zeros": (ROW % 100 != 50) * 1,
    "coded 1 and 2": (ROW % 100 == 50) + 1,
    "constant but for three": np.where(ROW % 70 == 50, ROW / 7, 0.3),
    "a whole small site": (ROW < 3) * 80 + 20,
}


@pytest.mark.parametrize("values", ODD.values(), ids=ODD)
def test_a_number_that_marks_a_small_cell_has_no_moments(frame, recorder, values):
    table, sums = frame.assign(x=values), recorder()
    parts = [table[:3], table[3:]]
    result = sums.run(lambda site, part: stats.describe(site, part[["x"]]), parts)[0]
    assert result.loc["x"].dropna().tolist() == [200, 0]
    error = sums.run(lambda site, part: stats.glm(site, part, "y ~ x"), parts)[0]
    assert "'x' has an unusual value" in str(error)
    assert sums.moments() == []


def test_a_lone_record_at_the_median_is_not_shown():
    frames = [pd.DataFrame({"x": [*range(500), x, *range(9500, 10_000)]}) for x in (3000, 6000)]
    first, second = (stats.describe(None, [frame]).loc["x", "50%"] for frame in frames)
    assert abs(first - second) < 100


def test_a_quartile_needs_enough_records_beyond_it(frame):
    shown = [stats.describe(None, [frame[["x"]][:n]]).loc["x"].count() for n in (4, 5, 10, 20)]
    assert shown == [0, 4, 5, 7]


@pytest.mark.parametrize(
    ("formula", "z", "message"),
    [
        ("y ~ z", np.where(ROW < 4, "secret", np.where(ROW < 99, "u", "v")), "a category of 'z'"),
        ("y ~ arm * z", (ROW % 4 < 2) & (ROW > 1), "a cell of 'arm:z'"),
        ("y ~ arm + z", ((ROW % 4 < 2) & (ROW > 1)) + 1, "a cell of 'arm' by 'z'"),
        ("y ~ arm:z", ROW * ((ROW % 4 < 2) | (ROW < 4)), "a cell of 'arm:z'"),
        ("died ~ z", (ROW % 2 == 0) & (ROW < 50) | (ROW == 1), "a cell of 'died' by 'z'"),
        ("y ~ C(z) + x", ROW // 5, "41 parameters for 200 rows"),
        ("y ~ C(z) * arm * died", ROW // 5, "more than 300 cells"),
    ],
)
def test_a_model_with_a_small_cell_sums_no_moment(frame, split, recorder, formula, z, message):
    sums = recorder()
    errors = sums.run(lambda site, part: stats.glm(site, part, formula), split(frame.assign(z=z)))
    assert all(message in str(error) and "secret" not in str(error) for error in errors)
    assert sums.moments() == []


def test_an_identifier_is_not_read_even_where_it_repeats(recorder):
    sums, table = recorder(), pd.DataFrame({"id": [f"P{n}" for n in [*range(300), *[7] * 9]]})
    assert sums.run(stats.describe, [table])[0].index.tolist() == ["id"]
    assert sums.steps() == ["census", "buckets", "counts"]


def test_no_gradient_is_summed_where_one_row_outweighs_the_others(frame, recorder):
    sums, table = (
        recorder(),
        frame.assign(x=frame.x.mask(ROW == 0, 30), y=np.where(ROW, 2 + ROW % 3, 9000)),
    )
    [fit] = sums.run(lambda site, part: stats.glm(site, part, "y ~ x", family="poisson"), [table])
    tried = [total["trial"] for total in sums.totals.values() if "trial" in total]
    taken = [total["likelihood"] for total in sums.totals.values() if "gradient" in total]
    assert (fit.nobs, min(tried) < -1e9, min(taken)) == (200, True, taken[0])


def test_min_cell_lowers_the_limit(frame, recorder):
    sums, table = recorder(), frame.assign(z=ODD["two ones"])
    [fit] = sums.run(lambda site, part: stats.glm(site, part, "y ~ z", min_cell=2), [table])
    assert fit.params["z"] == pytest.approx(table.groupby("z").y.mean().diff()[1])
    assert sums.moments()  # or the tests that find none could not fail


def test_survival_needs_enough_events_and_enough_rows_that_differ_within_a_site(frame):
    few = frame.assign(days=ROW, died=ROW < 4)
    with pytest.raises(UsageError, match="a cell of 'died' has fewer"):
        stats.cox(None, [few], "days ~ x", status="died")
    with pytest.raises(UsageError, match="all events has fewer"):
        stats.kaplan_meier(None, [few], "days", status="died", grid=[300])
    with pytest.raises(UsageError, match=r"events where 'arm' is 'a' has.*end grid= later"):
        stats.kaplan_meier(
            None, [few.assign(died=ROW < 6)], "days", status="died", grid=[300], by="arm"
        )
    with pytest.raises(UsageError, match=r"censored times has.*end grid= earlier"):
        stats.kaplan_meier(None, [few.assign(died=ROW > 1)], "days", status="died", grid=[300])
    table = frame.assign(days=ROW, z=ROW >= 98)
    with pytest.raises(UsageError, match="'z' has an unusual value"):
        stats.cox(None, [table[:100], table[100:]], "days ~ z", status="died")


@pytest.mark.parametrize("stayed", [0, 50], ids=["all leave", "many are censored at the end"])
def test_groups_and_outcomes_meet_times_only_among_enough_records(frame, split, recorder, stayed):
    days = np.where(stayed > ROW, 999, ROW**2 // 40)
    table, sums = frame.assign(days=days, died=frame.died * (stayed <= ROW)), recorder()
    [result, *_] = sums.run(
        lambda site, part: stats.kaplan_meier(
            site, part, "days", status="died", grid=range(1000), by="arm"
        ),
        split(table),
    )
    [counts] = sums.of("counts")
    leaving = counts.sum(axis=(0, 2)) - stayed * (result.grid == 999)
    assert leaving.tolist() == np.bincount(np.searchsorted(result.grid, days[stayed:])).tolist()
    assert leaving[leaving > 0].min() >= 5
    assert len(leaving) > 15


def test_those_who_stay_are_no_cover_for_a_death_on_the_last_day():
    table = pd.DataFrame({"t": [1] * 9 + [2] * 51, "e": [1] * 10 + [0] * 50})
    assert stats.kaplan_meier(None, [table], "t", status="e", grid=[1, 2]).grid.tolist() == [2]


@pytest.mark.parametrize(
    "analysis",
    [
        lambda site, t: stats.kaplan_meier(site, t, "x", status="died", grid=np.arange(513) / 512),
        lambda site, t: stats.roc(site, t.died, t.x),
    ],
    ids=["times", "scores"],
)
def test_nine_records_are_not_told_apart(recorder, analysis):
    """They lie alone between 0.5 and 1, so only a count among them could tell where."""
    seen, row = [], np.arange(300)
    for last in (np.linspace(0.51, 0.55, 9), np.linspace(0.6, 0.89, 9)):
        sums, x = recorder(), np.r_[row[:291] / 600, last]
        sums.run(analysis, [pd.DataFrame({"x": x, "died": row % 2})])
        counts = [each for step in ("exits", "counts", "histogram") for each in sums.of(step)]
        seen.append([each.tolist() for each in counts])
    assert len(seen[0]) > 2
    assert seen[0] == seen[1]


def test_positives_are_counted_only_in_bins_with_enough_records(frame, recorder):
    sums = recorder()
    sums.run(lambda site, part: stats.roc(site, part.x > -1, part.x), [frame])
    [positives] = sums.of("positives")
    # Past the first bin with a positive, all rows are positive, so these are the bins' sizes.
    assert positives[positives > 0][1:].min() >= 10
