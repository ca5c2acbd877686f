import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from secagg import stats
from secagg.errors import UsageError
from secagg.stats import newton


def oracle(table, formula, family="gaussian"):
    return smf.glm(formula, table, family=getattr(sm.families, family.title())()).fit(tol=1e-13)


def assert_equal(fit, expected):
    assert set(fit.params.index) == set(expected.params.index)
    assert fit.nobs == expected.nobs
    for ours, theirs in [
        (fit.params, expected.params),
        (fit.bse, expected.bse),
        (fit.pvalues, expected.pvalues),
        (fit.conf_int(0.1), expected.conf_int(0.1)),
    ]:
        np.testing.assert_allclose(ours.loc[theirs.index], theirs, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        ("gaussian", "income ~ age * party + city + I(age**2)"),
        ("gaussian", "income ~ 0 + C(party) + np.log(age)"),
        ("gaussian", "income ~ 0 + age"),
        ("binomial", "vote ~ age + C(party, Treatment('left')) + logpopul"),
        ("binomial", "vote ~ C(TVnews) + I(income > 15)"),
        ("binomial", "vote ~ 1"),
        ("poisson", "TVnews ~ age + party * city"),
        ("poisson", "popul ~ 0 + age + educ"),
    ],
)
def test_a_model_equals_that_of_statsmodels(survey, split, family, formula):
    fit = stats.glm(None, split(survey), formula, family=family)
    assert_equal(fit, expected := oracle(survey, formula, family))
    assert fit.dropped == len(survey) - expected.nobs
    assert f"{fit.dropped} dropped" in repr(fit)


def test_sites_may_differ_in_dtypes_index_and_column_order(survey, split):
    table = survey.rename(columns={"income": "net income"})
    table.loc[:46, "age"] = np.nan
    a, _, c, d = split(table)
    parts = [
        a.assign(age=None),
        pd.DataFrame(columns=table.columns),
        c.convert_dtypes().set_axis([0] * len(c)),
        d.astype({"party": "category", "vote": bool, "city": object}).iloc[:, ::-1],
    ]
    formula = "vote ~ np.sqrt(age) + party + city + Q('net income') + C(TVnews)"
    fit = stats.glm(None, parts, formula, family="binomial")
    assert_equal(fit, oracle(table, formula, "binomial"))
    quoted = stats.glm(None, parts, "`net income` ~ np.sqrt(age) + I(`net income` > 9)")
    assert quoted.nobs == table.age.count()


def test_a_sum_of_flags_is_a_count_whatever_their_dtype_at_a_site(survey):
    table = survey.assign(old=survey.age > 50)
    frames = [table[::2], table[1::2].astype({"old": int, "city": int})]
    expected = stats.glm(None, [table.assign(n=1 * table.old + table.city)], "income ~ n").params
    np.testing.assert_allclose(stats.glm(None, frames, "income ~ I(old + city)").params, expected)


def test_a_comparison_with_a_missing_value_is_missing(survey, split):
    assert stats.glm(None, split(survey), "income ~ I(age > 50)").nobs == survey.age.count()


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_offsets_and_scales_cost_no_accuracy(survey, split, family):
    formula = "vote ~ selfLR * city + age + income"
    moved = survey.assign(
        selfLR=survey.selfLR + 1e9, age=survey.age * 1e-12, income=survey.income * 1e15
    )
    fit, expected = (
        stats.glm(None, split(moved), formula, family=family),
        oracle(survey, formula, family),
    )
    scales = pd.Series({"selfLR": 1, "selfLR:city[T.True]": 1, "age": 1e-12, "income": 1e15})
    for ours, theirs in [(fit.params, expected.params), (fit.bse, expected.bse)]:
        np.testing.assert_allclose(ours[scales.index] * scales, theirs[scales.index], rtol=1e-6)


def test_a_step_that_overshoots_is_taken_back(rng, split):
    table = pd.DataFrame({"x": rng.normal(size=2000), "rare": np.arange(2000) % 200 == 0})
    table["y"] = rng.poisson(np.where(table.rare, 1e5, 2))
    fit = stats.glm(None, split(table), "y ~ x + rare", family="poisson")
    assert_equal(fit, oracle(table, "y ~ x + rare", "poisson"))


