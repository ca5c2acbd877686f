"""A robust round names a bad client and goes on. A linear round fails, and releases nothing."""

import numpy as np
import pytest
from committee import ROBUST, Committee
from support import Parties, refused

from secagg import Weights, aggregate, rules
from secagg._util.binary import raw
from secagg.errors import RangeError, RoundError
from secagg.protocol.messages import shares
from secagg.ring import unrounded
from secagg.ring.params import PRIMES, N, Q
from secagg.roles import key_holder

GOOD = [np.full(5, value) for value in (1.0, 1.1, 1.2)]
WRAPPING = round(Q**0.5) + 1  # its square is small modulo Q


def without_client_0(updates, **options):
    """Return a round in which client 0 has stated the first update, and the others have sent."""
    everyone = [updates[0], *updates]
    return Committee(updates[0], len(everyone), **options).ready(everyone).send([None, *updates])


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


def spoiled(parties, bundle, holders):
    """Return a share bundle in which these key holders' encrypted shares are damaged."""
    form = shares.ShareBundle.of(parties.opening)
    parts = form.split(bundle)
    for holder in holders:
        parts.encrypted[holder] = flipped(parts.encrypted[holder], 0)
    return form.joined(parts)


def wrapped_norm(parties, keys, dealt):
    assert WRAPPING**2 % Q < 2**46
    return parties.encrypted(keys, [WRAPPING]), dealt


def large_norm(parties, keys, dealt):
    return parties.encrypted(keys, [round(1.001 * 2**36)]), dealt


