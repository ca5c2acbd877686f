"""A site trains on no model but the true one, whatever the aggregator signs and records."""

import logging
import re
from unittest import mock

import numpy as np
import pytest
from studying import COORDINATOR, Study
from support import model, refused
from trial import wait_for

import secagg
from secagg.audit.checkpoint import KeptModel
from secagg.errors import UsageError
from secagg.federation import keys
from secagg.federation.file import Federation
from secagg.modelfiles import modelfile
from secagg.net.site.routes import AggregatorRoutes
from secagg.roles import Endorsement
from secagg.weights import Layout
from secagg.weights.tree import Tree
from secagg.weights.weights import from_segments, segments_of, weights_over

pytestmark = pytest.mark.system
FIRST = KeptModel.of(secagg.Weights(model(0, 5)), [], [], 0).whole
NAMED = f'model_digest = "{FIRST.hex()}"'
ADAM = {"server_optimiser": "adam(lr=0.1)"}


def history_of(study):
    return study.services["aggregator"].rounds.history


def lie(study, change):
    """Have the aggregator keep, sign and record what `change` makes of each true round.

    It changes a dict with the round's `mean`, and the `model`, `state` and `release` that follow.
    """
    history = history_of(study)

    def stepped(federation, result, release, real=history.stepped):
        told = {"mean": secagg.Weights(result), "release": list(release)}
        true = real(federation, result, told["release"])
        told |= {"model": true.model, "state": list(true.state)}
        change(told)
        kept = KeptModel.of(told["model"], [], told["state"], true.kept.released)
        return history._successor(told["model"], told["state"], kept, told["release"])

    history.stepped = stepped


def all_threes(told):
    told["model"] = secagg.Weights(model(3, 5))


def one_value(told):
    told["model"]["w"][2] = np.nextafter(told["model"]["w"][2], np.float32(9))


def no_step(told):
    told["model"] = told["mean"]


def other_momentum(told):
    state = from_segments(told["state"])
    state["0/w"][0] += 1
    told["state"] = list(segments_of(state))


def endorse(study, number, *signers, first=FIRST, under=None):
    """Store endorsements of a kept model, as an aggregator could that had these keys."""
    kept, own = history_of(study).checkpoint.kept[number], study.identities["aggregator"].public
    for place, name in enumerate(signers):
        signer, digests = study.identities[name], (bytes.fromhex(kept.digest), kept.context)
        endorsement = Endorsement(signer.public, first, under or number, *digests)
        study.store.set_part(f"endorsements/{number}", place, endorsement.signed_by(signer, own))


@pytest.fixture
def downloads(monkeypatch):
    """The numbers of the whole models that any party has downloaded."""
    numbers = []

    def noted(self, number, real=AggregatorRoutes.model):
        numbers.append(number)
        return real(self, number)

    monkeypatch.setattr(AggregatorRoutes, "model", noted)
    return numbers


@pytest.mark.parametrize(
    ("options", "change"),
    [({}, all_threes), ({}, one_value), (ADAM, no_step), (ADAM, one_value), (ADAM, other_momentum)],
    ids=["all 3.0", "one value", "a skipped step", "an altered step", "an altered state"],
)
def test_a_site_raises_at_a_false_result_and_loads_nothing(tmp_path, options, change):
    with Study(tmp_path, rounds=2, top=NAMED, **options) as study:
        lie(study, change)
        study.play(1, 2, 3)
        own = model(7, 5)
        for site in (study.site(0), study.connect("site-2")):  # in step, and after a restart
            with refused("false-result", "round 1's result does not verify"):
                next(site.rounds(own))
        assert own["w"].tolist() == [7] * 5
        assert not study.store.get("endorsements/1")
        assert "does not verify" in study.site(0).status()["refused"]["site-1"]


def test_another_rounds_result_is_refused(tmp_path):
    with Study(tmp_path, rounds=2, top=NAMED) as study:
        first = {}
        lie(study, lambda told: told.update(first) or first.update(told, model=told["mean"]))
        study.play(1, 2, 3), study.play(1, 2, 3)
        with refused("false-result", "round 2's result does not verify"):
            study.site(0).fetch()


