"""A robust round against clients and an aggregator that send what they should not."""

import math

import numpy as np
import pytest
from support import P, Parties, refused

from secagg import Weights, aggregate, rules
from secagg._util.binary import pack
from secagg.ring import packing
from secagg.ring.params import N, Q
from secagg.errors import RangeError, RoundError
from secagg.protocol.v1.messages import ENVELOPE
from secagg.wire.envelope import Subject

HUGE = 2**60


FORGERIES = {
    "just wraps": ([[math.isqrt(Q)]], "range probe"),
    "four halves": ([[(Q + 1) // 2] * 4], "range probe"),
    "just over the limit": ([[int(2**38 * 1.001)]], "norm of the parameters"),
    "hidden in the padding": ([[0] * 100 + [2**39]], "norm of the parameters"),
    "two that cancel": ([[HUGE, 3], [-HUGE, 3]], "range probe"),
    "random residues": ([None], "range probe"),
}


@pytest.mark.parametrize("rule", [rules.GeometricMedian(), rules.NormClip(100.0)], ids=repr)
@pytest.mark.parametrize(("forged", "reason"), FORGERIES.values(), ids=FORGERIES)
def test_signed_forgeries_are_rejected_by_name_and_the_round_completes(rng, rule, forged, reason):
    honest = list(rng.normal(size=(4, 10)))
    parties = Parties(honest[0], 4 + len(forged), rule=rule).send(honest)
    for index, numbers in enumerate(forged, 4):
        if numbers is None:
            noise = rng.integers(0, P, (2, 3, N)).astype(np.uint32)
            parties.aggregator.receive(parties.raw_segment(index, packing.pack(noise)))
        else:
            parties.raw_upload(index, numbers)
    result = parties.finish()
    assert list(result.rejected) == list(range(4, 4 + len(forged)))
    assert all(reason in text for text in result.rejected.values())
    expected = aggregate(honest, rule=rule, plaintext=True).weights.unboxed()
    np.testing.assert_allclose(result.weights.unboxed(), expected, atol=2e-5)


def test_a_forgery_in_the_statistics_is_rejected_in_both_groups():
    state = {"w": np.ones(3), "running_var": np.ones(3)}
    parties = Parties(state, 3, rule=rules.GeometricMedian()).send([state] * 2)
    parties.raw_upload(2, [2**30] * 3, [2**39])
    result = parties.finish()
    assert "statistics" in result.rejected[2]
    assert [group.coefficients[2] for group in result.groups.values()] == [0, 0]


def test_rejections_that_leave_too_few_release_nothing(rng):
    honest = list(rng.normal(size=(4, 10)))
    with pytest.raises(RoundError, match=r"needs 5 valid updates and has 4.*Client 4.*NaN"):
        aggregate([*honest, np.full(10, np.nan)], rule=rules.MultiKrum(1))
    parties = Parties(honest[0], 5, rule=rules.MultiKrum(1)).send(honest)
    parties.raw_upload(4, [2**50])
    with pytest.raises(RoundError, match=r"Client 4.*range probe"):
        parties.finish()
    assert parties.aggregator.phase == parties.holder.phase == "failed"
    assert parties.aggregator.result is parties.holder_state.key is None


@pytest.fixture
def measured(rng):
    """A round of five, whose last client was rejected, with the sum not yet asked for."""
    honest = list(rng.normal(size=(4, 10)))
    parties = Parties(honest[0], 5, rule=rules.GeometricMedian()).send(honest)
    parties.raw_upload(4, [2**50])
    parties.aggregator.close()
    with pytest.raises(RoundError, match="measured before"):
        parties.holder.answer(sum_request(parties, [[0.25] * 4 + [0]]))
    parties.aggregator.accept(parties.holder.answer(parties.aggregator.request()))
    return parties


def sum_request(parties, rows, parts=()):
    multipliers = (np.array(rows) * 2**40).astype(np.uint64)
    return parties.resigned(Subject.SUM, pack("II", len(rows), 0) + multipliers.tobytes(), parts)


def test_the_key_holder_checks_the_coefficients_itself(measured):
    for row, match in [
        ([1, 0, 0, 0, 0], "1/1000"),
        ([1, 9e-4, 0, 0, 0], "1/1000"),
        ([1, 1, 0, 0, 1], "rejected"),
        ([40, 40, 0, 0, 0], "64"),
    ]:
        with pytest.raises(RoundError, match=match):
            measured.holder.answer(sum_request(measured, [row]))
    with refused("malformed", "number of sums"):
        measured.holder.answer(sum_request(measured, [[1, 1, 0, 0, 0], [0, 0, 1, 1, 0]]))
    with pytest.raises(RoundError, match="in the phase"):
        measured.holder.answer(measured.resigned(Subject.QUERY, bytes([1, 1, 1, 0, 0])))
    assert list(measured.aggregator.request()) == list(measured.aggregator.request())
    assert measured.finish().selected == [0, 1, 2, 3]


def test_a_sum_that_is_not_the_stated_one_ends_the_round(measured):
    [_, part] = measured.aggregator.request()
    request = sum_request(measured, [[0.5, 0.5, 0, 0, 0]], [ENVELOPE.parse(part, Subject.SUM).body])
    with pytest.raises(RoundError, match="not what the Gram matrix predicts"):
        measured.holder.answer(request)
    with pytest.raises(RoundError, match="key is deleted"):
        measured.finish()


def test_overlapping_buckets_are_refused(rng):
    updates = list(rng.normal(size=(6, 10)))
    parties = Parties(updates[0], 6, rule=rules.CoordinateMedian(1)).send(updates)
    parties.aggregator.close()
    parties.aggregator.accept(parties.holder.answer(parties.aggregator.request()))
    with pytest.raises(RoundError, match="overlap"):
        parties.holder.answer(
            sum_request(parties, [[1, 1, 0, 0, 0, 0], [0, 1, 1, 0, 0, 0], [1, 0, 1, 0, 0, 0]])
        )


@pytest.mark.parametrize("value", [np.nan, 300])
def test_a_root_that_is_spoilt_after_the_proposal_is_refused(value):
    root = Weights([1.0])
    parties = Parties([0.0], 2, rule=rules.FLTrust(root)).send([[1.0], [2.0]])
    root[0][:] = value
    with pytest.raises(RangeError, match=r"in the root update.*'0'"):
        parties.finish()
    root[0][:] = 3
    assert parties.finish().weights[0] == pytest.approx([3], abs=1e-4)
