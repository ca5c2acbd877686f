"""`hand_in`: a round does without the key holders whose answers it refuses."""

import pytest

from secagg.errors import MessageError, RoundError
from secagg.roles import hand_in

FIRST, SECOND, THIRD = (bytes([number]) * 32 for number in (0xAA, 0xBB, 0xCC))


def raising(*errors):
    """Return an `accept` that raises each of these in turn, and then returns."""
    waiting = list(errors)

    def accept(answers):
        if waiting:
            raise waiting.pop(0)

    return accept


def test_a_refused_answer_is_set_aside_with_its_reason():
    answers, faults = {FIRST: [], SECOND: []}, {}
    hand_in(answers, faults, raising(error := MessageError("signature", "forged", party=FIRST)))
    assert (answers, faults) == ({SECOND: []}, {FIRST: error})


@pytest.mark.parametrize("party", [None, 0, THIRD], ids=["nobody", "a client", "another holder"])
def test_a_fault_that_is_in_no_answer_is_raised(party):
    answers = {FIRST: [], SECOND: []}
    with pytest.raises(MessageError, match="damaged"):
        hand_in(answers, {}, raising(MessageError("malformed", "damaged", party=party)))
    assert list(answers) == [FIRST, SECOND]


def test_a_round_that_cannot_go_on_gives_each_key_holders_reason():
    accept = raising(MessageError("signature", "forged", party=FIRST), RoundError("too few"))
    with pytest.raises(RoundError, match=r"too few.*cccccccc: timed out.*aaaaaaaa: forged"):
        hand_in({FIRST: [], SECOND: []}, {THIRD: TimeoutError("timed out")}, accept)