def halves(parties, keys, dealt):
    """Each is the inverse of 2, so the squared norm is 1 modulo Q."""
    return parties.encrypted(keys, [(Q + 1) // 2] * 4), dealt


def hidden_in_the_padding(parties, keys, dealt):
    return parties.encrypted(keys, [0] * 100 + [2**37]), dealt


def wrong_key(parties, keys, dealt):
    return parties.encrypted(parties.deal()[0], [1]), dealt


def bent_key_share(parties, keys, dealt):
    return parties.encrypted(keys, [1]), [*dealt[:3], flipped(dealt[3], 100)]


def bent_noise_share(parties, keys, dealt):
    return parties.encrypted(keys, [1]), [flipped(dealt[0], -4), *dealt[1:]]


def garbage(parties, keys, dealt):
    return [
        np.random.default_rng(0).bytes(8 * parties.scheme.blocks[0].count * unrounded.WORDS)
    ], dealt


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (wrapped_norm, "failed a range probe"),
        (large_norm, "norm of the parameters is over its limit"),
        (halves, "failed a range probe"),
        (hidden_in_the_padding, "norm of the parameters is over its limit"),
        (wrong_key, "not under the key that was shared"),
        (garbage, "failed a range probe"),
        (bent_key_share, "key shares for the parameters do not belong together"),
        (bent_noise_share, "key shares for the parameters do not belong together"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_robust_round_rejects_by_name_and_completes(fault, reason):
    parties = without_client_0(GOOD, rule=rules.NormClip(9.0))
    parties.deliver(parties.forged(0, *fault(parties, *parties.deal())))
    result = parties.finish()
    assert list(result.rejected) == [0]
    assert reason in result.rejected[0]
    assert np.abs(result.weights.unboxed() - 1.1).max() <= result.error_bound


def test_two_forgeries_that_cancel_are_both_rejected():
    parties = Committee(GOOD[0], 5, **ROBUST).send(GOOD)
    result = parties.send_integers(3, [2**60, 3]).send_integers(4, [-(2**60), 3]).finish()
    assert ["range probe" in result.rejected[client] for client in (3, 4)] == [True, True]
    assert result.weights.unboxed() == pytest.approx([1.1] * 5, abs=0.01)


@pytest.mark.parametrize("polynomial", range(3))
def test_parity_covers_each_polynomial_of_a_key(polynomial):
    parties = Committee(GOOD[0], 199, min_clients=3, **ROBUST).send([None, *GOOD])
    keys, dealt = parties.deal()
    dealt[3] = flipped(dealt[3], 44_544 * polynomial)
    parties.deliver(parties.forged(0, parties.encrypted(keys, [1]), dealt))
    assert parties.finish().rejected == {
        0: "its key shares for the parameters do not belong together"
    }


def test_a_fault_in_the_statistics_rejects_the_whole_update():
    model = {"w": [1.0], "running_var": [1.0]}
    parties = Committee(model, min_clients=2, **ROBUST).send([None, model, model])
    keys, dealt = parties.deal()
    assert not np.array_equal(*keys)
    parties.deliver(parties.forged(0, parties.encrypted(keys, [0], [WRAPPING]), dealt))
    result = parties.finish()
    assert "the statistics failed" in result.rejected[0]
    assert [group.coefficients[0] for group in result.groups.values()] == [0, 0]
    assert result.weights["w"] == pytest.approx([1], abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"rule": rules.NormClip(9.0)}], ids=["linear", "robust"])
@pytest.mark.parametrize("holders", [(0, 1), (2, 3)], ids=str)
def test_spoiled_shares_cost_only_their_sender(options, holders):
    parties = without_client_0(GOOD, **options)
    keys, dealt = parties.deal()
    contents = list(parties.honest(keys, GOOD[0]))
    bundle = parties.bundled(0, dealt, contents=contents)
    parties.deliver(parties.forged(0, contents, dealt, bundle=spoiled(parties, bundle, holders)))
    result = parties.finish()
    name = parties.publics[holders[0]].hex()[:8]
    assert result.rejected == {0: f"key holder {name} could not open its key share"}
    assert np.abs(result.weights.unboxed() - 1.1).max() <= result.error_bound


@pytest.mark.parametrize("fault", ["degree", "attempt", "client", "signature", "hash"])
def test_a_share_commitment_that_is_not_the_uploads_is_refused(fault):
    parties = Committee(GOOD[0], max_degree=100)
    keys, dealt = parties.deal()
    if fault == "client":  # the same sealing key, but another client's signature
        parties.members[0], own = parties.members[1], parties.members[0]
        bundle, parties.members[0] = parties.bundled(0, dealt), own
    elif fault == "signature":
        bundle = flipped(parties.bundled(0, dealt), 150)
    elif fault == "hash":
        bundle = flipped(parties.bundled(0, dealt), -20)
    else:
        bundle = parties.bundled(0, dealt, **{fault: 100})
    with refused("malformed", "commitment to client 0's key shares"):
        parties.deliver(parties.forged(0, parties.honest(keys, GOOD[0]), dealt, bundle=bundle))


@pytest.mark.parametrize("options", [{}, ROBUST], ids=["linear", "robust"])
def test_spoiled_shares_that_leave_too_few_clients_fail_the_round(options):
    parties = Committee(GOOD[0], k=3, **options).send([None, *GOOD[:2]])
    keys, dealt = parties.deal()
    bundle = spoiled(parties, parties.bundled(0, dealt), [2])
    parties.deliver(parties.forged(0, parties.honest(keys, GOOD[0]), dealt, bundle=bundle))
    assert_fails(parties, "needs 3 valid updates and has 2.*Client 0: .* could not open")


def test_a_round_with_too_few_sound_clients_says_why():
    parties = Committee(GOOD[0], **ROBUST).send([None, *GOOD[:2]])
    parties.deliver(parties.forged(0, *wrong_key(parties, *parties.deal())))
    with pytest.raises(RoundError, match=r"has 2, so it releases nothing.*Client 0: .* probe"):
        parties.finish()
    assert (parties.aggregator.phase, list(parties.aggregator.rejected)) == ("failed", [0])


def assert_fails(parties, match):
    with pytest.raises(RoundError, match=match):
        parties.finish()
    assert (parties.aggregator.phase, parties.aggregator.result) == ("failed", None)
    with pytest.raises(RoundError, match="no release"):
        parties.aggregator.release()


@pytest.mark.parametrize("fault", ["ciphertext", "key", "share"])
@pytest.mark.parametrize(
    ("model", "match"),
    [
        ({"w": np.ones(2 * N, "f4")}, "beyond the round's range"),
        ({"w": np.ones(1)}, "not zero after its last value"),
        ({"running_var": np.ones(N)}, "off the grid"),
    ],
    ids=["full", "padded", "wide"],
)
def test_garbage_fails_a_linear_round(rng, fault, model, match):
    """The hash is true, and the key check is under the key that was dealt."""
    parties = without_client_0([model, model])
    keys, dealt = parties.deal()
    [segment] = parties.honest(parties.deal()[0] if fault == "key" else keys, model)
    if fault == "share":
        dealt[2], match = flipped(dealt[2], 100), "not zero in its key check"
    segment = rng.bytes(len(segment)) if fault == "ciphertext" else segment
    parties.deliver(parties.forged(0, [segment], dealt))
    assert_fails(parties, match + ".*nothing is released.*robust rule=")


def test_a_linear_round_names_a_client_that_has_signed_another_hash():
    parties = Committee(GOOD[0]).ready(GOOD).send([GOOD[0], None, GOOD[2]])
    keys, dealt = parties.deal()
    bundle = parties.bundled(1, dealt, contents=list(parties.honest(keys, GOOD[0])))
    parties.deliver(parties.forged(1, parties.honest(keys, GOOD[1]), dealt, bundle=bundle))
    assert_fails(parties, "client 1 has signed a hash that is not its upload's")


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({}, "not zero in its key check"),
        (ROBUST, "hash is not that of the uploads"),
        ({"rule": rules.NormClip()}, "hash is not that of the uploads"),
        ({"rule": rules.TrimmedMean(0)}, "not what the Gram matrix predicts"),
    ],
    ids=["linear", "pairs", "norms", "buckets"],
)
def test_a_key_holder_that_lies_about_the_sum_fails_the_round(monkeypatch, options, match):
    parties = Committee(GOOD[0], **options).send(GOOD).handed_over()
    if options:
        parties.exchange()
    real = key_holder.masked_answer

    def lie(value, *others):
        value[0, 0, 0] = (value[0, 0, 0] + 1) % PRIMES[0]
        return real(value, *others)

    monkeypatch.setattr(key_holder, "masked_answer", lie)
    assert_fails(parties, match + ", so nothing is released")


