"""A client refuses every release but the true one, whatever the servers sign together."""

import numpy as np
import pytest
from forging import Forger
from support import P, Parties, batchnorm_like, mean64, perturbed, quotient, refused, residues

import secagg
from secagg import roles, rules
from secagg._util.binary import pack
from secagg.errors import MismatchError, RoundError
from secagg.protocol.messages import shares
from secagg.protocol.messages.release import signed_release
from secagg.protocol.ranges import Ranges
from secagg.protocol.schemes import keycheck, statements
from secagg.ring import ntt, packing, shamir
from secagg.ring.params import PRIMES, N
from secagg.ring.randomness import Stream
from secagg.wire.envelope import Message, Subject, signed

ROBUST = {"rule": rules.GeometricMedian(), "max_norm": 8.0}
KINDS = {
    "ranges": {},
    "bound": {"bound": 1.0},
    "bits": {"bits": 8},
    "private": {"privacy": secagg.Privacy(clip_norm=8.0, noise_multiplier=0.01)},
    "robust": ROBUST,
}
each_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
both_modes = pytest.mark.parametrize("options", [{"bound": 1.0}, ROBUST], ids=["linear", "robust"])


@pytest.fixture
def updates(rng):
    return [{"w": rng.uniform(-0.1, 0.1, N).astype(np.float32)} for _ in range(4)]


def flipped(data, at, bit=1):
    return data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bits": 12},
        {"bound": 20.0, "max_degree": 2**30},
        {"privacy": secagg.Privacy(clip_norm=500.0, noise_multiplier=0.01)},
        {"rule": rules.MultiKrum(1)},
        {"rule": rules.NormClip()},
        {"rule": rules.CoordinateMedian(1), "min_clients": 1},
        {"engine": "seal"},
    ],
    ids=str,
)
def test_a_client_computes_the_bits_that_the_aggregator_has(rng, options):
    start = batchnorm_like(rng, 3000) | {"double": rng.normal(size=300)}
    sent = [perturbed(start, rng) for _ in range(5)]
    degrees = [3, 4, 5, 6, 7] if "max_degree" in options else None
    parties = Parties(start, 5, 3, reference=start, **options).send(sent, degrees)
    true = parties.finish().weights
    own = parties.client(4).result(parties.aggregator.release())
    assert {n: own[n].tobytes() for n in own} == {n: true[n].tobytes() for n in true}
    if "rule" not in options and "privacy" not in options:
        np.testing.assert_allclose(own["double"], mean64(sent, "double", degrees), atol=2e-4)


@each_kind
def test_one_changed_value_is_refused(updates, options):
    forger = Forger(updates, **options).run()
    assert forger.verified()["w"].tobytes() == forger.true["w"].tobytes()
    scheme = forger.role.scheme
    check = scheme.secrets.key_check
    first = 8 * 3 * check.sum_words if check else 1  # the lowest bit of the first value
    forger.sum.rest = flipped(forger.sum.rest, first)
    with refused("false-result", "not the sum of the uploads"):
        forger.verified()


@each_kind
def test_a_client_that_is_left_out_cannot_be_listed(updates, options):
    forger = Forger(updates, **options).run(without=3)
    forger.verified()
    forger.sum.flags, weighings = bytes([1] * 4), forger.sum.weighings
    forger.sum.signed.append(forger.signed[3])
    forger.sum.weighings = weighings and weighings[:3] + weighings[:1] + weighings[3:]
    with refused("false-result", "not the sum of the uploads"):
        forger.verified()


@both_modes
def test_another_rounds_result_is_refused(updates, options):
    other = Forger(updates, **options).run()
    forger = Forger(updates, like=other, min_clients=4, **options).run()
    with refused("wrong-round"):
        forger.client(0).result(other.release())
    own, forger.sum = forger.sum, other.sum
    with refused("false-result", "has signed no upload to this round"):
        forger.verified()
    forger.sum.signed = own.signed
    with refused("false-result"):
        forger.verified()


def test_a_key_that_shifts_a_linear_result_is_refused(updates):
    """A model of one ciphertext has no zeros of its own, so some key gives it any value."""
    forger = Forger(updates, bound=1.0).run()
    scheme = forger.role.scheme
    [a] = scheme.public(forger.opening.round_id, scheme.blocks[0]).take(1)[..., :N]
    [shift] = ntt.forward(residues([2**52] * N))
    delta = [quotient(shift[k], a[k], PRIMES[k]) for k in range(2)]
    forger.sum.residues = (forger.sum.residues + np.array(delta)) % P[:2]
    with refused("false-result", "key check"):
        forger.verified()


