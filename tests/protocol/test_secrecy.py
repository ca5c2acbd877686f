"""An aggregator that departs from the protocol, with c key holders, still reads no update.

Where a guard refuses, the test also takes what the aggregator can get without the refusal.
"""

import itertools
import multiprocessing
import time

import estimate
import numpy as np
import pytest
from committee import ROBUST, Committee
from support import P, coefficients, quotient

from secagg import Weights, rules
from secagg._util.binary import Reader, raw
from secagg.errors import RoundError
from secagg.protocol.messages.framing import VerifiedBody, flags
from secagg.protocol.messages.requests import Query
from secagg.protocol.verification import read_hash
from secagg.ring import packing, shamir
from secagg.ring.params import PRIMES, N
from secagg.roles import Configuration, scheme_for
from secagg.roles.aggregator import gram_exchange
from secagg.roles.journal import SealedJournal
from secagg.wire.envelope import Subject

UPDATES = list(np.random.default_rng(0).normal(0, 0.05, (5, 2 * N)))


def closed(**options):
    return Committee(UPDATES[0], 5, **options).send(UPDATES).handed_over()


def measured(**options):
    (parties := closed(**ROBUST | options)).exchange()
    return parties


def total(parts):
    return shamir.combined(parts, [1] * len(parts))


def decrypted(parties, clients, key):
    """Return the sum of these clients' uploads, as far as this key opens it."""
    scheme, [block] = parties.scheme, parties.scheme.blocks
    form, public = scheme.format(block), scheme.public(parties.opening.round_id, block)
    summed = form.add([parties.stored(index, 0) for index in clients], block.count)
    return form.decrypt(form.key(key[0]), public, summed)[0].ravel()


def likeness(seen, secret):
    return abs(np.corrcoef(seen, secret)[0, 1])


def forgetful(parties, holder):
    """Make a key holder collude, so that it answers any sum."""
    parties.holders[holder]._state.sum_pin = b""
    return holder


def test_one_upload_cannot_be_passed_off_as_the_sum():
    parties = closed(min_clients=5)
    for holder, clients in itertools.product(range(3), ([0], [0, 1, 2, 3])):
        with pytest.raises(RoundError, match="needs 5 valid updates"):
            parties.heard(holder, parties.sum_request([0, 1, 2], clients))
    request = parties.sum_request([0, 1, 2], range(5))
    key = total([parties.heard(holder, request) for holder in range(3)])
    assert likeness(decrypted(parties, range(5), key), sum(UPDATES)) > 0.999
    assert likeness(decrypted(parties, [0], key), UPDATES[0]) < 0.06


def test_a_cohort_counts_by_the_sample_counts_that_were_signed():
    parties = Committee(UPDATES[0], max_degree=10**6, min_clients=2)
    parties.send(UPDATES[:3], [10**6, 1, 10**6])
    with pytest.raises(RoundError, match="client 0 has so many more samples"):
        parties.handed_over().heard(0, parties.sum_request([0, 1, 2], [0, 1]))


@pytest.mark.parametrize("restart", [False, True])
def test_two_cohorts_cannot_be_asked_of_two_panels(restart):
    """Their difference would be client 4's key. Holder 1 colludes, and 2 is in both panels."""
    parties = closed()
    first, second = (
        parties.sum_request([0, 1, 2], range(5)),
        parties.sum_request([1, 2, 3], range(4)),
    )
    heard = [parties.heard(holder, first) for holder in range(3)]
    if restart:
        parties.restart_holders()
    with pytest.raises(RoundError, match="serves only that one"):
        parties.heard(2, second)
    with pytest.raises(RoundError, match="serves only that one"):
        parties.heard(2, parties.sum_request([0, 1, 2], range(4)))
    with pytest.raises(RoundError, match="serves only that one"):
        parties.hand(2, [])
    with pytest.raises(RoundError, match="a panel needs 3"):
        parties.heard(3, parties.sum_request([1, 3], range(4)))
    with pytest.raises(RoundError, match="not in"):
        parties.heard(3, parties.sum_request([0, 1, 2], range(4)))
    # Two shares would be enough, if the answers had no masks.
    weights = [
        [pow(w, -1, p) for w, p in zip(ws, PRIMES, strict=True)]
        for ws in shamir.lagrange([1, 2, 3])
    ]
    known = {
        holder: shamir.combined(
            [parties.heard(forgetful(parties, holder), second)], [weights[holder - 1]]
        )
        for holder in (1, 3)
    }
    key = shamir.interpolated(known, shamir.SECRET)
    assert likeness(decrypted(parties, range(4), key), sum(UPDATES[:4])) < 0.06
    np.testing.assert_array_equal(parties.heard(2, first), heard[2])


