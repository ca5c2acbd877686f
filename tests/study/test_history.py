"""Past models, rollback and pause."""

import numpy as np
import pytest
from crashing import lines
from studying import COORDINATOR, Study
from support import HELPERS, model, refused
from trial import wait_for

from secagg import Identity
from secagg.errors import RoundError
from secagg.net.server.history import History
from secagg.net.server.request_queue import RequestQueue
from secagg.weights import Payload, Weights

pytestmark = pytest.mark.system


def stored_models(study):
    names = study.store._db.execute("SELECT DISTINCT name FROM items WHERE name LIKE 'models/%'")
    return sorted({int(name.split("/")[1]) for (name,) in names})


def test_past_models_are_kept_up_to_the_stated_number(tmp_path, run):
    with Study(tmp_path, rounds=3, top="keep_models = 2") as study:
        study.play(1, 1, 1)
        assert (study.level(0), study.level(1)) == pytest.approx((0, 1), abs=1e-5)
        study.store.put("models/0/model", Payload(Weights(model(7, 5))).to_segments())
        with refused("altered", "not the one on record"):
            study.level(0)
        assert "round 0's stored model is changed" in run(f"rollback {COORDINATOR} --to 0", 4)
        study.opened(), study.pass_the_deadline(2), study.ended(2)
        study.play(1, 1, 1), study.play(1, 1, 1)
        assert study.site(0).status()["kept"] == [1, 3, 4] == stored_models(study)
        assert "result of round 3" in run(
            "fetch federation.toml -i site-2.key --round 3 -o past.npz"
        )
        np.testing.assert_allclose(np.load("past.npz")["w"], 2, atol=1e-5)
        for number, why in ((0, "is no longer kept"), (2, "has left no"), (9, "has not ended")):
            told = run(f"fetch federation.toml -i site-2.key --round {number} -o no.npz", 4)
            assert "models of rounds 1, 3, 4" in told
            assert why in run(f"rollback {COORDINATOR} --to {number}", 4)
        assert "the current one" in run(f"rollback {COORDINATOR} --to 4", 4)


def test_a_site_is_served_only_the_models_since_it_joined(tmp_path, run):
    with Study(tmp_path, rounds=9, top="keep_models = 9") as study:
        study.play(1, 1, 1), study.send(2), study.level()
        study.site(1).fetch()  # the second endorsement
        late, _ = study.site(study.add_site()), study.force()  # round 2 has begun without it
        assert (late.status()["kept"], late.fetch()["w"][0]) == ([1], pytest.approx(1, abs=1e-4))
        assert run("verify federation.toml -i site-4.key --json")["models"] == [1]
        study.submit("site-2", model(2, 5)), study.submit("site-3", model(2, 5))
        study.ended(2), study.play(1, 1, 1, 1)
        study.stop("aggregator"), study.start("aggregator")
        assert (late.status()["kept"], study.site(0).status()["kept"]) == ([2, 3], [0, 1, 2, 3])
        assert late.fetch(2)["w"][0] == pytest.approx(2, abs=1e-4)
        for number in (0, 1):
            with pytest.raises(RoundError, match=r"before this site joined.*round 2's on"):
                late.fetch(number)
        live = "verify federation.toml -i site-4.key --export late.zip --json"
        bundled = "verify federation.toml --bundle late.zip --json"
        assert run(live)["models"] == run(bundled)["models"] == [2, 3]
        study.store.put("models/2/model", [])
        withheld = [{"round": 2, "text": "its model is missing"}]
        assert run(live, 3)["faults"] == run(bundled, 3)["faults"] == withheld

        study.edit('"site-1"', '"North"')
        study.edit(
            study.identities["site-2"].public.hex(), (new := Identity.generate()).public.hex()
        )
        new.save(tmp_path / "new.key")
        study.identities["new"] = new
        wait_for(lambda: study.site("aggregator").status()["round"] == 4)
        study.force(), study.ended(4), study.pass_the_deadline(5), study.ended(5)
        assert study.site(0).status()["kept"] == study.site("new").status()["kept"] == [0, 1, 2, 3]