def misreport_first_square(monkeypatch, error):
    """Make each key holder lie about the query's first entry, which is client 0's square."""
    real = key_holder.query_value

    def lie(*arguments):
        value = real(*arguments).copy()
        value[0, :, 0] = [(int(x) + error) % p for x, p in zip(value[0, :, 0], PRIMES, strict=True)]
        return value

    monkeypatch.setattr(key_holder, "query_value", lie)


def test_a_squared_norm_below_zero_never_reaches_the_rule(monkeypatch):
    """Only a key holder's lie can give one."""
    misreport_first_square(monkeypatch, -(2**72))
    result = Committee(GOOD[0], k=1, min_clients=2, **ROBUST).send(GOOD).finish()
    assert result.rejected == {0: "the norm of the parameters is over its limit"}


def test_a_sum_that_is_short_of_the_prediction_fails_the_round(monkeypatch):
    misreport_first_square(monkeypatch, 2**60)
    parties = Committee(GOOD[0], k=1, **ROBUST).send(GOOD)
    assert_fails(parties, "not what the Gram matrix predicts")


def test_an_upload_that_has_changed_since_it_was_measured_fails_the_round():
    parties = Committee(GOOD[0], **ROBUST).send(GOOD).handed_over()
    parties.exchange()
    [other] = parties.honest(parties.key(1), GOOD[1] / 2)
    raw(parties.stored(1, 0))[:] = other
    assert_fails(parties, "hash is not that of the uploads")


def unit(x):
    return x / np.linalg.norm(x)


@pytest.mark.filterwarnings("ignore:the rule's coefficients are too uneven")
@pytest.mark.parametrize("name", ["FLTrust", "NormClip"])
def test_a_tiny_update_does_not_round_the_others_weights_to_zero(rng, name):
    root = unit(rng.normal(size=200))
    honest = [(3 + k / 16) * unit(root / 2 + unit(rng.normal(size=200))) for k in range(19)]
    rule = rules.FLTrust(root) if name == "FLTrust" else rules.NormClip(0.01)
    updates = [*honest, root / 64 if name == "FLTrust" else 0 * root]
    result = aggregate(updates, rule=rule, max_norm=8)
    norms = np.linalg.norm(updates, axis=1)
    if name == "FLTrust":  # each is scaled to the root's norm of 1, and weighs its cosine
        cosines = np.array(updates) @ root / norms
        wanted = cosines / cosines.sum() / norms
    else:
        wanted = 0.01 / np.maximum(norms, 0.01) / 20
    # The cap cuts the tiny update's term, and the others grow to make up its length.
    growth = wanted @ norms / (wanted[:19] @ norms[:19])
    np.testing.assert_allclose(result.coefficients[:19], growth * wanted[:19], rtol=0.02)
    assert result.coefficients[19] <= wanted[19]


def test_a_client_without_noise_gains_no_trust(rng):
    """The noise's share comes off its norm all the same, which then reads far too low."""
    root = unit(rng.normal(size=2**18)) / 50
    options = {"rule": rules.FLTrust(root), "reference": 0 * root, "max_norm": 256}
    parties = Committee(root, min_clients=1, **options)
    for client in (1, 2):  # a `Client` would refuse a limit that is this far above its update
        keys, dealt = parties.deal()
        parties.deliver(parties.forged(client, parties.honest(keys, root), dealt))
    size = (parties.scheme.noise_share(0) * 1.07) ** 0.5
    parties.send_integers(0, np.rint(unit(root) * size).astype(int).tolist())
    result = parties.finish()
    assert result.groups["parameters"].scores == pytest.approx([1] * 3, abs=0.02)
    lengths = size * parties.scheme.units[0], 1 / 50, 1 / 50
    assert result.coefficients @ lengths == pytest.approx(1 / 50, rel=0.03)


def test_updates_that_their_clients_refuse_count_against_the_quorum(rng):
    with pytest.raises(RoundError, match=r"needs 5 valid updates and has 4.*Client 4.*NaN"):
        aggregate([*rng.normal(size=(4, 10)), np.full(10, np.nan)], rule=rules.MultiKrum(1))


@pytest.mark.parametrize("max_norm", [None, 256])
@pytest.mark.parametrize("value", [np.nan, 300])
def test_a_root_that_is_spoiled_after_the_proposal_is_refused(value, max_norm):
    root = Weights([1.0])
    parties = Parties([0.0], 2, rule=rules.FLTrust(root), min_clients=2, max_norm=max_norm)
    parties.send([[1.0], [2.0]])
    root[0][:] = value
    with pytest.raises(RangeError, match=r"in the root update.*'0'"):
        parties.finish()
    root[0][:] = 3
    # Both are scaled to 3. Whole weights can cost the second one step, 1.5/255, of its coefficient.
    assert parties.finish().weights[0] == pytest.approx([3], abs=2 * 1.5 / 255)
