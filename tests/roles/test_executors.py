"""An executor changes where the work runs, and not its result."""

import os
import signal
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Client, LocalCluster
from support import Parties

import secagg
from secagg import rules
from secagg.roles.aggregator.products import pair_products
from secagg.roles.aggregator.spool import Extent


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


@pytest.mark.parametrize("rule", [None, rules.MultiKrum(1)], ids=repr)
@pytest.mark.system
def test_a_dask_cluster_that_loses_a_worker_gives_the_same_result(cluster, tmp_path, rng, rule):
    updates = list(rng.normal(0, 0.01, (5, 300_000)) * np.arange(1, 6)[:, None])
    executor = Deadly(cluster.get_executor(pure=False), str(tmp_path / "killed"))
    spread = secagg.aggregate(updates, rule=rule, executor=executor, spool=tmp_path / "spool")
    alone = secagg.aggregate(updates, rule=rule, threads=1)
    assert (tmp_path / "killed").exists()
    assert spread.selected == alone.selected
    slack = spread.error_bound + alone.error_bound  # each round has noise of its own
    assert np.abs(spread.weights.unboxed() - alone.weights.unboxed()).max() <= slack
    for name, group in alone.groups.items():
        # A score S is two squared distances, each with noise of √8·σ times the distance. So two
        # rounds' scores differ by at most √2·√8·σ·√(2S) as a deviation, and eight are allowed.
        sigma = 2**10 * 64 / 2**36  # the largest norm is 27
        difference = np.abs(spread.groups[name].scores - group.scores)
        assert (difference <= 8 * 4 * sigma * np.sqrt(2 * group.scores)).all()


@pytest.mark.parametrize("rule", [None, rules.MultiKrum(1), rules.TrimmedMean(1)], ids=repr)
def test_threads_and_a_spool_give_the_plaintext_result(rng, tmp_path, rule):
    x = rng.normal(0, 0.01, (5, 300_000)) * np.arange(1, 6)[:, None]
    options = {"rule": rule, "min_clients": 1}
    with ThreadPoolExecutor(2) as executor:
        result = secagg.aggregate(list(x), spool=tmp_path, executor=executor, **options)
    exact = secagg.aggregate(list(x), plaintext=True, **options).weights.unboxed()
    assert np.abs(result.weights.unboxed() - exact).max() <= result.error_bound
    assert list(tmp_path.iterdir()) == []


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
    updates, executor = [np.full(5, value) for value in (1.0, 1.5, 2.0)], Inline(failures=1)
    parties = Parties(updates[0], rule=rules.NormClip(9), spool=tmp_path, executor=executor)
    with pytest.raises(OSError, match="cluster is gone"):
        parties.send(updates).finish()
    result = parties.finish()
    assert result.weights.unboxed() == pytest.approx([1.5] * 5, abs=result.error_bound)
    _, (products, [(stored, _)]), (_, summing) = executor.tasks
    assert (products.func, products.args) == (pair_products, (False,))
    assert {type(item) for item in (*stored, *summing.stored)} == {Extent}
