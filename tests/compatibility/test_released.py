"""The released code itself, in processes of its own, beside today's."""

import json
import os
import pickle
import tarfile
from subprocess import PIPE

import numpy as np
import pytest
import released_program
from make_fixtures import RELEASE
from support import FIXTURES, run_python
from trial import Trial

from secagg import Cipher, Weights, rules

pytestmark = pytest.mark.system
PROGRAM = released_program.__file__


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment in which `secagg` is the release."""
    folder = tmp_path_factory.mktemp("source") / "released"
    with tarfile.open(FIXTURES / f"release-{RELEASE}.tar.xz") as archive:
        assert archive.pax_headers["comment"].startswith(RELEASE)  # git's word on its commit
        archive.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder)}


def train_together(trial, released):
    """Two rounds of a released site and one of today's, which move the model by 1 and by 3."""
    old = trial.spawn(PROGRAM, "site", "site-1", 1, env=os.environ | released, stdout=PIPE)
    with trial.connect("site-2") as site:
        for current in site.rounds(model := {}):
            assert current.submit(model | {"w": model["w"] + 3}, degree=100)
    seen = json.loads(old.communicate(timeout=120)[0])
    assert seen == {"w": model["w"].tolist(), "outcomes": [["selected"] * 2] * 2}
    np.testing.assert_allclose(model["w"], 4, atol=1e-4)


START = {"w": np.zeros(3, np.float32), "bn.running_var": np.ones(2, np.float32)}


@pytest.mark.parametrize("rule", ["mean", "norm-bound(limit=9)"])
def test_a_released_site_trains_with_todays_services(tmp_path, released, rule):
    with Trial(tmp_path, START, 2, rounds=2, rule=rule, deadline=120) as trial:
        train_together(trial, released)


@pytest.mark.parametrize(
    ("old", "new"), [("key-holder", "aggregator"), ("aggregator", "key-holder")]
)
def test_the_services_can_be_upgraded_one_at_a_time(tmp_path, released, old, new):
    with Trial(tmp_path, START, 2, rounds=2, start=[new], deadline=120) as trial:
        trial.serve(old, env=os.environ | released)
        train_together(trial, released)


def test_a_releases_pickles_open(tmp_path, released):
    run_python(PROGRAM, "pickles", cwd=tmp_path, env=released)
    things = pickle.loads((tmp_path / "things.pickle").read_bytes())
    weights, secret = Weights({"w": [1.5, -2.0], "n": [7]}), Cipher.load(tmp_path / "cipher.key")
    assert things["weights"] == things["payload"].weights == weights
    assert (things["layout"], things["payload"].get_degree()) == (weights.layout, 5)
    doubled = (things["encrypted"] + weights.encrypted(things["cipher"])).decrypted(secret)
    assert [*doubled["w"], *doubled["n"]] == pytest.approx([3, -4, 14], abs=1e-6)
    assert repr(things["cipher"]).endswith("seal>")  # a stored engine is kept
    plain, robust = things["plain result"], things["robust result"]
    assert [*plain.weights[0], *robust.weights[0]] == pytest.approx([2, 1.15], abs=1e-6)
    assert plain.outcomes == ["selected"] * 2
    assert robust.outcomes == ["selected"] * 4 + ["outvoted", "rejected"]
    assert robust.groups["parameters"].norms[4] == 50
    assert "rejected: tensor '0' holds NaN" in str(robust)
    assert things["rule"] == rules.NormClip(2.0, then=rules.TrimmedMean(1))
    assert things["phase"] == "proposed"
    error = things["error"]
    assert (error.code, str(error), error.tensor) == ("version", "upgrade", None)


def test_every_released_name_and_argument_is_still_there(released):
    then = json.loads(run_python(PROGRAM, "surface", env=released).stdout)
    now = released_program.surface()
    assert len(then) > 300
    for name, parameters in then.items():
        expected = [
            [
                parameter,
                kind,
                "'native'" if parameter == "engine" and "seal" in default else default,
            ]
            for parameter, kind, default in parameters
        ]
        if expected and expected[-1][1] == "VAR_KEYWORD":  # new keywords come before it
            assert now[name][-1] == expected.pop(), name
        for ours, theirs in zip(now[name], expected, strict=False):
            # None stands for what it was, unless `key_holders` is given.
            if ours[0] in ("key_holder", "min_clients") and ours[2] == "None":
                theirs[2] = "None"
        assert now[name][: len(expected)] == expected, name