@pytest.mark.parametrize("prime", range(3))
def test_a_wrong_sum_of_robust_keys_is_refused(updates, prime):
    forger = Forger(updates, **ROBUST).run()
    key = forger.sum.residues
    key[0, prime, 5] ^= 1
    forger.sum.residues = key
    with refused("false-result", "not the sum of the uploads"):
        forger.verified()


@both_modes
def test_no_server_can_sign_in_a_clients_place(updates, options):
    forger = Forger(updates, **options).run()
    size = shares.ShareBundle.of(forger.opening).commitment_bytes
    own = forger.sum.signed[1]
    message = Message.parse(own[:size], Subject.COMMITMENT)
    for server in (forger.server, forger.holder_ids[0], forger.members[2]):
        forged = signed(server, Subject.COMMITMENT, message.round_id, message.body)
        forger.sum.signed[1] = forged + own[size:]
        with refused("false-result", "client 1 is listed, and has signed no upload"):
            forger.verified()


def test_a_hash_cannot_be_changed_to_fit_a_false_sum(updates):
    forger = Forger(updates, bound=1.0).run()
    scheme, size = forger.role.scheme, shares.ShareBundle.of(forger.opening).commitment_bytes
    at = 8 * 3 * scheme.check_format.sum_words
    sums = forger.sum.rest, flipped(forger.sum.rest, at + 2)
    words = ([np.frombuffer(part, "u8").copy() for part in (s[:at], s[at:])] for s in sums)
    true, false = (scheme.hash_of(forger.opening.round_id, c, [b]).astype(int) for c, b in words)
    own, hashed = forger.sum.signed[0], np.empty((1, 2, N), np.uint32)
    packing.unpack_into(np.frombuffer(own[size:], "u8").copy(), hashed)
    fitting = ((hashed + false - true) % P[:2]).astype(np.uint32)
    forger.sum.rest, forger.sum.signed[0] = sums[1], own[:size] + packing.pack(fitting).tobytes()
    with refused("false-result", "not the one that it signed"):
        forger.verified()


@pytest.mark.parametrize("lie", ["level", "width"])
def test_ranges_that_would_bury_the_result_are_refused(updates, monkeypatch, lie):
    def false(*arguments, real=statements.linear_ranges):
        true = real(*arguments)
        levels, widths = ((170,), true.widths) if lie == "level" else (true.levels, (6,))
        return Ranges(true.clients, true.total, levels, widths)

    with monkeypatch.context() as patch:
        patch.setattr(statements, "linear_ranges", false)
        forger = Forger(updates).run()
    assert np.abs(forger.true["w"] - mean64(updates, "w")).max() > 1e-3
    with refused("false-result", "ranges do not follow"):
        forger.verified()


@pytest.mark.parametrize(
    "weighing",
    [bytes([1, 1, 1, 1]) + pack("d", scale) for scale in (17.0, 0.0, -0.25, np.nan)]
    + [bytes([9, 1, 1, 1]) + pack("d", 1 / 12)],
    ids=["too long", "zero", "negative", "nan", "uneven"],
)
def test_weights_that_no_rule_can_have_are_refused(updates, weighing):
    forger = Forger(updates, **ROBUST).run()
    forger.sum.weighings = weighing
    with refused("false-result", "no rule can have chosen"):
        forger.verified()


@pytest.mark.parametrize(("left_out", "fault"), [([2, 3], "too few"), ([3], "no cohort")])
def test_a_true_sum_that_would_show_an_update_is_refused(updates, monkeypatch, left_out, fault):
    forger = Forger(updates, bound=1.0, degrees=[1000, 500, 10, 600])
    with monkeypatch.context() as patch:
        for name in ("key_holder", "aggregator.exchange"):
            patch.setattr(f"secagg.roles.{name}.require_cohort", lambda *_: None)
        patch.setattr(roles.Parameters, "require_quorum", lambda *_: None)
        forger.role.reject(left_out[0], "the aggregator dislikes it")
        forger.run(without=3)
    with refused("false-result", fault):
        forger.verified()


def test_a_coordinate_wise_result_needs_its_clients_signatures(updates):
    """Otherwise an aggregator could announce such a rule to itself, and release anything."""
    options = {"rule": rules.CoordinateMedian(1), "max_norm": 8.0, "min_clients": 1}
    parties = Parties(updates[0], 4, 3, **options).send(updates)
    parties.finish()
    body = bytes(Message.parse(parties.aggregator.release()[1], Subject.RELEASE).body)
    round_id = parties.aggregator._role._opening.round_id
    with refused("false-result", "client 0 is listed"):
        parties.client(1).result(
            signed_release(parties.server, round_id, b"", [flipped(body, 130)])
        )


