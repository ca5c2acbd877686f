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
    times = result.times
    rounded = times[np.minimum(np.searchsorted(times, table.days), len(times) - 1)]
    died = (table.died == 1).to_numpy() & (table.days <= times[-1]).to_numpy()
    for group in table[by].unique():
        curve, rows = result.table.loc[group], (table[by] == group).to_numpy()
        expected = SurvfuncRight(rounded[rows], died[rows])
        ours = curve.loc[expected.surv_times]
        np.testing.assert_allclose(ours.survival, expected.surv_prob, atol=1e-9)
        np.testing.assert_allclose(ours.se, expected.surv_prob_se, atol=1e-9)
        np.testing.assert_array_equal(ours.at_risk, expected.n_risk)
        data = scipy.stats.CensoredData.right_censored(rounded[rows], ~died[rows])
        interval = scipy.stats.ecdf(data).sf.confidence_interval(method="log-log")
        np.testing.assert_allclose(ours.lower, interval.low.evaluate(ours.index), atol=1e-9)
        np.testing.assert_allclose(ours.upper, interval.high.evaluate(ours.index), atol=1e-9)
    expected = survdiff(rounded, died, table[by].to_numpy(str))
    np.testing.assert_allclose([result.statistic, result.pvalue], expected, atol=1e-9)


@pytest.mark.parametrize("min_cell", [1, 5])
def test_curves_equal_those_of_the_rounded_times(transplants, trial, split, min_cell):
    for table, by in [(transplants, "group"), (trial, "arm")]:
        grid = range(20, 501, 20)
        result = stats.kaplan_meier(
            None, split(table), "days", status="died", grid=grid, by=by, min_cell=min_cell
        )
        assert_kaplan_meier(result, table, by)
        shown = result.table[["events", "censored", "at_risk"]].to_numpy()
        assert shown[shown > 0].min() >= min_cell
        assert (len(result.times) == len(grid)) == (min_cell == 1)


def test_intervals_are_merged_no_more_than_needed_and_none_marks_the_last_time():
    table = pd.DataFrame({"t": np.repeat([1, 2, 3, 4, 7], [5, 3, 3, 6, 1]), "e": 1})
    result = stats.kaplan_meier(None, [table], "t", status="e", grid=range(1, 11))
    assert result.table.events.to_dict() == {1: 5, 3: 6, 10: 7}


def test_one_curve_counts_dropped_rows_and_ends_with_follow_up():
    table = pd.DataFrame({"t": [1] * 5 + [2] * 5 + [None], "e": [1] * 5 + [0] * 6})
    result = stats.kaplan_meier(None, [table], "t", status="e", grid=[0.5, 1, 2, 3])
    np.testing.assert_array_equal(result.table.survival, [1, 0.5, 0.5, np.nan])
    assert (result.nobs, result.dropped) == (10, 1)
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
