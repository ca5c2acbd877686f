"""A robust round names a bad client and goes on. A plain round fails, and releases nothing."""

import numpy as np
import pytest
from committee import ROBUST, Committee
from support import refused

from secagg import aggregate, rules
from secagg._util.binary import raw
from secagg.ring.params import PRIMES, N, Q
from secagg.errors import RoundError
from secagg.protocol.messages import answers
from secagg.protocol.messages import shares
from secagg.protocol.messages.framing import UPLOAD_FIELDS
from secagg.wire.sealing import SealingKey

GOOD = [np.full(5, value) for value in (1.0, 1.1, 1.2)]
WRAPPING = round(Q**0.5) + 1  # its square is small modulo Q


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


def wrapped_norm(parties, keys, dealt):
    assert WRAPPING**2 % Q < 2**46
    return parties.encrypted(keys, [WRAPPING]), dealt


def large_norm(parties, keys, dealt):
    return parties.encrypted(keys, [round(1.001 * 2**36)]), dealt


def wrong_key(parties, keys, dealt):
    return parties.encrypted(parties.deal()[0], [1]), dealt


def bent_key_share(parties, keys, dealt):
    return parties.encrypted(keys, [1]), [*dealt[:3], flipped(dealt[3], 100)]


def bent_noise_share(parties, keys, dealt):
    return parties.encrypted(keys, [1]), [flipped(dealt[0], -4), *dealt[1:]]


def garbage(parties, keys, dealt):
    return [np.random.default_rng(0).bytes(8 * 2 * parties.scheme.words)], dealt


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (wrapped_norm, "failed a range probe"),
        (large_norm, "norm of the parameters is over its limit"),
        (wrong_key, "not under the key that was shared"),
        (garbage, "failed a range probe"),
        (bent_key_share, "key shares for the parameters do not belong together"),
        (bent_noise_share, "key shares for the parameters do not belong together"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_robust_round_rejects_by_name_and_completes(fault, reason):
    parties = Committee(GOOD[0], 4, rule=rules.NormClip(9.0)).send([None, *GOOD])
    parties.deliver(parties.forged(0, *fault(parties, *parties.deal())))
    result = parties.finish()
    assert list(result.rejected) == [0]
    assert reason in result.rejected[0]
    assert np.abs(result.weights.unboxed() - 1.1).max() <= result.error_bound


@pytest.mark.parametrize("polynomial", range(3))
def test_parity_covers_each_polynomial_of_a_key(polynomial):
    parties = Committee(GOOD[0], 199, **ROBUST).send([None, *GOOD])
    keys, dealt = parties.deal()
    dealt[3] = flipped(dealt[3], 44_544 * polynomial)
    parties.deliver(parties.forged(0, parties.encrypted(keys, [1]), dealt))
    assert parties.finish().rejected == {
        0: "its key shares for the parameters do not belong together"
    }


def test_a_fault_in_the_statistics_rejects_the_whole_update():
    model = {"w": [1.0], "running_var": [1.0]}
    parties = Committee(model, **ROBUST).send([None, model, model])
    keys, dealt = parties.deal()
    assert not np.array_equal(*keys)
    parties.deliver(parties.forged(0, parties.encrypted(keys, [0], [WRAPPING]), dealt))
    result = parties.finish()
    assert "the statistics failed" in result.rejected[0]
    assert result.weights["w"] == pytest.approx([1], abs=1e-5)


@pytest.mark.parametrize("terms", [{}, {"rule": rules.NormClip(9.0)}], ids=["plain", "robust"])
@pytest.mark.parametrize("place", [0, 3])
def test_a_spoiled_share_costs_only_its_sender(terms, place):
    parties = Committee(GOOD[0], 4, **terms).send([None, *GOOD])
    keys, dealt = parties.deal()
    sealing, fields = SealingKey(bytes([1]) * 32), UPLOAD_FIELDS.pack(1, 0)
    parcel = shares.boxed(parties.members[0], parties.opened, sealing, fields, dealt)
    ticket, boxes = shares.Parcel.of(parties.opened).split(parcel)
    boxes[place] = flipped(boxes[place], 0)
    parcel = shares.Parcel.of(parties.opened).joined(ticket, boxes)
    parties.deliver(parties.forged(0, parties.honest(keys, GOOD[0]), dealt, parcel=parcel))
    result = parties.finish()
    holder = parties.publics[place].hex()[:8]
    assert result.rejected == {0: f"key holder {holder} could not open its key share"}
    assert np.abs(result.weights.unboxed() - 1.1).max() <= result.error_bound


def test_a_ticket_with_another_degree_than_the_upload_is_refused():
    parties = Committee(GOOD[0], max_degree=100)
    keys, dealt = parties.deal()
    sealing, fields = SealingKey(bytes([1]) * 32), UPLOAD_FIELDS.pack(100, 0)
    parcel = shares.boxed(parties.members[0], parties.opened, sealing, fields, dealt)
    with refused("malformed", "ticket for client 0"):
        parties.deliver(parties.forged(0, parties.honest(keys, GOOD[0]), dealt, parcel=parcel))


def test_a_round_with_too_few_sound_clients_says_why():
    parties = Committee(GOOD[0], 2, **ROBUST).send([None, GOOD[0]])
    parties.deliver(parties.forged(0, *wrong_key(parties, *parties.deal())))
    with pytest.raises(RoundError, match=r"has 1, so it releases nothing.*Client 0: .* probe"):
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
        ({"w": np.zeros(2 * N)}, "beyond the round's range"),
        ({"w": np.zeros(1)}, "not zero after its last value"),
        ({"running_var": np.zeros(N)}, "off the grid"),
    ],
    ids=["full", "padded", "wide"],
)
def test_garbage_fails_a_plain_round(rng, fault, model, match):
    parties = Committee(model).send([None, model, model])
    keys, dealt = parties.deal()
    [segment] = parties.honest(parties.deal()[0] if fault == "key" else keys, model)
    if fault == "share":
        dealt[2] = flipped(dealt[2], 100)
    segment = rng.bytes(len(segment)) if fault == "ciphertext" else segment
    parties.deliver(parties.forged(0, [segment], dealt))
    assert_fails(parties, match + ".*nothing is released.*robust rule=")