def test_the_announced_order_does_not_move_a_list_of_results():
    update = [np.full(3, value) for value in (10.0, 11.0, 12.0)]
    tensors = secagg.Weights(update).layout
    parties = Parties(secagg.Layout((tensors[name] for name in "102"), "list"), bound=20)
    client = parties.stated[0] = parties.client(0)
    parties.send([update] * 3).finish()
    result = client.result(parties.aggregator.release()).unboxed()
    np.testing.assert_allclose(result, update, atol=1e-5)


def test_a_roster_keeps_out_clients_that_the_servers_have_made_up(updates):
    parties = Parties(updates[0], 4, 3)
    parties.client(0, roster=parties.roster)
    with refused("policy", "who is not on the roster"):
        parties.client(0, roster=parties.roster[:3])


@pytest.mark.parametrize(("known", "is_enough"), [([0, 1], True), ([0], False)])
def test_a_party_that_took_no_part_needs_witnesses_among_the_clients(updates, known, is_enough):
    forger = Forger(updates, bound=1.0).run()
    own, *absent = (secagg.Identity.generate().public for _ in range(3))
    witnesses = roles.Witnesses(own, [*absent, *(forger.roster[i] for i in known)], 1, 3)
    announcement = roles.Announcement.verified(forger.aggregator.announcement, forger.server.public)
    arguments = announcement, forger.release(), forger.model, witnesses
    if is_enough:
        assert roles.verified_result(*arguments)["w"].tobytes() == forger.true["w"].tobytes()
    else:
        with refused("false-result", "fewer than 2"):
            roles.verified_result(*arguments)


def test_a_reference_that_has_changed_since_gives_no_result(updates):
    forger, start = Forger(updates, bound=1.0).run(), secagg.Weights({"w": np.zeros(N, "f4")})
    client = forger.client(0, reference=start)
    start["w"][0] = 1
    with pytest.raises(MismatchError, match="reference differs"):
        client.result(forger.release())


@both_modes
def test_a_client_that_signs_a_false_hash_is_named(updates, options, monkeypatch):
    def bundled(identity, *arguments, real=shares.bundled):
        if identity is forger.members[2]:
            arguments[-1][0, -1, 0, 0] ^= 1
        return real(identity, *arguments)

    forger = Forger(updates, **options)
    monkeypatch.setattr(shares, "bundled", bundled)
    if options is ROBUST:
        forger.run().verified()
        assert forger.aggregator.result.rejected.keys() == {2}
    else:
        with pytest.raises(RoundError, match="client 2 has signed a hash that is not"):
            forger.run()


def test_the_aggregator_releases_no_robust_sum_that_clients_would_refuse(updates, monkeypatch):
    """The aggregator decrypts under two primes, so only the hash shows a lie under the third."""

    def lying(self, keys, real=roles.aggregator.decryption.RobustDecryption.decrypt):
        keys[0, 2, 0] ^= 1
        return real(self, keys)

    monkeypatch.setattr(roles.aggregator.decryption.RobustDecryption, "decrypt", lying)
    with pytest.raises(RoundError, match="hash is not that of the uploads"):
        Forger(updates, **ROBUST).run()


@pytest.mark.parametrize("hides", [True, False])
def test_all_key_holders_cannot_solve_a_hash_for_one_ciphertext(updates, monkeypatch, hides):
    """They know the key, so they could take a key check of exact zeros off the hash, and divide."""
    if not hides:
        fours = np.full(3 * N, 4, np.uint8).view(np.uint64)
        monkeypatch.setattr(keycheck, "randomness", type("Zeros", (), {"words": lambda _: fours}))
    forger = Forger(updates, bound=1.0).send(updates).handed_over()
    scheme, intake = forger.role.scheme, forger.role._uploads.intake
    shared = {h: forger.holders[h]._role._share(0, h)[0] for h in range(2)}
    key, check = shamir.interpolated(shared, shamir.SECRET), scheme.check_format
    public, out = keycheck.public(check, intake.opening.round_id), np.empty(3 * check.words, "u8")
    known = check.encrypt(check.key(key), public, Stream(), np.zeros((3, N)), 1.0, out)
    hashed, [bundle] = np.empty((1, 2, N), np.uint32), intake.stored([0], 1)
    packed = shares.ShareBundle.of(intake.opening).split(bundle.tobytes()).hashed
    packing.unpack_into(np.frombuffer(packed, "u8").copy(), hashed)
    [a] = scheme.public(intake.opening.round_id, scheme.blocks[0]).take(1)[..., :N]
    rest = (hashed[0].astype(int) - known) % P[:2]
    b = ntt.inverse(np.array([quotient(rest[k], a[k, ::-1], PRIMES[k]) for k in range(2)], "u4"))
    # The true numbers have 29 bits, so nearly all are the same modulo both primes.
    assert ((b[0] == b[1]).mean() > 0.9) == (not hides)
