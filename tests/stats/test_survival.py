import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.formula.api as smf
from statsmodels.duration.survfunc import SurvfuncRight, survdiff

from secagg import stats
from secagg.errors import UsageError


@pytest.fixture
def trial(rng):
    table = pd.DataFrame(
        {"arm": np.sort(rng.choice(list("abc"), 600)), "age": rng.normal(60, 9, 600)}
    )
    days = rng.exponential(200 * np.exp((60 - table.age) / 30 + (table.arm == "b") / 2))
    ends = rng.uniform(0, 700, 600)
    table["days"], table["died"] = np.minimum(days, ends) // 5 * 5, days < ends
    return table.assign(age=table.age.mask(table.index % 50 == 0))


def assert_kaplan_meier(result, table, by):
    grid = result.grid
    rounded = grid[np.minimum(np.searchsorted(grid, table.days), len(grid) - 1)]
    died = (table.died == 1).to_numpy() & (table.days <= grid[-1]).to_numpy()
    for group in table[by].unique():
        curve, rows = result.table.loc[group], (table[by] == group).to_numpy()
        expected = SurvfuncRight(rounded[rows], died[rows])
        last = np.searchsorted(expected.surv_times, curve.index, side="right") - 1
        np.testing.assert_allclose(curve.survival, expected.surv_prob[last], atol=1e-9)
        np.testing.assert_allclose(curve.se, expected.surv_prob_se[last], atol=1e-9)
        np.testing.assert_array_equal(curve.events.cumsum(), expected.n_events.cumsum()[last])
        at_risk = pd.Series([(rounded[rows] > t).sum() for t in [0, *curve.index[:-1]]])
        assert (curve.at_risk.isna() | (curve.at_risk == at_risk.to_numpy())).all()
        data = scipy.stats.CensoredData.right_censored(rounded[rows], ~died[rows])
        interval = scipy.stats.ecdf(data).sf.confidence_interval(method="log-log")
        np.testing.assert_allclose(curve.lower, interval.low.evaluate(curve.index), atol=1e-9)
        np.testing.assert_allclose(curve.upper, interval.high.evaluate(curve.index), atol=1e-9)
    expected = survdiff(rounded, died, table[by].to_numpy(str))
    np.testing.assert_allclose([result.statistic, result.pvalue], expected, atol=1e-9)


@pytest.mark.parametrize("min_cell", [1, 5])
def test_curves_equal_those_of_the_rounded_times(transplants, trial, split, min_cell):
    for table, by in [(transplants, "group"), (trial, "arm")]:
        grid = np.arange(20, 501, 20)
        result = stats.kaplan_meier(
            None, split(table), "days", status="died", grid=grid, by=by, min_cell=min_cell
        )
        assert set(result.grid) <= set(grid)
        assert_kaplan_meier(result, table, by)
        for _, curve in result.table.groupby(by):
            known = curve.at_risk.notna()
            events = curve.events.groupby(known.cumsum().to_numpy()).sum().to_numpy()
            censored = -np.diff([*curve.at_risk[known], 0]) - events
            cells = np.r_[curve.events, censored]
            assert cells[cells > 0].min() >= min_cell
            assert (known.sum() == len(grid)) == (min_cell == 1)


def test_a_thinned_grid_costs_a_small_part_of_the_standard_error(transplants, trial):
    for table, by in [(transplants, "group"), (trial, "arm")]:
        result = stats.kaplan_meier(None, [table], "days", status="died", grid=range(1000), by=by)
        for group, rows in table.groupby(by):
            exact, curve = SurvfuncRight(rows.days, rows.died), result.table.loc[group]
            curve = curve[[(rows.days >= time).sum() >= 10 for time in curve.index]]
            last = np.searchsorted(exact.surv_times, curve.index, side="right") - 1
            bias = (curve.survival - exact.surv_prob[last]) / exact.surv_prob_se[last]
            assert bias.abs().max() < 0.2


def test_a_grid_without_a_small_interval_is_used_whole():
    table = pd.DataFrame({"t": np.repeat(range(1, 12), 5), "e": np.arange(55) >= 7})
    result = stats.kaplan_meier(None, [table], "t", status="e", grid=range(1, 12))
    assert result.grid.tolist() == [*range(1, 12)]


@pytest.mark.parametrize(
    ("censored", "stayed", "end"),
    [(100, 0, 2), (100, 200, 4), (0, 0, 4)],
    ids=["a crowd of censored", "more who stay", "a crowd of events"],
)
def test_the_last_few_events_are_not_diluted_by_earlier_censoring(censored, stayed, end):
    days = np.repeat([1, 2, 2, 3, 9], [20, 100 - censored, censored, 3, stayed])
    died = np.repeat([1, 1, 0, 1, 0], [20, 100 - censored, censored, 3, stayed])
    table = pd.DataFrame({"t": days, "e": died})
    result = stats.kaplan_meier(None, [table], "t", status="e", grid=[1, 2, 3, 4])
    exact = SurvfuncRight(days, died)
    assert result.grid.tolist() == [1, end]
    expected = exact.surv_prob[exact.surv_times <= end][-1]
    assert result.table.survival[end] == pytest.approx(expected, abs=0.005)