@pytest.mark.parametrize(
    "terms", [{}, ROBUST, {"rule": rules.NormClip()}], ids=["plain", "pairs", "norms"]
)
def test_a_key_holder_that_lies_about_the_sum_fails_the_round(monkeypatch, terms):
    parties = Committee(GOOD[0], **terms).send(GOOD).handed_over()
    if terms:
        parties.exchange()
    real = answers.hidden

    def lie(value, *others):
        value[0, 0, 0] = (value[0, 0, 0] + 1) % PRIMES[0]
        return real(value, *others)

    monkeypatch.setattr(answers, "hidden", lie)
    assert_fails(parties, "nothing is released")


def test_a_sum_that_is_short_of_the_prediction_fails_the_round():
    parties = Committee(GOOD[0], **ROBUST).send(GOOD).handed_over()
    parties.exchange()
    [other] = parties.honest(parties.key(1), GOOD[1] / 2)
    raw(parties.stored(1, 0))[:] = other
    assert_fails(parties, "not what the Gram matrix predicts")


def unit(x):
    return x / np.linalg.norm(x)


@pytest.mark.filterwarnings("ignore:the rule's coefficients are too uneven")
@pytest.mark.parametrize("name", ["FLTrust", "NormClip"])
def test_a_tiny_update_does_not_round_the_others_weights_to_zero(rng, name):
    root = unit(rng.normal(size=200))
    honest = [(3 + k / 16) * unit(root / 2 + unit(rng.normal(size=200))) for k in range(19)]
    rule = rules.FLTrust(root) if name == "FLTrust" else rules.NormClip(0.01)
    updates = [*honest, root / 64 if name == "FLTrust" else 0 * root]
    result = aggregate(updates, rule=rule, max_norm=8, key_holders=3)
    wanted = aggregate(updates, rule=rule, plaintext=True).coefficients
    np.testing.assert_allclose(result.coefficients[:19], wanted[:19], rtol=0.02)
    assert result.coefficients[19] <= wanted[19]


def test_a_client_without_noise_gains_no_trust(rng):
    """The noise's share comes off its norm all the same, which then reads far too low."""
    root = unit(rng.normal(size=2**18)) / 50
    parties = Committee(root, rule=rules.FLTrust(root)).send([None, root, root])
    size = (parties.scheme.noise_share(0) * 1.07) ** 0.5
    keys, dealt = parties.deal()
    parties.deliver(
        parties.forged(
            0, parties.encrypted(keys, np.rint(unit(root) * size).astype(int).tolist()), dealt
        )
    )
    result = parties.finish()
    assert result.groups["parameters"].scores == pytest.approx([1] * 3, abs=0.02)
    assert np.linalg.norm(result.weights.unboxed()) == pytest.approx(1 / 50, rel=0.03)
