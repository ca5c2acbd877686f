"""Attacks that succeed without a defence, and fail with it."""

import numpy as np
import pytest
from support import Parties, coefficients, integers, quotient, residues

from secagg import Weights, rules
from secagg._util.binary import Reader
from secagg.ckks import cipher as cipher_module
from secagg.ckks import gram
from secagg.ring import ntt
from secagg.ring import packing
from secagg.ckks.keys import SecretKey
from secagg.ring.params import MODULI, PRIMES, N
from secagg.protocol.v1.messages import ENVELOPE
from secagg.protocol.v1.robust import decrypting
from secagg.protocol.v1.robust.geometry import GRAM_NOISE
from secagg.protocol.v1.robust.verdict import Verdict
from secagg.wire.envelope import Subject

p = PRIMES[0]


def solves_for_the_key(phase, ciphertext, secret):
    """c0 + c1·s = phase, so s = (phase - c0) / c1."""
    transformed = ntt.forward(residues([int(x) for x in phase]))[0, 0].astype(np.int64)
    guess = quotient((transformed - ciphertext[0, 0]) % p, ciphertext[1, 0], p)
    return (guess == secret.residues()[0]).mean() > 0.99


def decrypted_sum(request, primes):
    body = ENVELOPE.parse(request[1], Subject.SUM).body
    return packing.read(Reader(body, "it"), 1, MODULI[:primes])


def test_a_plain_result_does_not_give_the_key_and_a_raw_decryption_does(rng):
    updates = list(rng.normal(size=(2, N)))
    parties = Parties(updates[0], 2).send(updates)
    parties.aggregator.close()
    secret, total = parties.holder_state.key, decrypted_sum(list(parties.aggregator.request()), 2)
    raw = secret.decrypt(total)[0, 0]
    assert solves_for_the_key(raw, total[0], secret)
    form, released = parties.scheme.format, parties.finish().weights.unboxed()
    steps = released * form.levels / 64
    assert not solves_for_the_key(np.rint(steps).astype(np.int64) * form.spacing, total[0], secret)
    # Nothing of the noise is left: the result is a function of the updates alone.
    np.testing.assert_array_equal(steps, sum(np.rint(u * form.levels / 128) for u in updates))


@pytest.mark.parametrize("blurred", [True, False])
def test_a_shared_keys_result_gives_the_key_only_unblurred(cipher, rng, monkeypatch, blurred):
    if not blurred:
        monkeypatch.setattr(cipher_module, "blur", lambda values, unit: values)
    encrypted = Weights(rng.normal(size=N)).encrypted(cipher)
    phase = encrypted.decrypted(cipher).unboxed() / encrypted._store.unit
    assert solves_for_the_key(phase, encrypted._store.ciphertexts[0], cipher._secret) != blurred


@pytest.mark.parametrize("blurred", [True, False])
def test_a_robust_result_gives_the_key_only_unblurred(rng, monkeypatch, blurred):
    """Small updates keep the whole decryption within a float64, which is the attacker's best
    case."""
    if not blurred:
        monkeypatch.setattr(decrypting, "blur", lambda values, unit: values)
    updates = list(rng.normal(0, 1e-7, (2, N)))
    parties = Parties(updates[0], 2, rule=rules.NormClip(1.0)).send(updates)
    secret = parties.holder_state.key
    parties.aggregator.close()
    parties.aggregator.accept(parties.holder.answer(parties.aggregator.request()))
    total = decrypted_sum(list(parties.aggregator.request()), 3)[0]
    phase = parties.finish().weights.unboxed() * 2**30 * 2**40
    assert solves_for_the_key(phase, total, secret) != blurred


def test_an_upload_shows_nothing_to_an_eavesdropper_or_the_key_holder():
    update = np.full(N, 12.34375, np.float32)
    parties = Parties(update, 2, rule=rules.NormClip(), max_norm=1024.0)
    [upload] = parties.upload(0, update)
    assert update[:2].tobytes() not in upload
    assert update[:2].astype(float).tobytes() not in upload

    def read_with_the_key(words):
        rows = np.empty((6, N), np.uint32)
        packing._unpack(np.array(words), rows)
        return parties.holder_state.key.phases(rows.reshape(1, 2, 3, N) % MODULI[:, None]) / 2**28

    on_the_wire = np.frombuffer(ENVELOPE.parse(upload, Subject.UPLOAD).body[12:], np.uint64)
    unsealed = parties.aggregator._verify(upload, None).words
    assert np.abs(read_with_the_key(unsealed) - update).max() < 1e-4
    assert np.median(np.abs(read_with_the_key(on_the_wire) - update)) > 1e9