def test_neither_a_dropout_nor_a_smaller_group_costs_a_curve_its_times():
    days = np.r_[np.repeat([1, 2, 3, 4], [6, 5, 5, 9]), [1, 2, 3, 3, 4]]
    died = np.r_[0, [1] * 20, [0] * 4, [1] * 5]
    table = pd.DataFrame({"days": days, "died": died, "arm": ["a"] * 25 + ["b"] * 5})
    result = stats.kaplan_meier(None, [table], "days", status="died", grid=range(1, 5), by="arm")
    survival = np.cumprod([20 / 25, 14 / 19, 9 / 14, 4 / 9, 0])
    np.testing.assert_allclose(result.table.survival, survival)
    assert result.table.index.tolist() == [("a", 1), ("a", 2), ("a", 3), ("a", 4), ("b", 4)]
    np.testing.assert_array_equal(result.table.at_risk, [25, np.nan, np.nan, np.nan, 5])


def test_intervals_are_merged_no_more_than_needed_and_none_marks_the_last_time():
    table = pd.DataFrame({"t": np.repeat([1, 2, 3, 4, 7], [5, 3, 3, 6, 1]), "e": 1})
    dropouts = pd.DataFrame({"t": np.repeat([1, 2, 3, 4], 5), "e": 0})
    result = stats.kaplan_meier(None, [table, dropouts], "t", status="e", grid=range(1, 11))
    assert result.table.events.to_dict() == {1: 5, 3: 6, 10: 7}


def test_one_curve_counts_dropped_rows_and_ends_with_follow_up():
    table = pd.DataFrame({"t": [1] * 10 + [2] * 10 + [None], "e": [1] * 10 + [0] * 11})
    result = stats.kaplan_meier(None, [table], "t", status="e", grid=[0.5, 1, 2, 3])
    np.testing.assert_array_equal(result.table.survival, [1, 0.5, 0.5, np.nan])
    assert (result.nobs, result.dropped) == (20, 1)
    assert "log-rank" not in repr(result)


@pytest.mark.parametrize("grid", [[], [2, 1], [1, np.nan], 30, "30", [-1, 1], range(10**12), ["1"]])
def test_a_bad_grid_is_refused(trial, grid):
    with pytest.raises(UsageError, match="grid must list"):
        stats.kaplan_meier(None, [trial], "days", status="died", grid=grid)


@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_cox_equals_the_model_that_statsmodels_stratifies(transplants, trial, split, ties):
    trial = trial.sample(frac=1, random_state=0)
    for table, formula in [(transplants, "days ~ age"), (trial, "days ~ age * C(arm)")]:
        parts = split(table)
        fit = stats.cox(None, parts, formula, status="died", ties=ties)
        pooled = pd.concat([part.assign(site=at) for at, part in enumerate(parts)]).dropna()
        model = smf.phreg(
            formula,
            pooled,
            status=pooled.died.to_numpy(int),
            strata=pooled.site.to_numpy(),
            ties=ties,
        )
        expected, names = model.fit(), model.exog_names
        assert (set(fit.params.index), fit.nobs) == (set(names), len(pooled))
        for field in ("params", "bse", "pvalues"):
            np.testing.assert_allclose(getattr(fit, field)[names], getattr(expected, field), 1e-6)
        np.testing.assert_allclose(fit.conf_int().loc[names], expected.conf_int(), 1e-6)


def test_a_first_event_of_extreme_risk_changes_nothing(transplants):
    extreme = pd.DataFrame({"days": [0.5], "died": 1, "age": 20_000})
    fits = [
        stats.cox(None, [each], "days ~ age", status="died")
        for each in (transplants, pd.concat([transplants, extreme]))
    ]
    np.testing.assert_allclose(fits[0].summary(), fits[1].summary(), rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "changes", "message"),
    [
        ("days ~ age + C(arm)", {}, "does not vary within the sites"),
        ("days ~ age + early", {"early": lambda t: -t.days}, "for early, because of perfect sep"),
        ("days ~ age", {"died": 0}, "'died' is 0 in every row"),
        ("days ~ age", {"died": 2}, "only 0 and 1"),
        ("days ~ age", {"days": -1}, "negative time"),
        ("days ~ 1", {}, "needs a covariate"),
    ],
)
def test_cox_names_what_is_wrong(trial, formula, changes, message):
    parts = [part for _, part in trial.assign(**changes).groupby("arm")]
    with pytest.raises(UsageError, match=message):
        stats.cox(None, parts, formula, status="died")