def test_an_undone_round_is_not_the_result_of_a_later_one_from_the_same_model(tmp_path, run):
    with Study(tmp_path, rounds=2, top=NAMED) as study:
        first = {}
        lie(study, lambda told: told.update(first) or first.update(told, model=told["mean"]))
        study.play(1, 2, 3), study.opened()
        run(f"rollback {COORDINATOR} --to 0")
        study.play(4, 5, 6)
        for party in (0, "aggregator"):  # one that has joined round 3, and one that has not
            with refused("false-result", "round 3's result does not verify"):
                study.site(party).fetch()


def test_the_first_model_is_no_later_rounds_result(tmp_path):
    with Study(tmp_path, top=NAMED) as study:
        lie(study, lambda told: told.update(model=secagg.Weights(model(0, 5))))
        study.play(1, 2, 3)
        with refused("false-result", "round 1's result does not verify"):
            study.connect("site-1").fetch()


def test_the_aggregator_cannot_change_which_tensor_a_position_means(tmp_path):
    first = {name: np.full(3, value, np.float32) for value, name in enumerate("ab")}
    with Study(tmp_path, first, start=[]) as study:
        true = Federation.scheme

        def reordered(self, model):
            return true(self, secagg.Weights(dict(reversed([*model.items()]))))

        with mock.patch.object(Federation, "scheme", reordered):
            study.start("holder-1"), study.start("aggregator")
        layout = secagg.Weights(first).layout
        swapped = Layout(layout.values(), tree=Tree.of({"b": first["b"], "a": first["a"]}))
        served = weights_over(secagg.Weights(first)._flat().under(swapped))
        study.store.put("models/0/model", segments_of(served))
        assert study.site(0).fetch().unboxed()["a"].tolist() == [0] * 3
        for current in study.opened():
            study.hand_in(current, first, degree=1)
        study.ended(1)
        with refused("false-result", "round 1's result does not verify"):
            study.site(0).fetch()


def test_a_round_of_an_earlier_study_with_the_same_keys_is_refused(tmp_path):
    rule = {"rule": "coordinate-median(f=1)", "min_clients": 1}
    with Study(tmp_path, top=NAMED, **rule) as study:
        study.play(5, 5, 5)
        earlier = study.store.get("models/1/release")
        study.stop("aggregator"), study.stop("holder-1"), study._connected.clear()
        for state in tmp_path.glob("*.state"):
            state.rename(state.with_suffix(".earlier"))
        study.edit('"coordinate-median(f=1)"', '"mean"')
        study.start("holder-1"), study.start("aggregator")
        lie(study, lambda told: told.update(release=earlier, model=secagg.Weights(model(5, 5))))
        study.play(1, 2, 3)
        with refused("false-result", "not of the announcement that this site has joined"):
            study.site(0).fetch()
        with refused("false-result", "cannot compute it"):  # as for a site that has missed it
            study.connect("aggregator", patience=0).fetch()


def test_a_restarted_site_is_not_given_an_older_model_as_the_latest(tmp_path):
    with Study(tmp_path, rounds=2, top=NAMED) as study:
        study.play(1, 2, 3), study.play(1, 2, 3)
        site = study.connect("site-1")
        real = site._aggregator.routes.status
        site._aggregator.routes.status = lambda *seen: real(*seen) | {"model": 1}
        assert site.fetch()["w"].tolist() == [4] * 5


def test_a_round_that_is_kept_does_not_see_its_model_overwritten(tmp_path):
    with Study(tmp_path, top=NAMED) as study:
        kept = next(study.site(0).rounds())
        study.play(1, 2, 3)
        assert next(study.site(0).rounds(), None) is None
        assert kept.weights["w"].tolist() == [0] * 5


def test_a_process_that_flushes_small_floats_is_told_so(tmp_path):
    torch = pytest.importorskip("torch")
    with Study(tmp_path, model(1e-40, 5), server_optimiser="momentum") as study:
        study.play(0, 0, 0)
        torch.set_flush_denormal(True)
        try:
            with pytest.raises(UsageError, match="set_flush_denormal"):
                study.site(0).fetch()
        finally:
            torch.set_flush_denormal(False)
        assert study.site(0).fetch()["w"][0] == np.float32(1e-40)