@pytest.mark.parametrize("blinded", [True, False])
def test_the_key_holder_reads_a_one_ciphertext_model_only_without_blinding(
    rng, monkeypatch, blinded
):
    """With x = c0 + c1·s, a norm's `linear` is 2·c1·conj(x) - 2·`square`·conj(s). The same for a
    pair with a known update y gives c1/c1', and c1' follows from y's own norm."""
    if not blinded:
        monkeypatch.setattr(gram.Products, "blind", lambda *arguments: None)
    updates = list(rng.normal(0, 1e-3, (2, N)))
    parties = Parties(updates[0], 2, rule=rules.GeometricMedian()).send(updates)
    parties.aggregator.close()
    view = list(parties.aggregator.request())
    s = parties.holder_state.key.residues()[0].astype(np.int64)
    pairs = np.frombuffer(ENVELOPE.parse(view[1], Subject.QUERY).body[3 * 12 :], np.uint32)
    linear, square = pairs.reshape(3, 2, 3, N)[:, :, 0].astype(np.int64).transpose(1, 0, 2)
    # The attacker's best case: it is also handed c1, as a leaked upload's first half would give it.
    words = parties.aggregator._intake.stored([0], 0)[0]
    c1 = packing.read(Reader(words.tobytes(), "it"), 1, MODULI)[0, 1, 0]
    guess = quotient(
        (linear[0] + 2 * (square[0] * s[::-1] % p)) % p, 2 * c1.astype(np.int64) % p, p
    )
    recovered = coefficients(guess[::-1]) / 2**30
    assert (np.abs(recovered - updates[0]).max() < 1e-5) != blinded
    assert (abs(np.corrcoef(recovered, updates[0])[0, 1]) < 0.1) == blinded


@pytest.mark.parametrize("noisy", [True, False])
def test_the_key_holder_reads_a_clipped_update_only_without_the_sums_noise(rng, monkeypatch, noisy):
    """Three updates have the multiplier 2³⁸, so modulo that, the sum is a multiple of the
    fourth."""
    if not noisy:
        monkeypatch.setattr(
            "secagg.protocol.v1.summing.SumExchange._drown", lambda *arguments: None
        )
    updates = [*rng.normal(0, 1e-3, (3, N)), rng.normal(0, 1e-2, N)]

    def odd_clipping(gram):
        return np.append([0.25] * 3, (int(2**38 * 0.1 / gram.norms[3]) | 1) / 2**40)

    parties = Parties(updates[0], 4, rule=odd_clipping).send(updates)
    parties.aggregator.close()
    parties.aggregator.accept(parties.holder.answer(parties.aggregator.request()))
    view = list(parties.aggregator.request())
    multipliers = np.frombuffer(ENVELOPE.parse(view[0], Subject.SUM).body[8:], np.uint64).tolist()
    total = integers(parties.holder_state.key.decrypt(decrypted_sum(view, 3)))[0]
    guess = (total * pow(multipliers[3], -1, 2**38) + 2**37) % 2**38 - 2**37
    recovered = guess.astype(float) / 2**30
    assert (np.abs(recovered - updates[3]).max() < 1e-5) != noisy
    assert (abs(np.corrcoef(recovered, updates[3])[0, 1]) < 0.1) == noisy


def test_the_sums_noise_grows_with_its_multipliers():
    parties = Parties(np.zeros(N), 2, rule=lambda gram: [32, 32]).send([np.zeros(N)] * 2)
    parties.aggregator.close()
    parties.aggregator.accept(parties.holder.answer(parties.aggregator.request()))
    total = integers(
        parties.holder_state.key.decrypt(decrypted_sum(list(parties.aggregator.request()), 3))
    )
    assert (total % 2**45).astype(float).std() == pytest.approx(2**45 / 12**0.5, rel=0.05)
    result = parties.finish()
    assert np.abs(result.weights.unboxed()).max() <= result.error_bound


def test_probes_and_gram_entries_carry_their_noise(monkeypatch):
    opened, real = [], gram.decrypt_products
    monkeypatch.setattr(gram, "decrypt_products", lambda *a: opened.append(real(*a)) or opened[-1])
    parties = Parties(np.zeros(3), 24, rule=rules.GeometricMedian(), threads=1).send(
        [np.zeros(3)] * 24
    )
    parties.aggregator.close()
    [answer] = parties.holder.answer(parties.aggregator.request())
    probes = np.concatenate([block for block in opened if np.abs(block).max() > 2**33])
    assert len(probes) == 24 * 40
    assert probes.std() == pytest.approx(2**37, rel=0.15)
    told = Verdict.read(
        ENVELOPE.parse(answer, Subject.VERDICT).reader(), parties.scheme.geometry(), list(range(24))
    )
    assert (told.products - parties.holder_state.verdict.products).std() == pytest.approx(
        GRAM_NOISE, rel=0.25
    )
    assert list(parties.holder.answer(parties.aggregator.request())) == [answer]  # no averaging


def test_every_round_has_a_fresh_key():
    first = Parties(np.zeros(3))
    second = Parties(np.zeros(3), like=first)
    assert isinstance(first.holder_state.key, SecretKey)
    assert not first.holder_state.key.belongs_to(second.round.key)
