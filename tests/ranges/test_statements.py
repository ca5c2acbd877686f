"""What the statements reveal, and what an aggregator gains by announcing false ranges."""

import itertools
import math
import operator
from dataclasses import replace
from functools import partialmethod

import numpy as np
import pytest
from support import Parties, refused

from secagg import rules
from secagg.encoding.changes import Changes, Peaks
from secagg.encoding.linear import FIXED_POINTS, FLOATS
from secagg.errors import RangeError, RoundError
from secagg.protocol.messages.ranges import signed_ranges, verified_ranges
from secagg.protocol.ranges import LEVELS, level_of
from secagg.protocol.schemes import keycheck, statements
from secagg.protocol.schemes.remainders import Remainders
from secagg.ring.rounded import Rounded
from secagg.roles import ClientRole
from secagg.roles.aggregator import norms
from secagg.roles.aggregator.share_exchange import ShareExchange
from secagg.roles.uploading import Uploader
from secagg.weights.flat import Flat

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
        steps, hashed = decrypt(self, *arguments)
        pieces.append(steps.ravel() / 2**self.width)
        return steps, hashed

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
    monkeypatch.setattr(keycheck, "peak_of", lambda _: 0)  # it decrypts even under a wrong key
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
    right = np.mean(signs_in(decrypted[-1], 15 / 32) == np.sign(updates))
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


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_repeat_under_a_lower_limit_shows_no_update(rng, monkeypatch, is_guarded):
    updates = [rng.normal(0, size, 2000) for size in (1, 1, 1, 1, 1.6)]
    options = {"rule": lambda gram: np.full(5, 0.2), "reference": np.zeros(2000)}
    parties, clients = stated(updates, **options)
    first = uploaded(parties, clients, updates).finish().weights.unboxed()
    honest = norms.robust_ranges
    lower = (level_of(np.linalg.norm(updates[0])),)
    monkeypatch.setattr(
        norms, "robust_ranges", lambda *a, **k: replace(honest(*a, **k), levels=lower)
    )
    parties, clients = stated(updates, like=parties, **options)
    if is_guarded:
        with pytest.raises(RangeError, match="beyond the round's ranges"):
            uploaded(parties, clients, updates)
        return
    monkeypatch.setattr(ClientRole, "_misfit", lambda *_: None)
    difference = first - uploaded(parties, clients, updates).finish().weights.unboxed()
    assert np.corrcoef(difference, updates[4])[0, 1] > 0.999


def test_a_robust_round_that_needs_an_outlier_fails_and_names_it(rng):
    updates = [rng.normal(0, size, 300) for size in (1, 1, 1e4, 1, 1)]
    parties, _ = stated(updates, rule=rules.MultiKrum(1))
    with pytest.raises(RoundError, match="Client 2: its norm is over 256 times the median"):
        parties.aggregator.settle(parties.asks())
    assert parties.aggregator.phase == "failed"


def test_a_term_in_fixed_point_is_no_multiple_of_its_sample_count_or_of_its_last_bit():
    remainders, degree = Remainders(FIXED_POINTS[FLOATS], 5000), 1009
    moduli = [int(modulus) for modulus in remainders._moduli]
    whole = math.prod(moduli)
    units = [whole // m * pow(whole // m, -1, m) for m in moduli]
    for dithers in False, True:
        fractions = remainders.of(np.array([0.0] + [0.75] * 500), degree, dithers)
        rows = np.rint(fractions * moduli).astype(int).tolist()
        zero, *terms = (sum(map(operator.mul, row, units)) % whole for row in rows)
        assert zero == 0
        assert all(abs(term / (degree * 2**120) - 0.75) <= 2.0**-53 for term in terms)
        for divisor in degree, 2**20:
            assert (len({term % divisor for term in terms}) > 300) == dithers
        assert (len({(term >> 67) % degree for term in terms}) > 300) == dithers


def test_a_blur_has_no_grid_that_a_wide_sum_could_show():
    update = Flat.of(np.ones(2000, np.float16))
    Changes(update, None).write("0", slice(0, 2000), out := np.empty(2000), blurred=True)
    assert np.mean(out * 2.0**50 % 2 == 0) < 0.2


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("size", [1e-3, 1e4])
def test_a_diverged_client_that_states_and_drops_out_cannot_erase_the_round(rng, size, bits):
    updates = [rng.normal(0, each, 2000).astype("f4") for each in (1e-3, 1e-3, 1e-3, size)]
    parties, clients = stated(updates, bits=bits)
    uploaded(parties, clients[:3], updates[:3])
    if size > 1:
        with pytest.raises(RoundError, match="'0' was set by a client that is not in the sum"):
            parties.finish()
    else:
        result = parties.finish()
        assert np.abs(result.weights.unboxed() - np.mean(updates[:3], 0)).max() < 1e-4


def test_a_statement_under_a_wrong_key_is_garbage_even_if_its_levels_fill_the_ciphertexts(
    monkeypatch,
):
    updates = [{str(n): np.ones(33, "f4") for n in range(512)}] * 3
    assert 512 * LEVELS % 4096 == 0
    monkeypatch.setattr(Uploader, "encrypted", partialmethod(Uploader.encrypted, spoils=True))
    parties, _ = stated(updates, bits=16)
    with pytest.raises(RoundError, match=r"key check.*garbage"):
        parties.aggregator.settle(parties.asks())


@pytest.mark.filterwarnings("ignore::secagg.errors.LimitWarning")
def test_a_value_that_is_cut_gets_no_blur_that_would_bias_it():
    parties = Parties(np.zeros(300, "f4"), degrees=DEGREES, bound=1e-6)
    for index in range(3):
        parties.deliver(parties.client(index).upload(np.ones(300, "f4"), clip=True))
    np.testing.assert_allclose(parties.finish().weights.unboxed(), 1e-6, rtol=2e-7)
