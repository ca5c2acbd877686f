"""The key holders of a federation, and each party's check of a round against its own file."""

import json
import threading
from contextlib import closing

import pytest
from support import model, refused
from trial import Trial, wait_for

import secagg
from secagg.errors import RoundError, UsageError
from secagg.net.site.key_holder_worker import KeyHolderWorker
from secagg.roles import KeyHolderRole, SumMemory
from secagg.storage.journals import StoredJournal
from secagg.storage.store import Store

pytestmark = pytest.mark.system


def test_sites_hold_the_keys_while_their_loops_run(tmp_path):
    def train(name, step):
        with trial.connect(name) as site:
            for current in site.rounds(state := {}):
                current.submit({"w": state["w"] + step}, degree=1)
        ends.append(state["w"][0])

    ends, only = [], ["aggregator"]
    with Trial(tmp_path, model(0, 5), rounds=3, holders="sites", start=only) as trial:
        jobs = zip(trial.sites, (1, 2, 6), strict=True)
        threads = [threading.Thread(target=train, args=job) for job in jobs]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    assert ends == pytest.approx([9] * 3, abs=1e-4)
    for name in trial.sites:  # the last round's key is gone too
        [path], own = tmp_path.glob(f"{name}.state/*/state.sqlite"), trial.identities[name]
        with closing(Store(path.parent, own)) as store:
            assert not KeyHolderRole.resume(own, StoredJournal(store), SumMemory(None))._state.key


def own_copy(trial, name, old, new):
    (path := trial.folder / "own.toml").write_text(trial.path.read_text().replace(old, new))
    return secagg.connect(path, identity=trial.identities[name])


def test_a_site_refuses_a_round_of_another_rule_though_it_measures_the_same(tmp_path):
    with Trial(tmp_path, model(0, 5), 5, holders=3, rule="mixing(f=1) + geometric-median") as trial:
        with (
            own_copy(trial, "site-1", "mixing(f=1) + ", "") as site,
            refused("policy", "this federation file says 'geometric-median'"),
        ):
            next(site.rounds())
        with own_copy(trial, "site-1", "mixing(f=1) + ", "Mixing( f = 1.0 )+") as site:
            assert next(site.rounds()).number == 1


def test_a_site_refuses_a_round_that_differs_from_its_file_and_names_the_difference(tmp_path):
    names = ["North", "East", "West Clinic"]
    trial = Trial(tmp_path, model(0, 5), holders=3, names=names, min_clients=2)
    keys = {name: identity.public.hex() for name, identity in trial.identities.items()}
    east, west = (
        f'[[sites]]\nname = "{name}"\nidentity = "{keys[site]}"\n'
        for name, site in (("East", "site-2"), ("West Clinic", "site-3"))
    )
    new = secagg.Identity.generate().public.hex()
    south = f'[[sites]]\nname = "South"\nidentity = "{new}"\n'
    holder = f'[[key_holders]]\nname = "holder-3"\nidentity = "{keys["holder-3"]}"\n'
    with trial:
        for old, edited, cause in [
            ("[round]", "[round]\nbound = 9", "sets its own ranges, and by this party's"),
            ("min_clients = 2", "min_clients = 3", "of 2 clients, and this party asks for 3"),
            ("min_clients = 2", "min_clients = 1", "min_clients or kinds differ"),
            ("[round]", "[round]\ncolluding = 2", "tolerates 1 colluding"),
            (west, west + south, "lacks the site 'South', which your own.toml has"),
            (west, "", f"has the site '{keys['site-3'][:8]}...', which your own.toml lacks"),
            (keys["site-3"], new, "another identity in place of the site 'West Clinic'"),
            (east + west, west + east, "the sites in another order"),
            (keys["holder-3"], new, "in place of the key holder 'holder-3'"),
            (holder, holder.replace("key_holders", "auditors"), "has the key holder 'holder-3'"),
        ]:
            with (
                own_copy(trial, "site-1", old, edited) as site,
                refused("policy", f"{cause}.*get the consortium's current file"),
            ):
                next(site.rounds())


@pytest.mark.parametrize("holders", [1, "sites"])
def test_a_site_without_a_key_file_is_asked_for_a_folder_when_it_connects(tmp_path, holders):
    trial, own = Trial(tmp_path, model(0, 5), holders=holders), secagg.Identity.generate()
    trial.edit(trial.identities["site-1"].public.hex(), own.public.hex())
    with pytest.raises(UsageError, match="name a lasting folder with state="):
        secagg.connect(trial.path, identity=own)
    secagg.connect(trial.path, identity=own, state=tmp_path / "kept").close()


def test_a_site_sends_to_one_announcement_of_a_round_ever(tmp_path):
    with Trial(tmp_path, model(0, 5)) as trial:
        trial.send(1)
        trial.stop("aggregator")
        (tmp_path / "aggregator.state").rename(tmp_path / "forgotten")
        trial.start("aggregator")
        with refused("wrong-round", "has joined another announcement of round 1"):
            trial.send(1)
        assert trial.submit("site-2", model(2, 5)) == 1