def test_masks_cancel_only_among_answers_to_one_request():
    """Else answers for several cohorts would add up to a chosen mix of shares."""
    parties = closed()
    cohorts = [range(5), range(5), range(4)]
    heard = [parties.heard(h, parties.sum_request([0, 1, 2], cohorts[h])) for h in range(3)]
    own = [total([parties.holders[h]._share(s, h)[0] for s in cohorts[h]]) for h in range(3)]
    assert (total(heard) == shamir.combined(own, shamir.lagrange([0, 1, 2]))).mean() < 0.01


def test_a_robust_round_is_measured_once_also_after_a_restart():
    parties = closed(**ROBUST)
    request = list(parties.aggregator.request(parties.publics[0]))
    body = bytes(VerifiedBody.of(request, parties.server.public, None, Subject.QUERY).body)
    with pytest.raises(RoundError, match="must be measured before"):
        parties.heard(0, parties.sum_request([0, 1, 2], range(5), [(0, 1)] * 5))
    answer = list(parties.holders[0].answer(request))
    parties.restart_holders()
    for other in (flags([0, 1, 2], 4) + body[4:], body[:-1] + bytes([body[-1] ^ 1])):
        with pytest.raises(RoundError, match="serves only that one"):
            parties.holders[0].answer(parties.request(Subject.QUERY, other).messages)
    assert list(parties.holders[0].answer(request)) == answer


def test_a_linear_round_cannot_be_measured():
    parties = closed()
    polynomials = np.zeros((45, 3, N), np.uint32)
    query = Query(parties.listing(range(5)), bytes(32), [bytes(32)], [polynomials])
    chunks = flags(range(4), 4), *query.chunks(parties.opening.proposal.parameters)
    with pytest.raises(RoundError, match="measures nothing"):
        parties.holders[0].answer(parties.request(Subject.QUERY, *chunks).messages)


@pytest.mark.parametrize(
    ("options", "clients", "entries", "match"),
    [
        ({}, range(5), [(0, 255), *[(0, 0)] * 4], "fewer than min_clients=3"),
        ({}, range(5), [(0, 1)] * 3 + [(1, 1)] * 2, "one sum, and no buckets"),
        (
            {"rule": rules.TrimmedMean(0)},
            range(5),
            [(0, 1)] * 4 + [(1, 1)],
            "fewer than min_clients=3",
        ),
        ({}, range(4), [(0, 1)] * 4, "other uploads than were measured"),
    ],
)
def test_a_robust_sum_must_hide_its_members(options, clients, entries, match):
    parties = measured(**options)
    with pytest.raises(RoundError, match=match):
        parties.heard(0, parties.sum_request([0, 1, 2], clients, entries))


def test_a_robust_sum_is_asked_of_those_who_measured():
    parties = Committee(UPDATES[0], 5, **ROBUST).send(UPDATES)
    parties.aggregator.close()
    parties.exchange(dead=[3])
    parties.exchange()
    with pytest.raises(RoundError, match="another panel"):
        parties.heard(0, parties.sum_request([0, 1, 3], range(5), [(0, 1)] * 5))


def test_a_crafted_ciphertext_reaches_no_key(rng):
    """Under a key that all clients shared, such a result would spell out that key. Key holders see
    no ciphertext, and what they give opens only the honest clients' sum."""
    parties = Committee(UPDATES[0], 3, min_clients=3).ready(UPDATES[:3])
    parties.send([None, *UPDATES[1:3]])
    crafted = np.zeros(2 * parties.scheme.words(parties.scheme.blocks[0]), np.uint64)
    crafted[0] = 1
    keys, dealt = parties.deal()
    parties.deliver(parties.forged(0, [raw(crafted)], dealt))
    request = parties.handed_over().sum_request([0, 1, 2], range(3))
    assert sum(map(len, request.messages)) < 300
    key = shamir.combined([*(parties.heard(h, request) for h in range(3)), keys], [1, 1, 1, -1])
    assert likeness(decrypted(parties, [1, 2], key), UPDATES[1] + UPDATES[2]) > 0.999
    for index, known in itertools.product((1, 2), (key, keys)):
        assert likeness(decrypted(parties, [index], known), UPDATES[index]) < 0.06
    with pytest.raises(RoundError, match="nothing is released"):
        parties.finish()