@pytest.mark.parametrize(
    ("family", "formula", "message"),
    [
        (
            "gaussian",
            "income ~ age + educ + I(age / 3 - educ)",
            r"age, educ, I\(.*\) are collinear",
        ),
        ("gaussian", "income ~ age + I(0 * age + 0.1)", r"^I\(.*\) does not vary"),
        ("binomial", "I(age > 50) ~ age + educ", "for age, because of perfect separation"),
        ("binomial", "I(vote * (PID > 0)) ~ age + I(PID == 0)", r"for I\(PID == 0\)\[T.True\], b"),
        ("poisson", "I(TVnews * city) ~ age + city", r"for city\[T.True\], because of perfect"),
        ("binomial", "I(age > 0) ~ educ", "is 1 in every row"),
        ("poisson", "I(0 * age) ~ educ", "is 0 in every row"),
        ("gaussian", "age ~ I(educ > 0)", "only one category"),
        ("gaussian", "age ~ C(party, Treatment('green'))", "not among its categories"),
        ("gaussian", "age ~ I(educ + np.sqrt(-1 - educ))", "without its incomplete rows"),
    ],
)
def test_every_site_gets_the_same_error(survey, split, recorder, family, formula, message):
    errors = recorder().run(
        lambda site, part: stats.glm(site, part, formula, family=family), split(survey)
    )
    assert len(set(map(str, errors))) == 1
    with pytest.raises(UsageError, match=message):
        raise errors[0]


@pytest.mark.parametrize(
    ("formula", "steps"), [("I(age > 50) ~ age", 20), ("I(vote * city) ~ city", 30)]
)
def test_separation_ends_the_steps_early(survey, recorder, formula, steps):
    sums = recorder()
    sums.run(lambda site, t: stats.glm(site, t, formula, family="binomial"), [survey])
    assert sums.steps().count("step") < steps


def test_a_comparison_is_refused_if_one_site_has_read_its_numbers_as_text(survey):
    parts = [survey[::2], survey[1::2].astype({"educ": str})]
    with pytest.raises(UsageError, match="'educ' holds numbers at some sites and text at others"):
        stats.glm(None, parts, "age ~ I(educ == 3)")


def test_a_model_that_does_not_converge_is_an_error(survey, monkeypatch):
    monkeypatch.setattr(newton, "MOST_STEPS", 3)
    with pytest.raises(UsageError, match="did not converge"):
        stats.glm(None, [survey], "vote ~ selfLR", family="binomial")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        *(
            (f"vote ~ {term}", "not known to depend on one row")
            for term in [
                "center(age)",
                "scale(age)",
                "poly(age, 2)",
                "bs(age, df=4)",
                "I(age - age.mean())",
                "I(age - np.mean(age))",
                "np.add.accumulate(age)",
                "I(age / (educ @ educ))",
                "I(age - age[0])",
                "C(pd.qcut(age, 4))",
            ]
        ),
        ("vote ~ C(party, Sum)", "only C"),
        ("vote ~ agee", "no column 'agee'"),
        ("vote ~ (age", "cannot read the formula"),
        ("age + educ", "one outcome"),
        ("vote + city ~ age", "one outcome"),
        ("vote ~ age | educ", "one outcome"),
        ("vote ~ vote", "both sides"),
        ("C(vote) ~ age", "cannot be C"),
        ("party ~ age", "only 0 and 1"),
        ("educ ~ age", "only 0 and 1"),
        ("vote ~ np.log(TVnews)", "infinite"),
        ("vote ~ np.log(party)", "check the types"),
        ("vote ~ np.maximum(age, educ, income)", "np.maximum takes two arguments"),
        ("vote ~ .", r"available to use; write one outcome"),
        ("vote ~ seen", "holds dates"),
    ],
)
def test_a_sites_own_mistake_comes_before_any_sum(survey, recorder, formula, message):
    table, sums = survey.assign(seen=pd.Timestamp("2020-01-01")), recorder()
    [error] = sums.run(
        lambda site, part: stats.glm(site, part, formula, family="binomial"), [table]
    )
    assert not sums.totals
    with pytest.raises(UsageError, match=message):
        raise error
