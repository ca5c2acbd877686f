"""Uploads on disk."""

import multiprocessing
import stat
import tracemalloc

import numpy as np
import pytest
from support import Parties, mean_of, model

from secagg import Weights, rules
from secagg.errors import StorageError
from secagg.roles.aggregator import spool


def test_a_full_disk_is_a_clear_error_that_loses_nothing(tmp_path):
    parties = Parties(model(0), min_clients=2, spool=tmp_path)
    parties.ready([model(1), model(2)]).send([model(1)])
    [folder] = tmp_path.iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    segments = parties.upload(1, model(2))
    (folder / "1-0").symlink_to("/dev/full")
    with pytest.raises(StorageError, match=r"No space left.*send this one again"):
        parties.deliver(segments)
    (folder / "1-0").unlink()
    assert parties.deliver(segments) == [False, True]
    assert mean_of(parties) == 1.5
    assert not folder.exists()


@pytest.mark.parametrize("rule", [None, rules.NormClip()], ids=repr)
@pytest.mark.slow
def test_with_a_spool_no_party_holds_a_whole_upload(tmp_path, rule):
    update = Weights(np.ones(6_000_000, np.float16))
    parties = Parties(update, rule=rule, spool=tmp_path, threads=1).ready([update] * 3)
    client, ranges = parties.stated[0], parties.aggregator.ranges
    next(client.upload(update, ranges=ranges))  # so that compiling is not measured
    tracemalloc.start()
    try:
        parties.deliver(client.upload(update, ranges=ranges))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < parties.aggregator._role._uploads.intake.uploads[0].size / 3


@pytest.mark.slow
@pytest.mark.long
def test_an_upload_above_2_gb_travels_in_segments(tmp_path):
    update = Weights(np.resize(np.arange(251, dtype=np.uint8), 162_000_000))
    parties = Parties(update, 1, max_degree=2**30, min_clients=1, spool=tmp_path)
    parties.ready([update], [3])
    for segment in parties.stated[0].upload(update, degree=3, ranges=parties.aggregator.ranges):
        assert len(segment) <= 4 * 2**20
        parties.aggregator.receive(segment)
    result = parties.finish()
    assert result.upload_bytes > 2**31
    assert result.weights == update
    assert not list(tmp_path.iterdir())


def test_a_spooled_upload_that_is_cut_short_is_an_error(tmp_path):
    (tmp_path / "short").write_bytes(bytes(8))
    with pytest.raises(StorageError, match="too short"):
        list(spool.loaded([spool.Extent(tmp_path / "short", 0, 2)]))


def test_a_replaced_upload_leaves_the_spool(tmp_path):
    parties = Parties([0.0], spool=tmp_path)
    for attempt in (0, 1):
        parties.deliver(parties.upload(0, [1.0], attempt=attempt)[:1])
    [kept] = tmp_path.glob("*/*")
    assert (kept.name, stat.S_IMODE(kept.stat().st_mode)) == ("0-1", 0o600)


def test_the_statements_leave_the_spool_once_the_ranges_are_set(tmp_path):
    parties = Parties(model(0, 300), spool=tmp_path).state([model(1, 300)] * 3)
    assert len(list(tmp_path.glob("*/*"))) == 3
    parties.settle()
    assert not list(tmp_path.glob("*/*"))


def test_a_round_waits_for_a_spool_that_cannot_be_read(tmp_path):
    parties = Parties(model(0, 3), spool=tmp_path / "spool").send([model(1.5, 3)] * 3)
    parties.handed_over()
    (tmp_path / "spool").rename(tmp_path / "away")
    with pytest.raises(StorageError, match="cannot read the spooled upload"):
        parties.finish()
    (tmp_path / "away").rename(tmp_path / "spool")
    assert mean_of(parties) == 1.5


def test_a_round_can_be_aborted_whatever_has_become_of_its_spool(tmp_path):
    parties = Parties(model(0, 3), spool=tmp_path / "spool").send([model(1.5, 3)] * 3)
    (tmp_path / "spool").rename(tmp_path / "away")
    (tmp_path / "spool").touch()
    parties.aggregator.abort()
    assert (parties.aggregator.phase, parties.aggregator._role._sealing_key) == ("failed", None)


def test_a_spool_that_cannot_be_made_is_a_clear_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="cannot spool in"):
        Parties([0.0], spool=tmp_path / "file")


@pytest.mark.system
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_uploads_alone(tmp_path):
    parties = Parties(model(0, 3), spool=tmp_path).send([model(1.5, 3)] * 3)
    child = multiprocessing.get_context("fork").Process(target=parties.aggregator.abort)
    child.start()
    child.join()
    assert (child.exitcode, mean_of(parties)) == (0, 1.5)