def test_a_swapped_first_model_is_refused_by_the_digest_in_the_file(tmp_path):
    with Study(tmp_path, model(3, 5)) as study:
        wait_for(lambda: study.site("aggregator").status()["round"])
        (own := tmp_path / "own.toml").write_text(f"{NAMED}\n{study.path.read_text()}")
        with secagg.connect(own, identity=study.identities["site-1"]) as site:
            for action in (site.fetch, lambda: next(site.rounds())):
                with refused("false-result", "the first model does not verify.*model_digest"):
                    action()


def test_init_names_the_first_model_and_the_aggregator_takes_no_other(tmp_path, run):
    np.savez("first.npz", w=np.zeros(5, np.float16))
    run("init trial --model first.npz")
    assert NAMED in (tmp_path / "trial" / "federation.toml").read_text()
    modelfile.write(tmp_path / "trial" / "model.safetensors", secagg.Weights(model(3, 5)))
    told = run("serve aggregator trial/federation.toml -i trial/aggregator.key", 2)
    assert "is not the first model that the file's model_digest names" in told


@pytest.mark.parametrize("typed", [FIRST.hex().upper(), FIRST.hex(" ", 2), f" {FIRST.hex('-', 4)}"])
def test_a_digest_is_read_as_people_type_it(typed):
    assert keys.digest_in(typed) == FIRST
    with pytest.raises(UsageError, match="64 digits"):
        keys.digest_in(typed[:-1])


def test_a_file_without_a_digest_has_the_site_keep_the_first_one(tmp_path, caplog):
    with Study(tmp_path) as study:
        with caplog.at_level(logging.WARNING), study.connect("site-1") as site:
            site.fetch()
        assert FIRST.hex() in caplog.text
        study.stop("aggregator")
        (tmp_path / "aggregator.state").rename(tmp_path / "earlier.state")
        modelfile.write(tmp_path / "model.safetensors", secagg.Weights(model(3, 5)))
        study.start("aggregator")
        with refused("false-result", "not the first model that this party has seen"):
            study.connect("site-1").fetch()


def test_a_site_in_step_downloads_only_sums_also_around_a_rollback(tmp_path, downloads, run):
    with Study(tmp_path, rounds=3, top=NAMED, **ADAM) as study:
        study.play(1, 2, 3), study.play(1, 2, 3), study.opened()
        assert downloads == [0] * 3
        run(f"rollback {COORDINATOR} --to 1")
        assert study.play(1, 2, 3)["model"] == study.record(2)["model"]  # the moments came back too
        assert study.level() == study.level(2)
        assert downloads[:6] == [0, 0, 0, 3, 3, 3]
        assert 4 not in downloads
        out = run(f"verify {COORDINATOR} --export log.zip")
        assert "Every site has verified rounds 1, 2." in out
        assert "Every site but 'site-2', 'site-3' has verified round 4." in out
        exported = run("verify federation.toml --bundle log.zip --json")
        assert exported["verified_by"] == {"1": study.sites, "2": study.sites, "4": ["site-1"]}
        run(f"report {COORDINATOR} -o report.html")
        assert "Every site has verified rounds 1, 2." in (tmp_path / "report.html").read_text()


def test_a_rollback_cannot_bring_a_model_that_never_was(tmp_path):
    with Study(tmp_path, rounds=3, top=NAMED) as study:
        study.play(1, 2, 3), study.play(1, 2, 3), study.opened()
        history, false = history_of(study), secagg.Weights(model(3, 5))
        history.restored = lambda _: history._successor(false, [], KeptModel.of(false, [], [], 1))
        study.site("aggregator")._aggregator.routes.order_rollback(1)
        study.ended(3)
        with refused("false-result", "round 1's result does not verify"):
            study.site(0).fetch()


def test_the_commands_stay_in_step_and_write_no_false_model(tmp_path, downloads, run):
    fetch = "fetch federation.toml -i site-1.key -o fetched.npz"
    with Study(tmp_path, rounds=2, top=NAMED, **ADAM) as study:
        run(fetch)
        study.play(1, 2, 3)
        downloads.clear()
        run(fetch)
        assert downloads == []
        true = (tmp_path / "fetched.npz").read_bytes()
        lie(study, all_threes)
        study.play(1, 2, 3)
        assert "round 2's result does not verify" in run(fetch, 3)
        assert (tmp_path / "fetched.npz").read_bytes() == true


