"""The functions at sites: their sums' names, restarts, newcomers and a real federation."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from studying import Study

from secagg import stats
from secagg.errors import UnreachableError, UsageError


def study(site, table):
    """Run every function, and return its numbers."""

    def pick(choose):
        return [choose(each) for each in table] if site is None else choose(table)

    results = [
        stats.describe(site, pick(lambda t: t[["age", "party", "city"]]), by="party"),
        stats.glm(site, table, "vote ~ age + party", family="binomial").summary(),
        stats.cox(site, table, "age ~ city + educ", status="vote").summary(),
        stats.kaplan_meier(site, table, "age", status="vote", grid=[40, 60, 99], by="party").table,
        stats.roc(site, pick(lambda t: t.vote), pick(lambda t: t.age / 100)).calibration,
    ]
    return np.concatenate([each.to_numpy(float).ravel() for each in results])


def test_sites_a_restart_and_a_newcomer_get_what_one_process_gets(survey, split, recorder):
    sums, expected = recorder(), study(None, split(survey))
    for result in sums.run(study, split(survey)):
        np.testing.assert_allclose(result, expected, rtol=1e-9)
    names = list(sums.totals)
    newcomer = survey[:30].assign(party=["green", "left", None] * 10)
    for result in sums.run(study, split(survey)) + sums.run(study, [newcomer], first=4):
        np.testing.assert_allclose(result, expected, rtol=1e-9)
    assert list(sums.totals) == names
    # A site refuses the same values under two names once the sites have changed.
    entered = [(name.split("#")[0], str(x)) for (at, name), x in sums.entered.items() if at == 3]
    assert len(set(entered)) == len({values for _, values in entered})


@pytest.mark.system
def test_real_sites_get_what_statsmodels_gets(survey, tmp_path):
    parts, formula = [survey[:40], survey[40:]], "income ~ age + party"
    with Study(tmp_path, first=False, sites=2) as federation:
        first, second = federation.each(lambda site, at: stats.glm(site, parts[at], formula))
    pd.testing.assert_frame_equal(first.summary(), second.summary(), check_exact=True)
    expected = smf.glm(formula, survey).fit()
    for field in ("params", "bse", "pvalues"):
        pd.testing.assert_series_equal(
            getattr(first, field), getattr(expected, field), rtol=1e-9, check_names=False
        )


def test_every_later_sum_insists_on_the_sites_of_the_first(survey):
    def add(values, *, name, same_sites_as):
        calls.append((name, same_sites_as))
        return values

    calls = []
    stats.describe(SimpleNamespace(sum=add), survey[["age"]])
    (first, none), *later = calls
    assert (none, {earlier for _, earlier in later}) == (None, {first})


def first_name(call):
    def refuse(values, name, **_):
        raise UnreachableError(name)

    with pytest.raises(UnreachableError) as caught:
        call(SimpleNamespace(sum=refuse))
    return str(caught.value)


def test_other_options_give_other_names(survey):
    long = "vote ~ " + " + ".join(f"I(age ** {n})" for n in range(20))
    calls = [
        lambda site: stats.glm(site, survey, "vote ~ age"),
        lambda site: stats.glm(site, survey, "vote ~ age", family="binomial"),
        lambda site: stats.glm(site, survey, "vote ~ age", min_cell=6),
        lambda site: stats.glm(site, survey, "vote ~ age", name="fold 1"),
        lambda site: stats.glm(site, survey, long),
        lambda site: stats.glm(site, survey, long + " + educ"),
        lambda site: stats.describe(site, survey),
        lambda site: stats.describe(site, survey.drop(columns="vote")),
        lambda site: stats.kaplan_meier(site, survey, "age", status="vote", grid=[50]),
        lambda site: stats.kaplan_meier(site, survey, "age", status="vote", grid=[60]),
    ]
    names = [first_name(call) for call in calls]
    assert len(set(names)) == len(calls)
    assert max(map(len, names)) <= 200
    assert names[0].startswith("glm gaussian vote ~ 1 + age [")
    assert first_name(lambda site: stats.glm(site, survey, "vote~age")) == names[0]
    assert first_name(lambda site: stats.describe(site, survey.iloc[:, ::-1])) == names[6]


def test_a_call_counts_only_if_it_ended_alike_at_every_site(survey):
    names, outage = [], [3]

    def add(values, name, **_):
        names.append(name)
        if len(names) in outage:
            raise UsageError("this site's sum failed")
        return values

    site = SimpleNamespace(sum=add)
    for table in (survey.assign(age=np.inf), survey, survey[:3]):
        with pytest.raises(UsageError):
            stats.glm(site, table, "income ~ age")
    for table in (survey, survey[:500]):
        stats.glm(site, table, "income ~ age")
    runs = [name.split()[-3] for name in names if "census" in name]
    assert runs == ["#1,", "#1,", "#2,", "#3,"]


def test_a_private_federation_gives_a_remedy_that_applies(survey):
    def refuse(values, name, **_):
        raise UsageError("pass clip_norm=", option="clip_norm")

    with pytest.raises(UsageError, match=r"federation that has no \[privacy\]") as caught:
        stats.describe(SimpleNamespace(sum=refuse), survey)
    assert "clip_norm" not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: stats.describe(None, t), "pass a list"),
        (lambda t: stats.describe(t, t), "the first argument"),
        (lambda t: stats.describe(None, [t], min_cell=0), "min_cell must be"),
        (lambda t: stats.describe(None, [t], name="a\n"), "name must be"),
        (lambda t: stats.glm(None, [t], "x ~ 1", family="logit"), "family must be"),
        (lambda t: stats.glm(None, [-t], "x ~ 1", family="poisson"), "negative"),
        (lambda t: stats.cox(None, [t], "x ~ y", status="x", ties="exact"), "ties must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(UsageError, match=message):
        call(pd.DataFrame({"x": range(9)}))