def test_a_site_that_joins_after_a_rollback_gets_no_undone_model(tmp_path, run):
    with Study(tmp_path, top="keep_models = 2") as study:
        study.play(1, 1, 1), run(f"pause {COORDINATOR}"), run(f"rollback {COORDINATOR} --to 0")
        late, _ = study.site(study.add_site()), study.force()
        run(f"resume {COORDINATOR}"), study.play(1, 1, 1, 1)
        assert late.status()["kept"] == [2, 3]
        study.stop("aggregator"), study.start("aggregator")  # which reads only the recent records
        assert (late.status()["kept"], study.site(0).status()["kept"]) == ([2, 3], [1, 2, 3])


def test_connected_sites_follow_a_rollback_and_the_numbers_go_on(tmp_path, run, caplog):
    with Study(tmp_path, rounds=3) as study:
        study.play(1, 1, 1), study.play(30, 30, 30)
        states = [{}, {}, {}]
        loops = [study.site(index).rounds(state) for index, state in enumerate(states)]
        early, late, _ = map(next, loops)
        assert early.submit(states[0], degree=100)
        assert "pass the aggregator's key" in run(
            "rollback federation.toml -i site-1.key --to 1", 2
        )
        for order in ("rollback/1/x", "pause/1"):
            with refused("policy", "only the aggregator's"):
                study.site(0)._aggregator.link.call("POST", f"/v1/orders/{order}")
        assert run(f"rollback {COORDINATOR} --to 1 --json") == {
            "round": 3,
            "restored": 1,
            "released": 1,
        }
        assert not late.submit(states[1], degree=100)
        assert "the current one" in run(f"rollback {COORDINATOR} --to 1", 4)
        stale = "submit federation.toml model.safetensors -i site-3.key --degree 100"
        assert "may rest on an undone one" in run(stale, 4)
        for number in (4, 5):
            for loop, state in zip(loops, states, strict=True):
                assert (current := next(loop)).number == number
                assert current.submit({"w": state["w"] + 1}, degree=100)
        assert [next(loop, None) for loop in loops] == [None] * 3
        assert [state["w"][0] for state in states] == pytest.approx([3] * 3, abs=1e-4)
        assert "round 3 has gone back to round 1's model" in caplog.text
        first, _, third, *_ = study.site(0).records()
        assert (third["outcome"], third["restored"], third["model"]) == (
            "rolled back",
            1,
            first["model"],
        )
        assert [site["outcome"] for site in third["sites"]] == ["sent", "absent", "absent"]

        assert "Round 6 has gone back to the first model" in run(f"rollback {COORDINATOR} --to 0")
        assert (study.opened()[0].number, study.level()) == (7, 0)  # it had finished
        assert run(f"verify {COORDINATOR} --json")["verified"]


def test_a_rollback_waits_for_a_result_that_is_in_and_keeps_its_model(tmp_path, monkeypatch):
    real = RequestQueue.evaluate

    def evaluate(*arguments):
        call = study.site("aggregator")._aggregator.link.call
        call("POST", "/v1/orders/rollback/0/a"), call("POST", "/v1/orders/rollback/0/a")
        with pytest.raises(RoundError, match="under way"):
            call("POST", "/v1/orders/rollback/0/b")
        return real(*arguments)

    with Study(tmp_path, rounds=2, top="keep_models = 1") as study:
        study.play(1, 1, 1)
        monkeypatch.setattr(RequestQueue, "evaluate", evaluate)
        assert study.play(1, 1, 1, metrics=[{"loss": 3}] * 3)["metrics"] == {"loss": 3}
        assert (study.ended(3)["restored"], study.level(), stored_models(study)) == (0, 0, [2, 3])


