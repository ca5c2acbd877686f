"""Threads, worker processes and executors change where the work runs, and not its result."""

import multiprocessing
import os
import signal
import sys
import tracemalloc
from concurrent.futures import Executor, Future

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from support import Parties

import secagg
from secagg import Weights, rules
from secagg.ckks import engines, seal
from secagg.ckks.keys import SecretKey
from secagg.ckks.workers import Workers
from secagg.roles import measuring
from secagg.roles.spool import Extent


@pytest.fixture(scope="module")
def cluster():
    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, processes=True, host="127.0.0.1", **loopback
        ) as local,
        Client(local) as client,
    ):
        yield client


def die_once(marker, function, argument):
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return function(argument)
    os.kill(os.getpid(), signal.SIGKILL)


class Deadly(Executor):
    """The worker that takes the second task is killed."""

    def __init__(self, executor, marker):
        self.executor, self.marker, self.tasks = executor, marker, []

    def submit(self, function, argument):
        self.tasks.append(argument)
        if len(self.tasks) == 2:
            return self.executor.submit(die_once, self.marker, function, argument)
        return self.executor.submit(function, argument)


@pytest.mark.parametrize("kill", [False, True])
@pytest.mark.parametrize("rule", [None, rules.MultiKrum(1)], ids=repr)
def test_a_dask_cluster_gives_the_single_process_result(cluster, tmp_path, rng, rule, kill):
    updates = list(rng.normal(0, 0.01, (5, 700_000)) * np.arange(1, 6)[:, None])
    executor = cluster.get_executor(pure=False)
    executor = Deadly(executor, str(tmp_path / "killed")) if kill else executor
    spread = secagg.aggregate(
        updates, rule=rule, engine="native", executor=executor, spool=tmp_path / "spool"
    )
    alone = secagg.aggregate(updates, rule=rule, engine="native", threads=1)
    assert (tmp_path / "killed").exists() == kill
    assert spread.selected == alone.selected
    # A plain round is exact. A robust one has fresh noise each time.
    slack = 0 if rule is None else spread.error_bound + alone.error_bound
    assert np.abs(spread.weights.unboxed() - alone.weights.unboxed()).max() <= slack
    for name, group in alone.groups.items():
        np.testing.assert_allclose(spread.groups[name].scores, group.scores, rtol=1e-6)


class Inline(Executor):
    """Runs each task at once. The first `failures` fail."""

    def __init__(self, failures=0):
        self.failures, self.tasks = failures, []

    def submit(self, function, argument):
        self.tasks.append((function, argument))
        future = Future()
        if len(self.tasks) <= self.failures:
            future.set_exception(OSError("the cluster is gone"))
        else:
            future.set_result(function(argument))
        return future


def test_an_executor_gets_only_places_in_the_spool_and_may_fail(tmp_path):
    updates, executor = [np.full(5, value) for value in (1.0, 2.0)], Inline(failures=1)
    parties = Parties(updates[0], 2, rule=rules.NormClip(9), spool=tmp_path, executor=executor)
    with pytest.raises(OSError, match="cluster is gone"):
        parties.send(updates).finish()
    assert parties.finish().weights.unboxed() == pytest.approx([1.5] * 5, abs=2e-5)
    _, (products, segments), (_, summing) = executor.tasks
    assert products.func is measuring.pair_products
    assert [argument.tolist() for argument in products.args] == [[[0, 0], [1, 1]]]
    assert {type(item) for item in (*segments[0], *summing.stored)} == {Extent}


@pytest.mark.parametrize("rule", [None, rules.NormClip()], ids=repr)
def test_with_a_spool_no_party_holds_a_whole_upload(tmp_path, rule):
    update = Weights(np.zeros(6_000_000, np.float16))
    parties = Parties(update, 2, rule=rule, spool=tmp_path, threads=1)
    next(parties.client(0, threads=1).upload(update))  # so that compiling is not measured
    tracemalloc.start()
    try:
        for index in range(2):
            parties.deliver(parties.client(index, threads=1).upload(update))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < parties.aggregator._intake.uploads[0].size / 3


def seal_round_with_workers():
    """Returns the largest error, and how many encryptions this process made itself."""
    own, real = [], seal.encrypt_zeros
    values = np.linspace(-1, 1, 140_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engines, "_WORTH_A_WORKER", 4)
        patch.setattr(seal, "encrypt_zeros", lambda *arguments: own.append(1) or real(*arguments))
        result = secagg.aggregate([values, 3 * values], threads=2)
    return np.abs(result.weights.unboxed() - 2 * values).max(), len(own)


def test_seal_workers_run_inside_a_daemon_process():
    with multiprocessing.get_context("spawn").Pool(1) as daemons:
        error, own = daemons.apply(seal_round_with_workers)
    assert error < 1e-6
    assert own == 0


def test_seal_workers_are_gone_after_the_round():
    before = set(psutil.Process().children())
    assert seal_round_with_workers()[1] == 0
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("python", ["/nonexistent", "/bin/echo", "/bin/false"])
def test_without_working_workers_seal_runs_in_the_process(monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    error, own = seal_round_with_workers()
    assert error < 1e-6
    assert own == 4


def test_workers_do_not_repeat_each_other_and_a_dead_one_gives_nothing():
    workers = Workers(SecretKey.generate().make_public().residues, 2)
    first, second = (workers.encrypt_zeros(1, 2) for _ in range(2))
    assert (first != second).mean() > 0.99
    workers.processes[0].kill()
    workers.processes[0].wait()
    assert [workers.encrypt_zeros(1, 2) is None for _ in range(4)] == [True, False, True, False]