def test_a_separate_key_holder_gets_neither_the_model_nor_the_norms(tmp_path):
    with Trial(tmp_path, model(0, 5), holders=3, rule="geometric-median") as trial:
        trial.send(1, 2, 3)
        assert "norm" in json.dumps(trial.record(1))
        assert "norm" not in json.dumps(trial.record(1, "holder-1"))
        with trial.connect("holder-1") as party, refused("policy", "does not get the model"):
            party.fetch()


def test_a_round_waits_for_the_key_holders_that_it_needs_and_says_so(tmp_path):
    with Trial(tmp_path, model(0, 5), holders=4, grace=0.2, start=["aggregator"]) as trial:
        trial.start("holder-1")
        assert "waits for key holder 'holder-2'" in wait_for(trial.problems)
        trial.start("holder-2"), trial.start("holder-3")
        trial.send(1, 2)
        trial.stop("holder-2")
        trial.submit("site-3", model(6, 5))
        wait_for(lambda: "waits for key holder 'holder-2'" in trial.problems())
        trial.start("holder-2")
        assert trial.mean() == 3


def test_a_key_holder_that_never_returns_fails_the_round_at_the_deadline(tmp_path):
    with Trial(tmp_path, model(0, 5), 2, holders=2, grace=0.2) as trial:
        trial.send(1)
        trial.stop("holder-2")
        object.__setattr__(trial.services["aggregator"].rounds.current.federation, "deadline", 0.2)
        trial.submit("site-2", model(3, 5))
        assert "key holder 'holder-2' (silent)" in trial.record(1)["reason"]


def test_only_the_panel_can_fetch_or_answer_a_request(tmp_path):
    with Trial(tmp_path, model(0, 5), start=["aggregator"]) as trial:
        requests = trial.services["aggregator"].rounds.requests
        task = "/v1/tasks/" + wait_for(lambda: requests._task).id
        with trial.connect("site-1") as site:
            link = site._aggregator.link
            assert link.json("/v1/duty/0")["task"] is None
            for call in [
                ("GET", task),
                *(("POST", task + x) for x in ("/answer/0/1", "/refusal/1")),
            ]:
                with pytest.raises(RoundError, match="no longer waits"):
                    link.call(*call)
            with refused("malformed", "1 to 256 parts"):
                link.call("POST", task + "/answer/0/257")


def test_a_key_holder_with_a_stricter_file_says_why_it_stays_out(tmp_path):
    with Trial(tmp_path, model(0, 5), start=["aggregator"], min_clients=2) as trial:
        shared, trial.path = trial.path, tmp_path / "own.toml"
        trial.path.write_text(shared.read_text().replace("min_clients = 2", "min_clients = 3"))
        trial.start("holder-1")
        wait_for(lambda: "min_clients" in trial.problems())
        trial.edit("min_clients = 3", "min_clients = 2")
        trial.send(1, 2, 6)
        assert trial.mean() == 3


def test_both_are_unhealthy_while_a_round_does_without_a_key_holder_that_refuses(tmp_path):
    start = ["holder-1", "holder-2", "holder-3", "aggregator"]
    with Trial(tmp_path, model(0, 5), holders=4, grace=60, start=start, min_clients=2) as trial:
        shared, trial.path = trial.path, tmp_path / "own.toml"
        trial.path.write_text(shared.read_text().replace("min_clients = 2", ""))
        worker, rounds = trial.start("holder-4"), trial.services["aggregator"].rounds
        wait_for(lambda: worker.problem)
        rounds.requests._grace = 0.1
        wait_for(lambda: "opened without key holder 'holder-4'" in trial.problems())
        wait_for(lambda: rounds.current)
        wait_for(lambda: worker._seen == trial.services["aggregator"].changes.serial)
        assert "min_clients" in worker.problem


def test_a_key_holder_names_the_site_in_which_its_file_differs(tmp_path):
    with Trial(tmp_path, model(0, 5), start=["aggregator"]) as trial:
        shared, trial.path = trial.path, tmp_path / "own.toml"
        keys = trial.identities["site-2"].public.hex(), secagg.Identity.generate().public.hex()
        trial.path.write_text(shared.read_text().replace(*keys))
        worker = trial.start("holder-1")
        assert "another identity in place of the site 'site-2'" in wait_for(lambda: worker.problem)


def test_the_commands_threads_reach_a_new_and_a_resumed_key_holder(tmp_path, run, monkeypatch):
    def until_it_has_a_key(worker):
        while worker._round.role is None:
            worker._poll()
        threads.append(worker._round.role._threads)

    threads = []
    monkeypatch.setattr(KeyHolderWorker, "run", until_it_has_a_key)
    with Trial(tmp_path, model(0, 5), start=["aggregator"]) as trial:
        for count in (5, 7):
            run(f"serve key-holder federation.toml -i holder-1.key --threads {count}")
            wait_for(lambda: trial.services["aggregator"].rounds.current)
    assert threads == [5, 7]
