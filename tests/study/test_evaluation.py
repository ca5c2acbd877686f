"""Metrics in a federation."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from starlette.requests import Request
from studying import Study
from support import model, refused
from trial import wait_for

from secagg.errors import RoundError, UsageError
from secagg.net.server.request_queue import RequestQueue
from secagg.protocol.messages.metrics import MetricsMessage
from secagg.report import findings
from secagg.roles import ClientRole, KeyHolderRole

pytestmark = pytest.mark.system
LOSSES = [{"loss": 0.25}, {"loss": 0.5}, {"loss": 1.0}]


def scraped(study, name):
    return study.site(name)._aggregator.link.call("GET", "/metrics").decode()


def test_the_weighted_mean_reaches_the_records_the_status_and_prometheus(tmp_path, run):
    with Study(tmp_path, rounds=2, min_clients=2) as study:
        own = [{"loss": 0.3, "mine": 0.1234567}, {"loss": 0.7}, {"loss": np.float32(1.5)}]
        study.play(1, 2, 3, metrics=own, degrees=[600, 100, 300])
        [record] = study.site(1).records()
        assert record["metrics"] == {"loss": pytest.approx(0.7, abs=1e-3)}
        assert (record["metric_sites"], "'mine'" in record["metrics_note"]) == ({"loss": 3}, True)
        assert re.search(r"loss +0.7\d* +3", run("status federation.toml -i site-2.key"))
        study.stop("aggregator")
        line, unsigned = 'secagg_metric{name="loss"} 0.', Request({"type": "http"})
        assert (
            line.encode() in asyncio.run(study.start("aggregator").health._metrics(unsigned)).body
        )
        assert line in scraped(study, 0)
        assert line not in scraped(study, "holder-1")
        assert not {"metrics", "change"} & study.site("holder-1").records()[0].keys()

        np.savez("mine.npz", **model(3, 5))
        send = "submit federation.toml mine.npz --degree 10 --metric loss={} -i site-{}.key"
        assert "a --metric is left out" in run(send.format("1 --metric loss=7 --metric 0.3", 1))
        run(send.format("2e0", 2)), run(send.format("", 3))
        record = study.ended(2)
        assert (record["metrics"], record["metric_sites"]) == ({"loss": 1.5}, {"loss": 2})
        assert study.level() == pytest.approx(3, abs=1e-5)


def test_bad_metrics_cost_nothing_else(tmp_path, monkeypatch, caplog):
    with Study(tmp_path, rounds=5) as study:
        record = study.play(1, 1, 1, metrics=[{"loss": np.nan}, "0.3", {"loss": 0.5}])
        assert "only 1 of the sites sent any" in record["metrics_note"]
        assert "the metric 'loss' is left out" in caplog.text
        real = ClientRole.metrics_message

        def out_of_range(client, metrics, degree):
            opening, metrics = client.announcement.opening, metrics | {"loss": 1e40}
            return MetricsMessage.signed_by(client._identity, opening, metrics, degree)

        monkeypatch.setattr(ClientRole, "metrics_message", out_of_range)
        record = study.play(1, 1, 1, metrics=[{"fine": 1}] * 3)
        assert (record["metrics"], "garbage for 'loss'" in record["metrics_note"]) == (
            {"fine": 1},
            True,
        )
        monkeypatch.setattr(ClientRole, "metrics_message", lambda *_: b"junk")
        assert study.play(1, 1, 1, metrics=LOSSES)["metrics"] == {}
        assert "goes without this site's metrics" in caplog.text
        monkeypatch.setattr(ClientRole, "metrics_message", real)
        monkeypatch.setattr(KeyHolderRole, "answer_metrics", lambda *_: [b"junk"])
        assert "lack key holder 'holder-1'" in study.play(1, 1, 1, metrics=LOSSES)["metrics_note"]
        assert study.level() == pytest.approx(4, abs=1e-4)


def test_a_metric_that_one_site_dominates_has_no_mean(tmp_path):
    with Study(tmp_path, holders=3, rule="geometric-median") as study:
        record = study.play(1, 2, 3, metrics=LOSSES, degrees=[50000, 400, 300])
        assert (record["outcome"], record["metrics"]) == ("released", {})
        assert "'loss', or one site's sample count dominates" in record["metrics_note"]


def test_under_a_robust_rule_the_selected_count_by_their_samples(tmp_path):
    with Study(tmp_path, sites=6, holders=3, min_clients=3, rule="multi-krum(f=1)") as study:
        own = [{"loss": loss} for loss in (1, 2, 3, 1e9, 0, 0)]
        record = study.play(
            1, 1.1, 1.2, 1.3, -9, 1.15, metrics=own, degrees=[1, 2, 5, "many", 100, 0]
        )
        assert [site["outcome"] for site in record["sites"]] == ["selected"] * 4 + [
            "outvoted",
            "rejected",
        ]
        assert record["metrics"] == {"loss": 2.5}
        assert study.level() == pytest.approx(1.15, abs=1e-4)
        assert record["sites"][5]["reason"] == "its degree is 0, so it is left out"
        [note] = findings.notes([record], set(), {})
        assert "site-3 dominates the metrics: it has up to 62%" in note
        assert findings.notes(study.site(0).records(), set(), {}) == []


def test_the_means_outlast_a_dead_key_holder_and_a_restart(tmp_path, monkeypatch):
    real, tries = RequestQueue.evaluate, []

    def evaluate(queue, exchange_for):
        if not tries:  # it has had the panel's answers, and dies before the record
            tries.append(real(queue, exchange_for))
            latest = max(queue._seen, key=queue._seen.get)
            study.stop(study.holders[study.federation.committee.members.index(latest)])
            raise OSError("a crash")
        with pytest.raises(RoundError, match="no more metrics"):
            late.routes.send_metrics(1, message)
        return real(queue, exchange_for)

    monkeypatch.setattr(RequestQueue, "evaluate", evaluate)
    with Study(tmp_path, holders=4, grace=1) as study:
        late, message = (
            study.site(0)._aggregator,
            study.opened()[0]._joined.client.metrics_message({"loss": 9}, 1),
        )
        means = study.play(1, 2, 3, metrics=LOSSES)["metrics"]
        assert means == tries[0].values == {"loss": pytest.approx(7 / 12, abs=1e-3)}


def test_the_last_model_is_evaluated_once(tmp_path, run, caplog):
    with (
        Study(tmp_path, holders="sites", start=["aggregator"], min_clients=2, deadline=40) as study,
        ThreadPoolExecutor() as pool,
    ):
        sites = [study.site(index) for index in range(3)]
        with pytest.raises(RoundError, match="once the federation has finished"):
            sites[0].evaluate(LOSSES[0], degree=1)
        study.play(1, 2, 3)
        sites[0]._aggregator.wait(lambda now: now["phase"] == "finished")
        with pytest.raises(RoundError, match="is round 1's, not 0's"):
            sites[0].evaluate(LOSSES[0], degree=1)
        assert [site.fetch()["w"][0] for site in sites] == pytest.approx([2] * 3, abs=1e-4)

        alone = pool.submit(sites[0].evaluate, LOSSES[0], degree=1)
        wait_for(lambda: (sites[1].status()["evaluation"] or {}).get("sent"))
        assert list(sites[1].rounds()) == []  # for a slower site, the federation has finished
        with pytest.raises(RoundError, match="takes no update"):
            sites[1]._aggregator.routes.send_segment(2, b"")
        with pytest.raises(UsageError, match="pass degree="):
            sites[1].evaluate(LOSSES[1])
        study.edit("rounds = 1", "rounds = 2")  # for which the evaluation ends
        with pytest.raises(RoundError, match="failed: only 1 of the sites"):
            alone.result()
        study.opened(), study.edit("rounds = 2", "rounds = 1"), study.pass_the_deadline(3)
        sites[0]._aggregator.wait(lambda now: now["phase"] == "finished")

        calls = [pool.submit(sites[s].evaluate, LOSSES[s], degree=d) for s, d in ((0, 300), (2, 0))]
        wait_for(lambda: (sites[1].status()["evaluation"] or {}).get("sent"))
        run("pause federation.toml -i aggregator.key")  # the evaluation ends first
        study.stop("aggregator"), study.start("aggregator")
        line = (
            "evaluate federation.toml -i site-2.key --metric loss={} --degree 100 --round 1 --json"
        )
        means = run(line.format(0.5))["metrics"]
        assert means == {"loss": pytest.approx(0.3125, abs=1e-3)}
        assert [call.result() for call in calls] == [means] * 2
        assert "evaluated the model without these numbers" in caplog.text
        assert "nothing is sent" in run(line.format("0,3"), 2)["error"]
        assert sites[0].evaluate({"auc": 1}, degree=1) == means
        assert "no mean of 'auc': a model is evaluated once" in caplog.text
        assert run(line.format(9))["metrics"] == means
        assert [r["outcome"] for r in sites[0].records()] == [
            "released",
            "failed",
            "failed",
            "evaluated",
        ]
        assert run("verify federation.toml -i site-1.key --json")["verified"]
        with refused("policy", "only a site"):
            study.site("aggregator")._aggregator.routes.request_evaluation()
