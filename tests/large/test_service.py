"""What the parties of a federation hold at one time, in memory and on the aggregator's disk."""

import shutil
import sqlite3
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from studying import Study
from support import FIXTURES, model

from secagg.encoding.assembly import Assembly
from secagg.errors import RoundError, StorageError, UsageError
from secagg.net.server.history import History
from secagg.net.site.lineage import Lineage

pytestmark = pytest.mark.system


def train(study, size):
    """Run all the rounds. Site i adds i to each value, so a round adds 1."""

    def site(index):
        own, rounds = model(0, size), []
        for current in study.site(index).rounds(own):
            own["w"] += index
            assert current.submit(own, degree=100)
            rounds.append(current)
        return own, rounds

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(site, range(3)))


def test_a_site_writes_each_model_over_the_one_before(tmp_path, monkeypatch):
    firsts, overwrote = {}, []

    def watched(self, *arguments, real=Lineage.advance, **options):
        buffer = (fetched := real(self, *arguments, **options)).model._flat().buffer
        overwrote.append(np.shares_memory(buffer, firsts.setdefault(self, buffer)))
        return fetched

    monkeypatch.setattr(Lineage, "advance", watched)
    with Study(tmp_path, model(0, 300), rounds=2) as study:
        (own, (first, second)), *_ = train(study, size=300)
        assert overwrote == [True] * 9
        assert own["w"] == pytest.approx(2)
        assert (first.seconds_left, first.submit(own, degree=1)) == (0, False)
        assert second.weights["w"] == pytest.approx(1)  # it is fetched again
    with pytest.raises(UsageError, match=r"read round\.weights in the loop"):
        first.weights  # noqa: B018


def test_a_round_that_fails_halfway_through_its_result_leaves_the_model(tmp_path, monkeypatch):

    def failing(*arguments, real=Assembly.error_bound):
        if threading.current_thread() is threading.main_thread():  # a site, and not the aggregator
            return real(*arguments)
        monkeypatch.undo()
        raise RoundError("the last piece is garbage")

    with Study(tmp_path, model(1, 300), rounds=2) as study:
        history = study.services["aggregator"].rounds.history
        memory = weakref.ref(history._model._flat().buffer)
        assert study.play(1, 1, 1)["change"]["norm"] == pytest.approx(300**0.5)
        assert np.shares_memory(history._model["w"], memory())
        monkeypatch.setattr(Assembly, "error_bound", failing)
        assert study.play(1, 1, 1)["outcome"] == "failed"
        assert study.play(2, 2, 2)["outcome"] == "released"
        assert study.level() == pytest.approx(4)


def disk_use(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))


@pytest.mark.parametrize(
    ("rounds", "size", "options"),
    [
        (3, 300_000, {}),
        pytest.param(20, 3_000_000, {}, marks=pytest.mark.long),
        pytest.param(20, 1_000_000, {"rule": "geometric-median"}, marks=pytest.mark.long),
        pytest.param(20, 1_000_000, {"server_optimiser": "adam"}, marks=pytest.mark.long),
    ],
)
def test_the_disk_that_check_names_is_enough(tmp_path, monkeypatch, run, rounds, size, options):
    """The most is in use as a result is committed, since SQLite's journal is there too."""
    used, save = [], History._save

    def measured(self, checkpoint):
        save(self, checkpoint)
        self._store.delete("open/")
        pages = self._store._db.execute("PRAGMA page_count").fetchone()[0] * 2**16
        folder = self._store.folder
        used.append(disk_use(folder) - (folder / "state.sqlite").stat().st_blocks * 512 + pages)

    monkeypatch.setattr(History, "_save", measured)
    monkeypatch.setattr("secagg.federation.needs._SLACK", 0)  # so that a small model shows a fault
    monkeypatch.setattr("secagg.federation.needs._OPEN", 2**17)
    monkeypatch.setattr("secagg.federation.needs._ROUNDS", 0)
    with Study(tmp_path, model(0, size), rounds=rounds, top="keep_models = 1", **options) as study:
        needed = run("check federation.toml --json")["needs"]["aggregator"]["disk"]
        train(study, size=size)
    assert len(used) == rounds + 1
    assert 0.4 * needed < max(used) <= needed


def test_check_says_what_each_party_needs(tmp_path, run):
    def needs(name, dtype, **options):
        (tmp_path / name).mkdir()
        Study(tmp_path / name, {"w": np.zeros(10**6, dtype)}, **options)
        return run(f"check {name}/federation.toml --json")["needs"]

    single, double = needs("single", "f4"), needs("double", "f8")
    grown = {party: double[party]["memory"] - single[party]["memory"] for party in single}
    assert grown == pytest.approx(
        {"aggregator": 4e6, "site": 4e6, "reader": 4e6, "key_holder": 0}, abs=5e5
    )
    adam = needs("adam", "f4", server_optimiser="adam")["aggregator"]
    assert adam["memory"] - single["aggregator"]["memory"] == 3 * 4e6
    assert "The aggregator needs" in run("check single/federation.toml")


def without_rows(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM items WHERE name != 'owner'")


def test_the_aggregator_refuses_a_database_that_has_lost_its_rounds(tmp_path):
    folder = tmp_path / "aggregator.state"
    path, early, latest = folder / "state.sqlite", tmp_path / "early", tmp_path / "latest"
    with Study(tmp_path, rounds=2) as study:
        with study.store.lock:
            shutil.copy(path, early)
        study.play(1, 1, 1)
        study.stop("aggregator")
        shutil.copy(path, latest)
        for damage, words in [
            (lambda: without_rows(path), "is missing or empty"),
            (lambda: path.write_bytes(b""), "is missing or empty"),
            (path.unlink, "is missing or empty"),
            (lambda: shutil.copy(early, path), "has gone back to round 1"),
        ]:
            damage()
            with pytest.raises(StorageError, match=f"{words}, but .* had reached round 2"):
                study.start("aggregator")
        shutil.copy(latest, path)
        (folder / "progress.json").write_text("damaged")  # the signed store counts
        study.start("aggregator")
        assert study.play(1, 1, 1)["round"] == 2
    assert (folder / "progress.json").read_bytes() == (FIXTURES / "progress-v1.json").read_bytes()
