"""Changes to a federation file that each party holds its own copy of: joining and leaving."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from apart import Apart, in_background
from studying import COORDINATOR, Study
from support import model, refused
from trial import kill, wait_for
from typer.testing import CliRunner

from secagg import Identity
from secagg.audit.records import FILE_CHANGED, UNATTENDED
from secagg.cli import changes
from secagg.cli.app import app
from secagg.errors import RoundError, UsageError
from secagg.net.server import round as server_round
from secagg.net.site import summing

pytestmark = pytest.mark.system
BOUND = "[round]", "[round]\nbound = 30"
PRIVACY = "[[auditors]]", "[privacy]\nclip_norm = 1\nnoise_multiplier = 2\nbudget = 9\n[[auditors]]"


def open_round(study, number):
    own = study.site("aggregator")
    return wait_for(lambda: (now := own.status())["round"] == number and now)


def lose_the_aggregators_state(study):
    """The aggregator then runs under its present file, whatever the sites have seen before."""
    study.stop("aggregator")
    shutil.rmtree(study.folder / "aggregator.state")
    study.start("aggregator")


def test_a_site_joins_and_no_site_misses_a_round_or_a_sum(tmp_path, run, caplog):
    with Apart(tmp_path, rounds=4, holders="sites") as study:
        study.play(1, 1, 1)
        first, late = study.fingerprint, study.add_site(may_reveal_sums=True)
        coming = in_background(next, study.site(late).rounds())
        told = study.accept(run, "site-1")
        assert "site 'site-4' is added" in told
        assert "may_reveal_sums now names 'site-4'. Whoever has a sum" in told
        assert "It waits for: site-2, site-3." in run(f"status {COORDINATOR}")
        study.play_among(range(3), 1), study.restart("site-1"), study.play_among(range(3), 1)
        assert study.each(lambda site, _: site.sum(1, name="three"), range(3)) == [3] * 3
        assert (study.standing()["in_effect"], coming.done()) == (first, False)
        wait_for(lambda: "this party waits until the change" in caplog.text)
        for path in ("records/1", "models/3/0", "sums/1/result", "sums/records/1", "status"):
            with refused("pending"):
                study.site(late)._aggregator.link.call("GET", f"/v1/{path}")
        assert "not a member yet" in run("status site-4.toml -i site-4.key")
        training = [next(study.site(index).rounds()) for index in range(3)]
        assert "This version is in effect." in study.accept(run, "site-2", "site-3")
        training.append(coming.result(60))
        for current in training:
            study.hand_in(current, model(7, 5), degree=100)
        assert [study.ended(n)["reason"] for n in range(1, 6)] == [None] * 3 + [FILE_CHANGED, None]
        assert [site["outcome"] for site in study.ended(5)["sites"]] == ["selected"] * 4
        assert study.sum(2, 2, 2, 2) == [8] * 4
        assert study.site(late).status()["kept"] == [3, 5]
        assert run("verify site-2.toml -i site-2.key --earlier site-2.1.toml --json")["verified"]
    for name in ("site-2", "site-3"):
        assert (
            caplog.text.count(f"this party; to see what has changed, run `secagg accept {name}")
            == 1
        )


def test_nothing_is_accepted_without_the_prompt_or_the_fingerprint(tmp_path, run, monkeypatch):
    with Apart(tmp_path) as study:
        own, accept = study.copy("site-1"), "accept site-1.toml -i site-1.key"
        assert "is up to date" in run(accept)
        before = own.read_bytes()
        study.edit("[round]", '[round]\nmin_clients = 2\nbound = { "\\u009b2J" = 1 }')
        study.edit("Board", "B\u202eoard")
        told = run(accept, 2)
        assert "protection:\n  - min_clients goes from 3 to 2." in told
        assert f"Fingerprint: {study.fingerprint}" in told
        assert told.replace("\n", "").isprintable()
        assert run(f"{accept} --json", 2)["fingerprint"] == study.fingerprint
        run(f"{accept} --fingerprint {study.fingerprint_at('site-1')}", 3)
        shutil.copy(study.path, "mailed.toml")
        for command in ("status", "verify", "report -o report.html"):
            run(f"{command} mailed.toml -i site-1.key")
        assert "min_clients goes" in run("accept mailed.toml -i site-1.key", 2)
        assert CliRunner().invoke(app, accept.split(), input="y\n").exit_code == 2  # a pipe
        monkeypatch.setattr(
            changes, "sys", SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: 1))
        )
        assert CliRunner().invoke(app, accept.split(), input="\n").exit_code == 2
        assert (own.read_bytes(), "site-1" in study.standing()["awaited"]) == (before, True)
        assert CliRunner().invoke(app, accept.split(), input="y\n").exit_code == 0
        assert study.standing()["awaited"] == ["site-2", "site-3", "holder-1"]
        assert study.fingerprint_at("site-1") == study.fingerprint
        assert Path("site-1.1.toml").read_bytes() == before


def test_an_acceptance_counts_only_for_the_version_that_was_accepted(tmp_path, run):
    with Apart(tmp_path, rounds=2) as study:
        study.edit(*BOUND), study.accept(run, "site-1", "holder-1")
        accepted = study.fingerprint
        study.edit("bound = 30", "bound = 40"), study.edit("rounds = 2", "rounds = 1")
        assert study.standing()["awaited"] == [*study.sites, "holder-1"]
        with pytest.raises(RoundError, match="another fingerprint"):
            study.site(1)._aggregator.routes.accept_file(accepted)
        study.accept(run, "site-2", "site-3")
        assert study.standing()["awaited"] == ["site-1", "holder-1"]
        assert study.play(1, 1, 1)["outcome"] == "released"  # under the first version
        assert study.site(0).status()["phase"] == "finished"  # `rounds` waits for nobody


def test_an_acceptance_ends_when_its_change_is_withdrawn(tmp_path, run):
    with Apart(tmp_path) as study:
        study.edit(*BOUND), study.accept(run, "site-1")
        study.edit(*reversed(BOUND)), study.accept(run, "site-1"), study.edit(*BOUND)
        assert "site-1" in study.standing()["awaited"]


def test_a_newcomer_whose_copy_is_overtaken_by_a_second_change_waits(tmp_path, run, caplog):
    with Apart(tmp_path) as study:
        first = study.site(study.add_site())
        coming = in_background(next, first.rounds())
        wait_for(lambda: "waits until the change that adds it" in caplog.text)
        study.add_site(), study.accept(run, *study.sites[:3], "holder-1")
        wait_for(lambda: coming.done() or "keeps out of round" in caplog.text)
        study.accept(run, "site-4")
        assert len(coming.result(60)._joined.federation.sites) == 5


def test_a_site_whose_copy_lacks_an_auditor_goes_on_while_a_change_waits(tmp_path, run):
    own = (study := Apart(tmp_path, False)).copy("site-1")
    own.write_text(own.read_text().split("[[auditors]]")[0])
    with study:
        study.add_site(), study.accept(run, "site-1")
        assert study.site(0)._aggregator.files.versions()[0].roster == study.federation.roster[:3]
        assert study.each(lambda site, _: site.sum(1, name="total"), range(3)) == [3] * 3


def test_a_round_does_not_wait_for_a_removed_site_that_has_not_joined_it(tmp_path, run):
    with Apart(tmp_path, sites=4) as study:
        for index in range(3):
            assert next(study.site(index).rounds()).submit(model(3, 5), degree=1)
        run("remove federation.toml site-4"), study.accept(run, *study.sites[:3], "holder-1")
        record = study.ended(1)
        assert record["outcome"] == "released"
        assert record["sites"][3]["reason"] == "it has been removed from the federation"


def test_no_later_round_can_have_the_version_that_was_replaced(tmp_path, run):
    with Apart(tmp_path, min_clients=2) as study:
        study.site(0).status(), study.edit("min_clients = 2", "min_clients = 3")
        routes = study.services["aggregator"]._file_routes
        routes.status = lambda caller, real=routes.status: real(caller) | {"earlier_round": 50}
        study.accept(run, *study.sites, "holder-1"), study.site(0).status()
        study.restart("site-1")
        consent = study.site(0)._aggregator.files.consent
        assert consent.replaced(50).configuration.min_clients == 2
        next(study.site(0).rounds())
        assert consent.replaced(50) is None


def test_a_leaver_is_not_asked_and_is_shut_out_once_the_others_have_accepted(tmp_path, run):
    with Apart(tmp_path, sites=4, holders="sites") as study:
        leaver = study.site(3)
        study.opened(), run("remove federation.toml site-4")
        assert "removes this party" in run("accept site-4.toml -i site-4.key", 2)
        assert study.sum(2, 2, 2, 2) == [8] * 4
        study.accept(run, "site-1", "site-2", "site-3")
        assert [site["name"] for site in study.play_among(range(3), 1)["sites"]] == study.sites[:3]
        with refused("stranger"):
            leaver.status()


def test_only_the_coordinator_forces_and_a_stale_site_is_told_what_to_run(tmp_path, run, caplog):
    with Apart(tmp_path) as study:
        study.opened(), study.edit(*BOUND), study.accept(run, "site-1", "site-2", "holder-1")
        assert "only the coordinator" in run("force site-1.toml -i site-1.key", 2)
        with refused("policy", "only the aggregator's identity"):
            study.site(0)._aggregator.routes.force_file(study.fingerprint)
        assert "lacks the change" in run("force site-3.toml -i aggregator.key", 2)
        with mock.patch.object(study.services["aggregator"].rounds, "_tick"):  # round 1 lingers
            assert "until they run `secagg accept`: site-3." in run(f"force {COORDINATOR}")
            assert study.site(0).status()["round"] != 1  # so that no site begins an upload to it
        with refused("policy", "with `secagg accept`"):
            next(study.site(2).rounds())
        assert "to get that version, run `secagg accept site-3.toml -i KEY`" in caplog.text
        assert "is not the version in effect" in run("status site-3.toml -i site-3.key")
        study.accept(run, "site-3")
        assert study.play(1, 1, 1)["terms"]["limit"] == 30


def test_a_round_that_has_an_upload_ends_under_its_own_version(tmp_path, run):
    with Apart(tmp_path, rounds=2) as study:
        assert next(study.site(0).rounds()).submit(model(3, 5), degree=1)
        study.edit(*BOUND), study.accept(run, "site-1", "holder-1", "site-2", "site-3")
        np.savez("own.npz", **model(3, 5))
        for name in ("site-2", "site-3"):  # each has seen the change in effect before it joins
            assert run(f"submit {name}.toml own.npz -i {name}.key --degree 1 --json")["round"] == 1
        assert (study.ended(1)["outcome"], study.play(1, 1, 1)["terms"]["limit"]) == (
            "released",
            30,
        )


def test_a_copy_by_hand_accepts_and_the_update_in_hand_moves_to_the_new_round(tmp_path):
    with Study(tmp_path) as study:
        training = study.opened()
        study.edit("[round]", "[round]\nbound = { w = 30 }\nkinds = { w = 'running_mean' }")
        own = study.site("aggregator")._aggregator.routes
        study.site(1).status(), study.site(2).status()
        wait_for(lambda: own.file_status()["awaited"] == ["site-1"])
        rounds = study.services["aggregator"].rounds
        wait_for(lambda: rounds.state.name == "COLLECTING")
        for current in training:  # the first of these calls is the last acceptance
            assert current.submit(model(2, 5), degree=1)
        assert (study.ended(2)["outcome"], study.level()) == (
            "released",
            pytest.approx(2, abs=1e-3),
        )


@pytest.mark.parametrize("moment", ["reserve", "send_segment", "a restart"])
def test_a_change_just_before_an_upload_loses_no_update(tmp_path, moment):
    """With a bound, the round has no statements, so it has had nothing from any site."""

    def after_the_change(*arguments):
        setattr(routes, call, real)
        study.edit("bound = 30", "bound = 40"), study.force()
        if moment == "a restart":
            study.stop("aggregator"), study.start("aggregator")
        rounds = study.services["aggregator"].rounds
        if moment != "reserve":  # let it decide on the round
            with mock.patch.object(rounds, "_tick", wraps=rounds._tick) as tick:
                wait_for(lambda: rounds.rouse() or tick.call_count > 1)
        else:
            study.ended(1)
        return real(*arguments)

    with Study(tmp_path, bound=30) as study:
        training, routes = study.opened(), study.site(0)._aggregator.routes
        real = getattr(routes, call := "reserve" if moment == "reserve" else "send_segment")
        setattr(routes, call, after_the_change)
        assert [current.submit(model(2, 5), degree=1) for current in training] == [True] * 3
        record = study.ended(training[0].number)
        assert record["round"] == (2 if moment == "reserve" else 1)
        assert [site["outcome"] for site in record["sites"]] == ["selected"] * 3


def test_a_round_either_gives_way_or_is_reserved(tmp_path):
    with Study(tmp_path, bound=30) as study:
        open_round(study, 1)
        this, site = study.services["aggregator"].rounds.current, study.federation.roster[0]
        with refused("stranger"):
            this.reserve(study.identities["holder-1"].public)
        assert this.give_way(FILE_CHANGED)
        with refused("busy"):
            this.reserve(site)
        this.failure = None
        this.reserve(site)
        assert (this.give_way(FILE_CHANGED), this.failure) == (False, None)


@pytest.mark.parametrize("seen_in", ["the status", "a round"])
def test_a_party_that_has_seen_the_change_in_effect_never_goes_back(tmp_path, run, seen_in):
    with Apart(tmp_path) as study:
        new_key = study.identities["site-3"].public.hex(), Identity.generate().public.hex()
        open_round(study, 1), study.edit(*new_key), study.accept(run, "site-1", "holder-1")
        if seen_in == "a round":  # the status goes on to say that the change waits
            routes = study.services["aggregator"]._file_routes
            routes.status = mock.Mock(return_value=study.standing())
        run(f"force {COORDINATOR}"), open_round(study, 2)
        next(study.site(0).rounds()) if seen_in == "a round" else study.site(0).status()
        study.stop("holder-1"), study.edit(*reversed(new_key)), lose_the_aggregators_state(study)
        study.edit(*new_key)  # so it is a mere proposal again
        assert study.standing()["proposed"] == study.fingerprint_at("holder-1")
        worker, rounds = study.start("holder-1"), study.services["aggregator"].rounds
        wait_for(lambda: "'site-3'" in (worker.problem or "") or rounds.current)
        assert not rounds.current
        study.stop("holder-1"), shutil.copy("holder-1.1.toml", "holder-1.toml")
        study.start("holder-1"), open_round(study, 1), np.savez("own.npz", **model(1, 5))
        for seen in tmp_path.glob("site-1.state/*/seen"):  # the lost records would stop it too
            seen.unlink()
        assert "'site-3'" in run("submit site-1.toml own.npz -i site-1.key --degree 1", 3)


def test_a_sites_own_edit_holds_at_once(tmp_path):
    with Apart(tmp_path, min_clients=2) as study:
        study.site(0).status()
        own = study.copy("site-1")
        own.write_text(own.read_text().replace("min_clients = 2", "min_clients = 3"))
        study.restart("site-1")  # a running site would finish the open round under its old copy
        with refused("policy", "this party asks for 3"):
            next(study.site(0).rounds())


def test_a_site_that_has_accepted_privacy_sends_nothing_without_and_waits(tmp_path, run, caplog):
    with Apart(tmp_path) as study:
        open_round(study, 1), study.edit(*PRIVACY)
        assert "sends nothing until the change takes effect" in study.accept(run, "site-1")
        coming = in_background(next, study.site(0).rounds())
        wait_for(lambda: coming.done() or "keeps out of round 1" in caplog.text)
        assert study.site(0)._aggregator.files.versions() == [study.site(0)._file.latest]
        study.accept(run, "site-2", "site-3", "holder-1")
        assert coming.result(60)._joined.federation.configuration.privacy


def test_the_version_in_effect_and_the_acceptances_survive_a_kill(tmp_path, run):
    with Apart(tmp_path, False, start=()) as study:
        process, first = study.serve("aggregator"), study.fingerprint
        assert study.standing()["proposed"] is None
        study.edit(*BOUND), study.accept(run, "site-1", "holder-1")
        kill(process), study.start("aggregator")
        standing = study.standing()
        assert (standing["in_effect"], standing["awaited"]) == (first, ["site-2", "site-3"])
        study.accept(run, "site-2", "site-3"), study.stop("aggregator")
        second = study.fingerprint
        study.edit(*reversed(BOUND)), study.start("aggregator")
        assert (study.standing()["in_effect"], study.standing()["proposed"]) == (second, first)


def test_a_version_that_cannot_run_does_not_keep_the_aggregator_down(tmp_path, run):
    typo = "[round]", "[round]\nbound = { typo = 1 }"
    with Apart(tmp_path, start=()) as study:
        study.edit(*typo)
        with pytest.raises(UsageError, match="typo"):
            study.start("aggregator")
        study.edit(*reversed(typo)), study.start("aggregator")
        study.edit(*typo), run(f"force {COORDINATOR}"), study.stop("aggregator")
        study.edit(*reversed(typo)), study.start("aggregator")
        assert study.standing()["in_effect"] == study.fingerprint


def test_a_round_waits_for_its_first_site_and_lapses_without_blame(tmp_path, run):
    with Study(tmp_path, rounds=2, min_clients=2) as study:
        rounds = study.services["aggregator"].rounds
        assert open_round(study, 1)["joined"] is False
        current = rounds.current
        current._began, current.deadline = current._began - 7200, current.deadline - 7200
        assert open_round(study, 1)["awaited"] == study.sites
        next(study.site(0).rounds())
        assert open_round(study, 1)["joined"]
        assert 3000 < current.seconds_left(current.federation.roster[1]) <= 3600
        assert current.awaited == list(current.federation.roster)
        study.play(1, 1, 1), open_round(study, 2)
        rounds.current._since -= server_round.LONGEST_UNATTENDED
        rounds.rouse()
        assert study.ended(2)["reason"] == UNATTENDED
        assert open_round(study, 3)["awaited"] == study.sites
        assert (rounds.attendance.gone, rounds.history.checkpoint.failures) == (set(), 0)
        rounds.current.deadline, _ = time.monotonic(), run(f"pause {COORDINATOR}")
        assert study.ended(3)["reason"] == UNATTENDED  # a pause waits for one deadline only


def test_an_update_that_was_trained_before_a_restart_starts_the_deadline(tmp_path):
    with Study(tmp_path) as study:
        current = next(study.site(0).rounds())
        study.stop("aggregator"), study.start("aggregator")
        assert not open_round(study, 1)["joined"]
        assert current.submit(model(1, 5), degree=1)
        assert open_round(study, 1)["joined"]
        study.stop("aggregator"), study.start("aggregator")
        assert open_round(study, 1)["joined"]


@pytest.mark.parametrize("has_read_it", [False, True])
def test_a_sum_that_opens_as_a_change_takes_effect_costs_nothing(tmp_path, run, has_read_it):
    """The site's last status is from before that. Round 1 has begun without the site."""
    with Apart(tmp_path) as study:
        assert next(study.site(1).rounds()).submit(model(1, 5), degree=1)
        aggregator = study.site(0)._aggregator
        status, looks = aggregator.status, []
        stale, _ = status(), study.edit("[round]", "[round]\nmay_reveal = ['site-3']\nbound = 30")
        study.accept(run, "site-1")
        if has_read_it:
            status()
        study.accept(run, "site-2", "site-3", "holder-1")
        joined = summing._joined

        def noting(caller, *arguments):
            looks.append(caller is aggregator)
            return joined(caller, *arguments)

        aggregator.status = lambda *seen: status(*seen) if any(looks) else stale
        with mock.patch.object(summing, "_joined", noting):
            assert study.sum(1, 2, 3) == [6] * 3
        np.savez("own.npz", **model(1, 5))
        assert run("submit site-1.toml own.npz -i site-1.key --degree 1 --json")["round"] == 1