def test_a_result_that_a_crash_has_left_off_the_record_is_not_lost_to_a_rollback(
    tmp_path, monkeypatch
):
    real = History.stepped

    def crash(history, *arguments):
        monkeypatch.setattr(History, "stepped", real)
        history.order_rollback(0, "a")
        raise OSError("a crash")

    with Study(tmp_path, rounds=2) as study:
        study.play(1, 1, 1)
        monkeypatch.setattr(History, "stepped", crash)
        assert (study.play(1, 1, 1)["outcome"], study.ended(3)["restored"]) == ("released", 0)


def test_a_rollback_shuts_out_late_metrics_and_a_site_that_was_away_hears_of_it(
    tmp_path, run, caplog
):
    with Study(tmp_path, rounds=9) as study:
        study.play(1, 1, 1)
        message = study.opened()[0]._joined.client.metrics_message({"loss": 1}, 1)
        metrics = study.services["aggregator"].rounds.current.metrics
        run(f"rollback {COORDINATOR} --to 0")
        with pytest.raises(RoundError, match="no more"):
            metrics.receive(message, study.identities["site-1"].public)
        study.pass_the_deadline(3), study.ended(3)
        assert next(study.site(0).rounds()).number == 4
        assert "round 2 has gone back to round 0's model" in caplog.text


def test_a_pause_lets_the_open_round_end_and_outlasts_a_restart(tmp_path, run):
    with Study(tmp_path, rounds=2, start=["aggregator"]) as study:
        assert "`secagg resume`. Results so far: 0" in run(f"pause {COORDINATOR}")
        assert study.level() == 0  # no round has opened, so the checkpoint vouches for this model
        study.start("holder-1"), run(f"resume {COORDINATOR}")
        study.opened()
        assert "pauses after it" in run(f"pause {COORDINATOR}")
        study.play(1, 1, 1)
        study.stop("aggregator"), study.start("aggregator")
        told = run("submit federation.toml model.safetensors -i site-1.key --degree 1", 4)
        assert "`secagg resume`. Results so far: 1" in told
        assert study.level() == pytest.approx(1, abs=1e-4)
        assert "Round 2 is open" in run(f"resume {COORDINATOR}")


MOMENTS = ["before step", "after step", "before checkpoint", "after commit"]
ROLLBACK = [
    "before order",
    "before checkpoint",
    "after order",
    "after restore",
    "before checkpoint",
    "after commit",
]


@pytest.mark.long
def test_kill_9_in_an_optimisers_step_or_a_rollback_loses_nothing(tmp_path, run):
    """Every round moves the model by 1, so with a momentum of a half, its state shows."""
    options = {"rounds": 9, "server_optimiser": "momentum(beta=0.5)", "start": ["holder-1"]}
    with Study(tmp_path, **options) as study:
        study.serve("aggregator", launcher=[HELPERS / "crashing.py"])
        plan, deaths = tmp_path / "aggregator.plan", tmp_path / "aggregator.deaths"
        study.play(1, 1, 1)
        plan.write_text("\n".join(MOMENTS))
        assert study.play(1, 1, 1, metrics=[{"loss": 2}] * 3)["metrics"] == {"loss": 2}
        assert (lines(deaths), study.level()) == (MOMENTS, pytest.approx(2.5, abs=1e-4))
        study.play(9, 9, 9), study.opened()
        plan.write_text("\n".join(MOMENTS + ROLLBACK))
        assert run(f"rollback {COORDINATOR} --to 2 --json")["round"] == 4
        wait_for(lambda: lines(deaths) == MOMENTS + ROLLBACK)
        assert study.play(1, 1, 1)["round"] == 5  # the order came twice, and counts once
        assert study.level() == pytest.approx(4.25, abs=1e-4)
        verdict = run(f"verify {COORDINATOR} --json")
        assert (verdict["confirmed"], verdict["models"]) == ([1, 2, 3, 5], list(range(6)))