@pytest.mark.parametrize("spare", [0, 1])
def test_key_holders_read_a_model_of_one_value_only_without_the_spare_ciphertexts(
    monkeypatch, spare
):
    """u - A·s is Σ conj(a)·x, and a is public."""
    if not spare:
        monkeypatch.setattr("secagg.protocol.schemes.base.fewest_ciphertexts", lambda _: 1)
    parties = Committee([0.0], **ROBUST).send([[0.01], [0.02], [0.03]]).handed_over()
    request = parties.aggregator.request(parties.publics[0])
    body = VerifiedBody.of(request, parties.server.public, None, Subject.QUERY).body
    u = Query.read(Reader(body[4:], "it"), parties.opening.proposal).polynomials[0][0, 0]
    public = parties.public(parties.scheme.blocks[0])[:, 0].astype(np.int64)
    square = (public[..., ::-1] * public % P).sum(axis=0) % P
    rest, a = (u - square * parties.key(0)[0]) % P, public[0, 0]
    guess = coefficients(quotient(rest[0], a[::-1], PRIMES[0])) / 2**33
    assert (np.abs(guess - np.eye(1, N)[0] * 0.01).max() < 1e-5) != bool(spare)


@pytest.mark.parametrize("spare", [0, 1])
def test_a_robust_hash_and_its_key_show_a_small_model_only_without_the_third_ciphertext(
    monkeypatch, spare
):
    """The two rows of the hash are two equations in the ciphertexts."""
    if not spare:
        monkeypatch.setattr("secagg.protocol.schemes.base.fewest_ciphertexts", lambda _: 2)
    parties = Committee([0.0], **ROBUST).send([[0.01], [0.02], [0.03]]).handed_over()
    [block], p = parties.scheme.blocks, PRIMES[0]
    hashed = read_hash(parties.bundle(0).hashed, parties.scheme.secrets.hash_shape)[0, :, 0]
    a = parties.public(block)[:, 0, 0, ::-1].astype(np.int64)
    g = parties.scheme.last_row(parties.opening.round_id, block).take(block.count)
    g, masks = g[:, 0, N - 1 :: -1].astype(np.int64), parties.masks(parties.key(0), block)[:, 0] % p
    u, v = (hashed - (np.array([a, g]) * masks % p).sum(axis=1)) % p
    determinant = (a[0] * g[1] - a[1] * g[0]) % p
    guess = coefficients(quotient((u * g[1] - v * a[1]) % p, determinant, p)) / 2**33
    assert (np.abs(guess - np.eye(1, N)[0] * 0.01).max() < 1e-5) != bool(spare)


@pytest.mark.slow
@pytest.mark.parametrize("clients", [32, 33, 198, 364, 530, 696, 862, 1024])
def test_what_a_query_can_leak_leaves_a_key_as_hard_as_seals_limit(clients):
    for rule, entries in [(rules.GeometricMedian(), clients + 1), (rules.NormClip(), 2)]:
        scheme = scheme_for(Configuration(rule=rule), Weights([0.0]).layout, clients, None)
        for leak in [(entries, estimate.UNEQUAL), (entries + 40, estimate.EQUAL)]:
            size = estimate.block_size(*estimate.after_leak(scheme.secrets.rank, *leak))
            assert size >= estimate.block_size(*estimate.SEALS_LIMIT)
        assert scheme.blocks[0].count > scheme.secrets.rank + 1
    assert scheme.secrets.rank == 1  # norms alone leak no more among many clients


def test_the_probes_have_the_clients_noise(monkeypatch):
    seen, real = [], gram_exchange.Measurement.fault
    monkeypatch.setattr(
        gram_exchange.Measurement, "fault", lambda *a: seen.append(a[0]) or real(*a)
    )
    Committee([0.0], 8, **ROBUST).send([[0.0]] * 8).finish()
    assert seen[0].directions.std() == pytest.approx(2**37.5, rel=0.25)


def test_only_the_aggregator_can_unseal_an_upload_or_an_answer():
    parties = closed()
    [(_, segment), *_] = parties.journal.segments
    assert bytes(raw(parties.stored(0, 0)))[:64] not in segment
    request = parties.sum_request([0, 1, 2], range(5))
    [answer] = parties.holders[0].answer(request.messages)
    assert packing.pack(parties.heard(0, request)).tobytes()[:64] not in answer


