"""SEAL's worker processes change where the work runs, and not its result."""

import multiprocessing
import sys

import numpy as np
import psutil
import pytest

import secagg
from secagg.ckks import engines, seal
from secagg.ckks.keys import SecretKey
from secagg.ckks.workers import Workers

pytestmark = pytest.mark.system


def seal_round_with_workers():
    """Returns the largest error, and how many encryptions this process made itself."""
    own, real = [], seal.encrypt_zeros
    values = np.linspace(-1, 1, 140_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engines, "_WORTH_A_WORKER", 4)
        patch.setattr(seal, "encrypt_zeros", lambda *arguments: own.append(1) or real(*arguments))
        result = secagg.aggregate([values, 3 * values], engine="seal", threads=2)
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
