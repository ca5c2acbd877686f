"""Sites compare what their updates rest on: a module's frozen base, and a folder's settings."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from studying import Study
from support import refused
from torch import nn

from secagg.errors import MismatchError, UsageError
from secagg.modelfiles import modelfile
from secagg.net.site.routes import AggregatorRoutes
from secagg.weights import Weights

pytestmark = pytest.mark.system


def network(seed, classes=2):
    torch.manual_seed(seed)
    base = nn.Linear(20, 20).requires_grad_(False)
    return nn.ModuleDict({"base": base, "own": nn.Linear(20, 20), "head": nn.Linear(20, classes)})


def head_of(module):
    return {name: x for name, x in module.state_dict().items() if name.startswith("head")}


def train(study, modules, step=lambda module: None, **options):
    """Return each site's error, or None."""

    def site(index):
        for current in study.site(index).rounds(module := modules[index], **options):
            module.head.weight.data += index
            module.own.weight.data.normal_()
            step(module)
            current.submit(module, degree=10)

    with ThreadPoolExecutor(len(modules)) as pool:
        return [f.exception(90) for f in [pool.submit(site, i) for i in range(len(modules))]]


@pytest.mark.parametrize("classes", [2, 20], ids=["at once", "with statements"])
def test_a_round_goes_on_without_a_site_that_has_another_base(tmp_path, classes):
    first, modules = head_of(network(9, classes)), [network(s, classes) for s in (1, 0, 0, 0)]
    with Study(tmp_path, first, sites=4) as study:
        error, *others = train(study, modules)
        assert [site["outcome"] for site in study.ended(1)["sites"]][:2] == ["rejected", "selected"]
    assert isinstance(error, MismatchError)
    assert "the frozen tensor 'base.weight'" in str(error)
    assert "site.rounds(local=...)" in str(error)
    assert others == [None] * 3
    assert torch.allclose(modules[1].head.weight, first["head.weight"] + 2)


def test_sites_that_all_differ_are_all_refused(tmp_path):
    with Study(tmp_path, head_of(network(9))) as study:
        errors = train(study, [network(seed) for seed in range(3)])
        assert study.ended(1)["outcome"] == "failed"
    assert all(isinstance(error, MismatchError) for error in errors)


def test_a_site_that_sends_no_update_has_no_vote(tmp_path):
    with Study(tmp_path, sites=4) as study:
        *senders, absent = study.opened()
        for index, digest in ((0, "a"), (3, "b")):
            study.site(index)._aggregator.routes.send_fingerprints(1, {"labels": digest})
        absent.submit(absent.weights, degree=0)
        for current in senders:
            study.begin(current, current.weights, degree=10)
        assert [site["outcome"] for site in study.ended(1)["sites"]][:3] == ["selected"] * 3


def test_a_mistake_in_local_shows_before_the_site_trains(tmp_path):
    with Study(tmp_path, head_of(network(9))) as study, pytest.raises(UsageError, match="'bas'"):
        next(study.site(0).rounds(network(0), local=["bas"]))


def train_the_base(module):
    for parameter in module.base.parameters():
        parameter.data += 0.1


@pytest.mark.parametrize(
    "how", [{"local": ["base"]}, {"step": train_the_base}], ids=["marked", "trained"]
)
def test_a_base_may_differ_if_it_is_the_sites_own(tmp_path, how):
    with Study(tmp_path, head_of(network(9))) as study:
        assert train(study, [network(seed) for seed in range(3)], **how) == [None] * 3


def test_a_private_round_gets_no_fingerprints(tmp_path, monkeypatch):
    monkeypatch.delattr(AggregatorRoutes, "send_fingerprints")
    privacy = {"clip_norm": 1, "noise_multiplier": 1, "budget": 50}
    with Study(tmp_path, head_of(network(9)), privacy=privacy) as study:
        assert train(study, [network(seed) for seed in range(3)]) == [None] * 3


def test_the_fingerprints_outlast_a_restart_and_are_bounded(tmp_path):
    with Study(tmp_path, sites=4) as study:
        study.opened()
        routes = [study.site(index)._aggregator.routes for index in range(4)]
        for own, digest in zip(routes, "abaa", strict=True):
            own.send_fingerprints(1, {"<b>labels": digest})
        for wrong in (
            {"a\n": "b"},
            {"a" * 201: "b"},
            {"a": 1},
            ["a"],
            dict.fromkeys(range(1025), ""),
        ):
            with refused("malformed"):
                routes[0].send_fingerprints(1, wrong)
        study.stop("aggregator"), study.start("aggregator")
        reasons = [site["reason"] for site in study.play(1, 1, 1, 1)["sites"]]
    assert reasons == [None, "it differs from other sites in <b>labels", None, None]


def test_submit_compares_a_folder_with_the_other_sites(tmp_path, run):
    first = {"w": np.zeros(300, "f4")}
    with Study(tmp_path, first, sites=4) as study:
        (tmp_path / "own").mkdir()
        modelfile.write(tmp_path / "own" / "model.safetensors", Weights(first))
        (tmp_path / "own" / "config.json").write_text(json.dumps({"id2label": {0: "x", 1: "y"}}))
        for index, current in enumerate(study.opened()[1:], 1):
            routes = study.site(index)._aggregator.routes
            routes.send_fingerprints(1, {"id2label in config.json": "of y and x"})
            study.begin(current, {"w": np.ones(300, "f4")}, degree=10)
        said = run("submit federation.toml own -i site-1.key --degree 10", 2)
        assert "it differs from other sites in id2label in config.json; start from" in said
        assert study.ended(1)["outcome"] == "released"
        assert "takes its settings from own" in run("fetch federation.toml -i site-1.key -o own")
        assert "settings" not in run("fetch federation.toml -i site-2.key -o own")
