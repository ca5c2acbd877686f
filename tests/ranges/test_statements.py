"""What the statements reveal, and what an aggregator gains by announcing false ranges."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support import Parties, refused

from secagg import rules
from secagg.encoding.changes import Peaks
from secagg.errors import RangeError, RoundError
from secagg.protocol.messages.ranges import signed_ranges, verified_ranges
from secagg.protocol.ranges import LEVELS, level_of
from secagg.protocol.schemes import statements
from secagg.ring.rounded import Rounded
from secagg.roles import ClientRole
from secagg.roles.aggregator.share_exchange import ShareExchange

DEGREES = [1009, 1733, 4051]


def stated(updates, holders=1, **options):
    """Return a round whose clients have all stated, and those clients."""
    parties = Parties(updates[0], len(updates), holders, **options)
    clients = [parties.client(index) for index in range(len(updates))]
    for client, update in zip(clients, updates, strict=True):
        parties.deliver(client.statement(update))
    return parties, clients


def uploaded(parties, clients, updates):
    ranges = parties.aggregator.settle(parties.asks())
    for client, update in zip(clients, updates, strict=True):
        parties.deliver(client.upload(update, ranges=ranges))
    return parties


def doctor(monkeypatch, **fields):
    """Make the aggregator announce other ranges than it has found."""
    honest = statements.linear_ranges
    monkeypatch.setattr(statements, "linear_ranges", lambda *a: replace(honest(*a), **fields))


@pytest.fixture
def decrypted(monkeypatch):
    """Every piece that the aggregator decrypts, in steps, before it checks anything."""
    pieces, decrypt = [], Rounded.decrypt

    def spy(self, *arguments):
        pieces.append((steps := decrypt(self, *arguments)).ravel() / 2**self.width)
        return steps

    monkeypatch.setattr(Rounded, "decrypt", spy)
    return pieces


def test_the_sum_of_statements_shows_the_highest_level_and_not_who_or_how_many_have_it(decrypted):
    tensors, top = 40, level_of(1.0)
    samples = []
    for sizes in (1.0, 1e-9, 0), (1.0, 1.0, 1.0):
        updates = [{str(n): np.full(300, size, "f4") for n in range(tensors)} for size in sizes]
        parties, _ = stated(updates)
        parties.aggregator.settle(parties.asks())
        sums = decrypted.pop()[: tensors * LEVELS].reshape(tensors, LEVELS)
        assert np.abs(sums[:, top:]).max() < 2.0**-36
        samples += [sums[:, : level_of(1e-9)].ravel(), sums[:, level_of(1e-9) : top].ravel()]
    for sample in samples:  # with one, two or three clients at those levels
        assert abs(sample.mean()) < 0.06
        assert abs(sample.std() - 12**-0.5) < 0.03


def test_a_statement_has_one_size_whatever_the_update(rng):
    for options in {}, {"rule": rules.GeometricMedian()}:
        parties = Parties(np.zeros(300), 3, 3, **options)
        updates = np.zeros(300), rng.normal(0, 1e9, 300)
        sizes = [list(map(len, parties.client(0).statement(update))) for update in updates]
        assert sizes[0] == sizes[1] != []


def test_small_tensors_statistics_and_integers_show_no_level():
    update = {"bias": np.full(256, 3.0), "w": np.full(257, 3.0), "n": np.full(300, 3)}
    parties, _ = stated([update | {"bn.running_mean": np.full(300, 3.0)}] * 3)
    ranges = parties.aggregator.settle(parties.asks())
    assert list(ranges[-64 - 6 : -64 - 3]) == [1, 1, level_of(4.0)]  # sorted by name


def test_key_holders_add_no_statements_of_too_few_clients():
    parties = Parties(np.zeros(300), 3, 1)
    for index in range(2):
        parties.deliver(parties.client(index).statement(np.ones(300)))
    with pytest.raises(RoundError, match="needs 3 valid updates"):
        parties.aggregator.settle(parties.asks())
    role = parties.aggregator._role
    lenient = replace(role.parameters, min_clients=1, quorum=1)
    role.parameters = role._statements.scheme.parameters = lenient
    with pytest.raises(RoundError, match=r"Key holder .*needs 3 valid updates"):
        parties.aggregator.settle(parties.asks())


def test_key_holders_serve_one_sum_of_statements_and_none_after_the_uploads():
    updates = [np.ones(300)] * 4
    parties, clients = stated(updates)
    role, [holder] = parties.aggregator._role, parties.holders
    role.close()
    closed = role._exchange._closed
    fewer = list(ShareExchange(closed, [0, 1, 2]).request(parties.publics[0]))
    ranges = parties.aggregator.settle(parties.asks())
    with pytest.raises(RoundError, match="has answered another request"):
        holder.answer(fewer)
    for client, update in zip(clients, updates, strict=True):
        parties.deliver(client.upload(update, ranges=ranges))
    parties.handed_over()
    with pytest.raises(RoundError, match="takes no statements"):
        holder.answer(fewer)
    np.testing.assert_allclose(parties.finish().weights.unboxed(), 1)


def test_an_upload_counts_only_under_the_ranges_that_it_was_made_for():
    updates = [np.ones(300, "f4")] * 3
    parties, clients = stated(updates)
    ranges, role = parties.aggregator.settle(parties.asks()), parties.aggregator._role
    found = verified_ranges(ranges, clients[0]._role.announcement)
    other = signed_ranges(
        replace(found, levels=(found.levels[0] + 1,)), parties.server, role._opening
    )
    with refused("wrong-round"):
        parties.deliver(clients[0].upload(updates[0], ranges=other))


def signs_in(fractions, scale):
    """Return, for each value, the clients' signs that fit a weighted sum of signs best."""
    choices = np.array(list(itertools.product((-1, 1), repeat=3)))
    sums = choices @ DEGREES / sum(DEGREES) * scale
    return choices[np.abs(fractions[:, None] - sums).argmin(axis=1)].T