@pytest.fixture(scope="module")
def joined_late(tmp_path_factory):
    """A federation with a false result of round 1, after which site 4 has been added."""
    with Study(tmp_path_factory.mktemp("late"), holders=3, top=NAMED) as study:
        lie(study, all_threes)
        study.play(1, 2, 3)
        study.add_site(), study.force()
        yield study


@pytest.mark.parametrize(
    ("signers", "options"),
    [
        ((), {}),
        (("aggregator", "holder-1", "holder-2", "holder-3"), {}),
        (("site-1", "site-1", "holder-1"), {}),
        (("site-1", "site-2"), {"first": bytes(32)}),
        (("site-1", "site-2"), {"under": 7}),
    ],
    ids=["nobody", "every server", "one site", "from another first model", "of another round"],
)
def test_a_late_joiner_refuses_a_model_that_too_few_sites_endorse(joined_late, signers, options):
    joined_late.store.delete("endorsements/1")
    endorse(joined_late, 1, *signers, **options)
    with refused("false-result", "round 1's model .* fewer than 2 of the other sites"):
        joined_late.connect("site-4", patience=0).fetch()


def test_a_late_joiner_refuses_another_model_than_is_endorsed(tmp_path):
    with Study(tmp_path, top=NAMED) as study:
        study.play(1, 2, 3), study.site(0).fetch(), study.site(1).fetch()
        study.add_site(), study.force()
        history, false = history_of(study), secagg.Weights(model(3, 5))
        true, checkpoint = study.store.get("models/1/model"), history.checkpoint
        signed = secagg.audit.models.signed_model(study.identities["aggregator"], 1, false)
        study.store.put("models/1/model", signed)
        with refused("altered", "round 1's model is not the one on record"):
            study.connect("site-4").fetch()
        kept = {**checkpoint.kept, 1: KeptModel.of(false, [], [], 1)}
        history._save(type(checkpoint)(**vars(checkpoint) | {"kept": kept}))
        with refused("false-result", "fewer than 2 of the other sites"):
            study.connect("site-4", patience=0).fetch()
        study.store.put("models/1/model", true), history._save(checkpoint)
        assert study.connect("site-4").fetch()["w"].tolist() == [2] * 5


def test_a_late_joiner_waits_for_the_others_and_then_keeps_in_step(tmp_path, caplog, downloads):
    with Study(tmp_path, **ADAM) as study:
        study.play(1, 2, 3)
        study.add_site(), study.edit("rounds = 1", "rounds = 2"), study.force()

        def fetched(site, index):
            if index < 3:
                wait_for(lambda: "waits until 2 of the other sites" in caplog.text)
            return site.fetch()["w"].tobytes()

        assert len(set(study.each(fetched))) == 1
        assert len(re.findall(FIRST.hex(), caplog.text)) == 4  # it has the others' first model
        assert not list(study.site(3)._aggregator.routes.release(1))  # that would give model 0
        study.play(1, 2, 3, 4)
        assert len(set(study.each(fetched))) == 1
        assert downloads == [0, 0, 0, 1]


def test_only_a_site_can_endorse_and_only_for_itself(joined_late):
    site, holder = (joined_late.identities[name] for name in ("site-1", "holder-1"))
    for caller, signer in (("holder-1", holder), ("site-2", site)):
        remote = joined_late.connect(caller)._aggregator
        endorsement = Endorsement(signer.public, FIRST, 1, FIRST, FIRST)
        with refused("policy", "only a site"):
            remote.routes.endorse(endorsement.signed_by(signer, remote.public))
    endorsement = Endorsement(site.public, FIRST, 1, FIRST, FIRST).signed_by(site, remote.public)
    with refused("signature"):
        Endorsement.verified(endorsement, holder.public)


@pytest.mark.parametrize(
    ("options", "verifiable", "said"),
    [
        ({"rule": "geometric-median"}, "weighted sum", "not that the rule chose its weights"),
        (
            {"rule": "coordinate-median(f=1)", "min_clients": 1},
            "participants",
            "only who took part",
        ),
    ],
)
def test_a_robust_round_says_what_sites_cannot_verify(tmp_path, run, options, verifiable, said):
    with Study(tmp_path, **options) as study:
        assert study.play(1, 2, 3)["terms"]["verifiable"] == verifiable
        assert study.level() == pytest.approx(2, abs=0.1)
        assert said in run(f"verify {COORDINATOR}")
        assert said in " ".join(run("check federation.toml").split())
