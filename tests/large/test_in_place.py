"""An aggregator that writes its result over the reference, and reads uploads from its journal."""

import threading
from contextlib import closing, contextmanager

import numpy as np
import pytest
from support import MemoryJournal, Parties

from secagg import Identity, Privacy, Weights, roles, rules
from secagg.errors import RangeError, RoundError, StorageError
from secagg.storage.journals import UPLOADS, SegmentJournal
from secagg.storage.store import Store
from secagg.weights.borrowed import borrowed

SIZE = 70 * 4096  # two segments


class InPlace:
    """Three clients and one key holder. The aggregator has a copy of the reference to itself."""

    def __init__(self, first, journal=None, server=None, **options):
        holder, *sites = (Identity.generate() for _ in range(4))
        server, roster = server or Identity.generate(), [site.public for site in sites]
        committee, self.lent = roles.Committee.of([holder.public]), Weights(first)
        configuration = roles.Configuration.for_committee(committee, roster, **options)
        scheme = roles.scheme_for(configuration, self.lent.layout, 3, self.lent)
        self.role = roles.AggregatorRole(
            server, configuration, scheme, committee, roster, journal=journal, in_place=True
        )
        own = roles.HolderConfiguration(
            aggregator=server.public, roster=roster, committee=committee
        )
        held = roles.KeyHolderRole.accept(holder, self.role.proposal, own, roles.SumMemory(None))
        self.role.open([held.offer])
        self.asks = {holder.public: held.answer}
        announced = roles.Announcement.verified(self.role.announcement, server.public)
        self.clients = [
            roles.ClientRole(site, announced, configuration, committee, reference=first)
            for site in sites
        ]

    def send(self, updates):
        for client, update in zip(self.clients, updates, strict=True):
            for segment in client.statement(update):
                self.role.receive(segment)
        ranges = self.role.settle(self.asks)
        for client, update in zip(self.clients, updates, strict=True):
            for segment in client.upload(update, ranges=ranges)[1]:
                self.role.receive(segment)
        return self

    def finish(self):
        return self.role.finish(self.asks)


def trained(rng, size=1000):
    first = {"frozen": rng.normal(size=300), "w": rng.normal(size=size)}
    first = {name: values.astype("f4") for name, values in first.items()}
    moves = rng.normal(0, 0.01, (3, size)).astype("f4")
    return first, [first | {"w": first["w"] + move} for move in moves]


def mean(updates, name):
    return np.mean([update[name].astype("f8") for update in updates], axis=0)


@pytest.mark.parametrize(
    "options", [{}, {"bound": 0.5}, {"rule": rules.NormBound(99)}], ids=["mean", "bound", "robust"]
)
def test_the_result_takes_the_place_of_the_reference(rng, options):
    first, updates = trained(rng)
    driver = InPlace(first, **options).send(updates)
    result, change = driver.finish(), mean(updates, "w") - first["w"]
    assert np.shares_memory(result.weights["w"], driver.lent["w"])
    assert np.abs(result.weights["w"] - mean(updates, "w")).max() <= result.error_bound < 1e-5
    assert np.array_equal(result.weights["frozen"], first["frozen"])
    expected = {"norm": np.linalg.norm(change)}
    if "bound" in options:
        expected |= {"size": np.abs(change).max(), "limit": 0.5}
    found = driver.role.change
    assert found.pop("option", None) == ("bound" if "bound" in options else None)
    assert found == pytest.approx(expected, rel=1e-4)
    assert driver.clients[0].result(driver.role.release()) == result.weights


def test_a_running_mean_is_scaled_by_the_old_variance(rng, monkeypatch):
    """Threads may store a variance before its mean, so here the pieces go in reverse."""
    size = 32 * 4096
    first = {"w": np.zeros(300), "running_mean": np.zeros(size), "running_var": np.ones(size)}
    update = first | {"running_mean": np.full(size, 0.5), "running_var": np.full(size, 9.0)}
    driver = InPlace(first, rule=rules.NormBound(99), max_norm=1).send([update] * 3)
    monkeypatch.setattr(
        "secagg.roles.aggregator.decryption.mapped",
        lambda work, items, _: map(work, reversed(list(items))),
    )
    result = driver.finish().weights
    np.testing.assert_allclose(result["running_mean"], 0.5, atol=1e-3)
    np.testing.assert_allclose(result["running_var"], 9, rtol=1e-3)


@pytest.fixture
def journaled(tmp_path, rng):
    first, updates = trained(rng, SIZE)
    with closing(Store(tmp_path, server := Identity.generate())) as store:
        driver = InPlace(first, journal := SegmentJournal(store), server)
        journal.replay(driver.role)
        yield driver.send(updates), updates


def test_the_journal_has_the_only_copy_of_an_upload(journaled):
    driver, updates = journaled
    assert not driver.role._spool._uploads
    result = driver.finish()
    assert np.abs(result.weights["w"] - mean(updates, "w")).max() <= result.error_bound < 1e-5


def test_a_bit_that_flips_on_disk_ends_the_round_for_this_role(journaled, tmp_path):
    """The first segment is in the reference by then, so a second try would add it twice."""
    driver, _ = journaled
    path = tmp_path / UPLOADS / "0001-0000000000-000001"
    damaged = bytearray(whole := path.read_bytes())
    damaged[1000] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(StorageError, match="has changed since it was written"):
        driver.finish()
    path.write_bytes(whole)
    with pytest.raises(RoundError, match="failed"):
        driver.finish()


def test_a_slow_disk_holds_up_the_close_and_no_other_client(rng):
    is_writing, may_go_on = threading.Event(), threading.Event()

    class Slow(MemoryJournal):
        @contextmanager
        def keeping(self, receipt, segment):
            if (receipt.client, receipt.index) == (0, 1):
                is_writing.set()
                assert may_go_on.wait(60)
            yield

    first, updates = trained(rng)
    driver = InPlace(first, Slow(), bound=1)

    def upload(index):
        for segment in driver.clients[index].upload(updates[index])[1]:
            driver.role.receive(segment)

    (slow := threading.Thread(target=upload, args=[0])).start()
    assert is_writing.wait(60)
    upload(1), upload(2)
    threading.Timer(0.1, may_go_on.set).start()
    driver.role.close()
    slow.join()
    assert driver.finish().selected == [0, 1, 2]


def test_a_private_update_that_grows_during_its_upload_is_not_sent(rng):
    first, (update, *_) = trained(rng)
    driver = InPlace(first, privacy=Privacy(clip_norm=1, noise_multiplier=1))
    _, segments = driver.clients[0].upload(borrowed(update))
    update["w"][7] += 1
    with pytest.raises(RangeError, match="'w' has changed during the upload"):
        next(segments)


def test_the_public_client_keeps_a_private_update_as_it_was_given():
    parties = Parties(np.zeros(9), privacy=Privacy(clip_norm=1, noise_multiplier=1))
    segments = parties.client(0).upload(update := Weights(np.zeros(9)))
    update[0][:] = 5
    assert parties.deliver(segments)[-1]
