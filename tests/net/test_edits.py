"""A federation whose file or keys change while it runs."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import model, refused
from trial import Trial, wait_for

from secagg import Identity, connect
from secagg.audit.records import FILE_CHANGED
from secagg.errors import RangeError
from secagg.roles import Announcement

pytestmark = pytest.mark.system


@pytest.mark.parametrize(
    "edit",
    [("[round]", "[round]\nbound = 3"), ('"mean"', '"geometric-median"'), ("[round]", "[round")],
    ids=["bound", "rule", "a typing error"],
)
def test_an_edit_that_is_undone_never_harms_the_open_round(tmp_path, edit):
    with Trial(tmp_path, model(0, 5), holders="sites", rule="mean") as trial:
        trial.send(1)
        trial.edit(*edit)
        if edit[1] == "[round":
            assert "last good version" in wait_for(trial.problems)
        else:
            for name in (*trial.holders, "aggregator"):
                trial.stop(name)
                trial.start(name)
            wait_for(lambda: trial.services["aggregator"].rounds.current)
        trial.edit(*reversed(edit))
        trial.submit("site-2", model(2, 5))
        trial.submit("site-3", model(6, 5))
        assert trial.mean() == 3


def test_a_change_takes_effect_at_the_next_round_with_no_restart(tmp_path):
    with Trial(tmp_path, model(0, 5), holders="sites", rounds=1) as trial:
        sites = [trial.connect(name) for name in trial.sites]
        loops = [site.rounds() for site in sites]
        assert next(loops[0]).submit(model(9, 5), degree=1)
        trial.edit("rounds = 1", "rounds = 2")
        trial.edit("[round]", "[round]\nbound = 3")
        assert all(next(loop).submit(model(9, 5), degree=1) for loop in loops[1:])
        assert trial.mean() == 9
        rounds = [next(loop) for loop in loops]
        with pytest.raises(RangeError, match="raise bound"):
            rounds[0].submit(model(18, 5), degree=1)
        assert all(current.submit(model(11, 5), degree=1) for current in rounds)
        assert trial.mean(2) == 11


def test_a_site_that_has_joined_under_a_new_file_does_not_go_back_to_the_old(tmp_path):
    with Trial(tmp_path, model(0, 5)) as trial:
        site, first = trial.connect("site-1"), trial.federation
        site._aggregator.settled()
        trial.edit("[round]", "[round]\nbound = 3")
        assert site._aggregator.settled()["round"] == 1  # so the old file holds for a round 1

        def begin_anew(name):
            trial.stop("aggregator")
            (tmp_path / "aggregator.state").rename(tmp_path / name)
            trial.start("aggregator")

        begin_anew("first")
        assert next(site.rounds())._joined.federation.configuration.bound == 3
        trial.path = tmp_path / "old.toml"
        trial.path.write_bytes(first.text)
        begin_anew("second")
        with refused("policy", "the round sets its own ranges"):
            next(site.rounds())


def test_a_site_whose_copy_is_late_sits_out_until_it_comes(tmp_path, caplog):
    with (
        Trial(tmp_path, model(0, 5), 2, rounds=2) as trial,
        ThreadPoolExecutor() as pool,
    ):
        (own := tmp_path / "own.toml").write_text(trial.path.read_text())
        with connect(own, identity=trial.identities["site-1"], patience=0) as site:
            loop = site.rounds()
            assert next(loop).submit(model(1, 5), degree=1)
            second = next(trial.connect("site-2").rounds())
            trial.edit("[round]", "[round]\nbound = 3"), trial.force()
            assert second.submit(model(1, 5), degree=1)
            coming = pool.submit(next, loop)
            try:
                wait_for(lambda: coming.done() or "keeps out of round 2" in caplog.text)
            finally:
                own.write_text(trial.path.read_text())
            assert coming.result()._joined.federation.configuration.bound == 3


def test_only_the_open_round_can_be_dropped(tmp_path, caplog):
    with Trial(tmp_path, model(0, 5), 2, rounds=2, start=["holder-1"]) as trial:
        trial.start("aggregator", drop=2)
        assert "nothing is dropped; round 1 is due" in caplog.text
        trial.send(1, 3), trial.send(3, 5)
        assert trial.mean(2) == 4


def test_a_key_holder_that_was_removed_while_away_deletes_its_key(tmp_path):
    with Trial(tmp_path, model(0, 5)) as trial:
        trial.send(1)
        trial.stop("holder-1"), trial.stop("aggregator")
        trial.edit(trial.identities["holder-1"].public.hex(), Identity.generate().public.hex())
        rounds = trial.start("aggregator", drop=1).rounds
        trial.force(), trial.record(1)
        new = trial.federation.committee
        wait_for(lambda: (proposed := rounds.proposed) and proposed.federation.committee == new)
        worker = trial.start("holder-1")
        assert "may not call" in wait_for(lambda: worker.problem)
        assert worker._round.role is None


def replace_key(trial, name):
    old, path = trial.identities[name], trial.folder / f"{name}.key"
    path.unlink()
    trial.identities[name] = new = Identity.generate()
    new.save(path)
    trial.edit(old.public.hex(), new.public.hex())


@pytest.mark.parametrize("holders", [1, "sites"])
def test_a_key_holder_gets_a_new_identity(tmp_path, holders):
    """Its old key is lost, and with it the open round. The state folders all stay."""
    with Trial(tmp_path, model(0, 5), holders=holders, rounds=2) as trial:
        trial.send(1, 2, 6)
        assert trial.mean() == 3
        wait_for(lambda: trial.services["aggregator"].rounds.current)
        trial.stop(name := trial.holders[0])
        replace_key(trial, name)
        trial.force(), trial.start(name)
        assert trial.record(2)["reason"] == FILE_CHANGED
        with trial.connect("site-2") as site:
            assert site.fetch()["w"] == pytest.approx([3] * 5, abs=1e-3)
        trial.send(4, 5, 9)
        assert trial.mean(3) == 6


def test_a_stolen_key_is_shut_out_at_once_if_its_round_is_dropped(tmp_path):
    with Trial(tmp_path, model(0, 5)) as trial:
        stolen = trial.connect("site-1")
        assert next(stolen.rounds()).submit(model(50, 5), degree=1)
        replace_key(trial, "site-1")
        trial.force(), trial.stop("aggregator")
        trial.start("aggregator", drop=1)
        assert trial.record(1)["reason"] == "the coordinator dropped it"
        trial.send(1, 2, 6)
        with refused("stranger"):
            stolen.status()
        assert trial.mean(2) == 3


def test_a_new_aggregator_goes_on_from_the_last_model(tmp_path):
    with Trial(tmp_path, model(0, 5), holders="sites", rounds=2) as trial:
        trial.send(1, 2, 6)
        np.savez(tmp_path / "last.npz", **trial.result().unboxed())
        for name in (*trial.holders, "aggregator"):
            trial.stop(name)
        (tmp_path / "aggregator.state").rename(tmp_path / "old.state")
        replace_key(trial, "aggregator")
        trial.edit("model.safetensors", "last.npz")
        for name in (*trial.holders, "aggregator"):
            trial.start(name)
        with trial.connect("site-1") as site:
            current = next(site.rounds())  # a round 1 again, which the site's state does not mind
            assert (current.number, current.weights["w"][0]) == (1, pytest.approx(3, abs=1e-3))


def test_another_first_model_is_said_to_be_unused(tmp_path, caplog):
    with Trial(tmp_path, model(0, 5)) as trial:
        trial.stop("aggregator")
        trial.start("aggregator")
        assert "not used" not in caplog.text
        np.savez(tmp_path / "other.npz", **model(9, 5))
        trial.edit("model.safetensors", "other.npz")
        wait_for(lambda: "other.npz is not used" in caplog.text)
        caplog.clear()
        trial.stop("aggregator")
        trial.start("aggregator")
        assert "other.npz is not used" in caplog.text
        with trial.connect("site-1") as site:
            assert not site.fetch()["w"].any()


def test_the_sites_take_over_the_keys_from_a_separate_key_holder(tmp_path):
    """It takes one edit in the middle of a round, and nobody restarts."""
    with Trial(tmp_path, model(0, 5), rounds=3) as trial:
        sites, states = [trial.connect(name) for name in trial.sites], [{}, {}, {}]
        loops = [site.rounds(state) for site, state in zip(sites, states, strict=True)]
        for number in (1, 2, 3):
            for step, (loop, state) in enumerate(zip(loops, states, strict=True)):
                assert next(loop).submit({"w": state["w"] + step}, degree=1000)
                if (number, step) == (2, 0):
                    text = trial.path.read_text()
                    rest = re.sub(r"\[\[key_holders\]\]\n.*\n.*\n", "", text)
                    trial.edit(text, f'key_holders = "sites"\n{rest}'), trial.force()
            assert trial.mean(number) == number
            if number == 2:
                trial.stop("holder-1")
        assert [next(loop, None) for loop in loops] == [None] * 3
        assert [state["w"][0] for state in states] == pytest.approx([3] * 3, abs=1e-4)
        announcement, *_ = trial.services["aggregator"].store.get("models/3/release")
        proposal = Announcement.verified(
            announcement, trial.federation.aggregator.identity
        ).proposal
        assert proposal.committee.members == trial.federation.roster