def test_no_secret_is_stored_in_clear_and_all_go_when_the_round_ends():
    parties = closed()
    state, request = parties.holders[0]._state, parties.sum_request([0, 1, 2], range(5))
    secrets = [state.key, *(held.share for held in state.shares.values())]
    parties.heard(0, request)
    stored = b"".join(parties.journals[0].writes)
    assert not any(secret in stored or repr(secret) in repr(state) for secret in secrets)
    parties.holders[0].abort()
    parties.restart_holders()
    state = parties.holders[0]._state
    assert (state.key, state.shares, parties.holders[0].phase) == (b"", {}, "released")
    with pytest.raises(RoundError, match="deleted its key"):
        parties.heard(0, request)


def test_a_key_holder_deletes_its_key_at_its_own_deadline(monkeypatch):
    parties = closed()
    later = time.time() + 8 * 24 * 3600
    monkeypatch.setattr("time.time", lambda: later)
    with pytest.raises(RoundError, match="deleted its key"):
        parties.heard(0, parties.sum_request([0, 1, 2], range(5)))
    monkeypatch.undo()
    assert [parties.holder(h).phase for h in (0, 1)] == ["failed", "selected"]
    assert parties.holder(2, parties.aggregator.proposal, lifetime=1e-9).phase == "failed"


def test_an_aggregator_deletes_the_uploads_and_its_key_when_the_round_ends():
    for end in (Committee.finish, lambda parties: parties.aggregator.abort()):
        end(parties := closed())
        aggregator = parties.aggregator
        kept = aggregator._spool._uploads, *(stage.intake._seals for stage in aggregator._stages)
        assert (*kept, aggregator._sealing_key, aggregator._exchange) == ({}, {}, {}, None, None)


def test_the_aggregators_journal_has_no_seed_in_clear():
    parties = measured()
    journal, stored = SealedJournal(parties.server, parties.journal), parties.journal.writes.copy()
    seeds = [journal.seed(name) for name in ("sealing", "parity", "directions 0", "buckets 0")]
    assert parties.journal.writes == stored  # so these are the seeds that the round has used
    assert not any(seed in b"".join(stored) for seed in seeds)


@pytest.mark.parametrize("rule", [None, rules.GeometricMedian()], ids=["linear", "robust"])
def test_no_repr_or_log_shows_a_key_a_share_or_an_update(caplog, rule):
    caplog.set_level("DEBUG", "secagg")
    update = np.full(300, 0.123456789)
    parties = Committee(update, rule=rule).send([update] * 3).handed_over()
    aggregator, holder, client = parties.aggregator, parties.holders[0], parties.client_role(0)
    client.statement(update)
    checked, _ = client.upload(update, ranges=aggregator.ranges)
    state, exchange = holder._state, aggregator._exchange
    things = [aggregator, holder, client, checked, state, exchange, exchange._closed]
    things += [*vars(aggregator).values(), *vars(client).values(), *vars(exchange).values()]
    secrets = [state.key, *(held.share[:32] for held in state.shares.values())]
    shown = repr([*things, *state.shares.values()])
    parties.finish()
    shown += caplog.text
    forms = [form for secret in secrets for form in (secret.hex(), repr(secret)[2:-1])]
    assert [form for form in ("0.1234", *forms) if form in shown] == []


def test_every_round_has_fresh_keys():
    first = Committee([0.0], k=1)
    second = Committee([0.0], k=1, like=first)
    assert first.sealing.public != second.sealing.public
    assert first.opening.offers[0].key != second.opening.offers[0].key


@pytest.mark.system
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_client_draws_other_keys_than_its_parent():
    parties = Committee([0.0], k=1)
    client, context = parties.client(0, threads=1), multiprocessing.get_context("fork")
    list(client.upload([1.0]))  # whatever state a first upload leaves, the child inherits
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=lambda: writer.send(list(client.upload([1.0]))), daemon=True)
    child.start()
    assert reader.poll(120)
    uploads = reader.recv(), list(client.upload([1.0]))
    child.join()
    check = parties.stage.intake.check
    theirs, ours = (check(segments[0], None, parties.sealing) for segments in uploads)
    assert theirs.upload.series != ours.upload.series
    assert (theirs.words == ours.words).mean() < 0.01
