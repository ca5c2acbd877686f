"""A regression in which the aggregator, and a site that holds keys, are killed again and again."""

import subprocess
from collections import Counter

import numpy as np
import pytest
import statsmodels.api as sm
from crashing import lines
from studying import Study
from support import HELPERS

from secagg import stats

pytestmark = pytest.mark.system
FORMULA = "vote ~ age + selfLR"
PLANS = {
    "aggregator": [
        *("after open", "after begin sum", "after receive", "before close", "after accept"),
        *("before conclude", "after sums' checkpoint", "after commit sum"),
    ],
    "site-1": [
        *("after offer", "after enter", "after sum's segment", "before shares", "after shares"),
        *("before sum", "after sum"),
    ],
}


def test_kill_9_of_any_party_during_a_regression_loses_nothing(tmp_path, run):
    table = sm.datasets.anes96.load_pandas().data
    frames = table[:500], table[500:850], table[850:]
    frames[0].to_pickle(tmp_path / "site-1.pickle")
    for name, plan in PLANS.items():
        (tmp_path / f"{name}.plan").write_text("\n".join(plan))
    with Study(tmp_path, False, holders="sites", start=()) as study:
        quiet = {"stderr": subprocess.DEVNULL}
        study.serve("aggregator", launcher=[HELPERS / "crashing.py"], **quiet)
        first = study.spawn(HELPERS / "crashing.py", "analyst", "site-1", FORMULA)
        fits = study.each(
            lambda site, index: stats.glm(site, frames[index], FORMULA, family="binomial"), [1, 2]
        )
        assert first.wait(90) == 0
        verdict = run("verify federation.toml -i auditor.key --json")
        records = study.site("auditor")._aggregator.routes.sum_records(1, verdict["sums"])
    assert {name: lines(tmp_path / f"{name}.deaths") for name in PLANS} == PLANS
    oracle = sm.formula.glm(FORMULA, table, family=sm.families.Binomial()).fit(tol=1e-12)
    for found in (np.load(tmp_path / "site-1.npy"), *([fit.params, fit.bse] for fit in fits)):
        np.testing.assert_allclose(found, [oracle.params, oracle.bse], rtol=1e-6)
    results = Counter(r["sum"]["name"] for r in records if r["outcome"] == "released")
    assert set(results.values()) == {1}
    assert len(verdict["confirmed_sums"]) == len(results) < len(records)
