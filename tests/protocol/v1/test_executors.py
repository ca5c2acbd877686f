"""An executor changes where the work runs, and not its result."""

import os
import signal
from concurrent.futures import Executor, Future

import numpy as np
import pytest
from distributed import Client, LocalCluster
from support import Parties

import secagg
from secagg import rules
from secagg.roles.aggregator.spool import Extent
from secagg.protocol.v1.robust import query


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
@pytest.mark.system
def test_a_dask_cluster_gives_the_single_process_result(cluster, tmp_path, rng, rule, kill):
    updates = list(rng.normal(0, 0.01, (5, 700_000)) * np.arange(1, 6)[:, None])
    executor = cluster.get_executor(pure=False)
    executor = Deadly(executor, str(tmp_path / "killed")) if kill else executor
    spread = secagg.aggregate(updates, rule=rule, executor=executor, spool=tmp_path / "spool")
    alone = secagg.aggregate(updates, rule=rule, threads=1)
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
    _, (products, blocks), (_, summing) = executor.tasks
    assert products.func is query.pair_products
    assert [argument.tolist() for argument in products.args] == [[[0, 0], [1, 1]]]
    assert {type(item) for item in (*blocks[0], *summing.stored)} == {Extent}