@pytest.mark.parametrize("is_guarded", [True, False])
def test_ranges_that_are_too_small_show_no_signs(rng, monkeypatch, decrypted, is_guarded):
    updates = [rng.normal(0, 1, 4096).astype("f4") for _ in DEGREES]
    doctor(monkeypatch, levels=(level_of(1e-6),))
    if not is_guarded:  # each client cuts its values, and sends them
        monkeypatch.setattr(ClientRole, "_misfit", lambda *_: None)
    parties, clients = stated(updates, degrees=DEGREES)
    uploaded(parties, clients, updates)
    if is_guarded:
        with pytest.raises(RoundError, match="garbage"):
            parties.finish()
        with pytest.raises(RoundError, match="range for tensor '0' is below what this client has"):
            clients[0].result([])
    else:
        parties.finish()
    right = np.mean(signs_in(decrypted[-1][:4096], 15 / 32) == np.sign(updates))
    assert right < 0.55 if is_guarded else right > 0.999


@pytest.mark.parametrize("level", [0, level_of(0.01)], ids=["called frozen", "too small"])
def test_a_client_that_does_not_fit_looks_like_one_that_does(monkeypatch, caplog, level):
    updates = [np.full(300, size, "f4") for size in (0, 0, 1)]
    doctor(monkeypatch, levels=(level,), widths=(30 * bool(level),))
    parties, clients = stated(updates)
    ranges = parties.aggregator.settle(parties.asks())
    uploads = [list(c.upload(u, ranges=ranges)) for c, u in zip(clients, updates, strict=True)]
    assert len({tuple(map(len, upload)) for upload in uploads}) == 1
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert [parties.deliver(upload)[-1] for upload in uploads] == [True] * 3
    with pytest.raises(RoundError, match="garbage"):
        parties.finish()


def test_another_update_than_the_stated_one_is_sent_only_if_it_fits():
    updates = [np.ones(300, "f4")] * 3
    parties, clients = stated(updates)
    ranges = parties.aggregator.settle(parties.asks())
    for client in clients[0], parties.client(0):  # the second has restarted
        with pytest.raises(RangeError, match="'0' is beyond the round's ranges"):
            client.upload(2 * updates[0], ranges=ranges)
    for index in range(3):
        parties.deliver(parties.client(index).upload(updates[0] / 2, ranges=ranges))
    np.testing.assert_allclose(parties.finish().weights.unboxed(), 0.5, rtol=2.0**-22)


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_precise_mean_of_float32_changes_cannot_be_split(rng, monkeypatch, decrypted, is_guarded):
    """Weights near 1 that move by a few last places are as coarse as 16-bit ones."""
    reference, place = np.full(2000, 1.5, "f4"), 2.0**-23
    moves = rng.choice([-4, -3, -2, -1, 1, 2, 3, 4], (3, 2000))
    updates = list((reference + moves * place).astype("f4"))
    if not is_guarded:
        monkeypatch.setattr(Peaks, "needs_blur", lambda self, _: self.is_coarse)
    parties, clients = stated(updates, degrees=DEGREES, reference=reference)
    uploaded(parties, clients, updates).finish()
    [own] = parties.aggregator._role.scheme.encoding.ranges.values()
    seen = decrypted[-1][:2000] * own.limit / place
    choices = np.array(list(itertools.product(range(-4, 5), repeat=3)))
    width = parties.aggregator._role.scheme.format(parties.aggregator._role.scheme.blocks[0]).width
    means = choices @ DEGREES / sum(DEGREES) * (15 / 32 - 1.55 / 2**width)
    guesses = choices[np.abs(seen[:, None] - means).argmin(axis=1)].T
    right = np.mean((guesses == moves).all(axis=0))
    assert right < 0.05 if is_guarded else right > 0.9


def test_the_blur_of_a_change_at_the_end_of_its_range_has_no_bias():
    reference = np.full(20_000, 1.5, np.float16)
    updates = [reference + np.float16(2.0**-10)] * 3
    parties, clients = stated(updates, degrees=DEGREES, reference=reference)
    uploaded(parties, clients, updates)
    [own] = parties.aggregator._role.scheme.encoding.ranges.values()
    assert own.limit >= 1.5 * 2.0**-10
    assert np.array_equal(parties.finish().weights.unboxed(), updates[0])
