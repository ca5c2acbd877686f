"""The table of phases."""

import itertools

import pytest
from support import refused

from secagg._util.binary import Reader
from secagg.errors import RoundError
from secagg.protocol.phases import STORED, Phase, Step, after


@pytest.mark.parametrize(("phase", "step"), list(itertools.product(Phase, Step)))
def test_phases_only_move_forward(phase, step):
    allowed = {
        "proposed": {Step.OPEN, Step.OPEN_STATEMENTS},
        "stating": {Step.UPLOAD, Step.CLOSE_STATEMENTS},
        "ranging": {Step.SHARE, Step.SET_RANGES},
        "open": {Step.UPLOAD, Step.CLOSE_LINEAR, Step.CLOSE_ROBUST},
        "closed": {Step.SHARE, Step.MEASURE},
        "selected": {Step.SHARE, Step.RELEASE},
    }
    if step is Step.FAIL:
        assert after(phase, step) == ("released" if phase == "released" else "failed")
    elif step in allowed.get(phase, ()):
        moved = list(Phase).index(after(phase, step)) - list(Phase).index(phase)
        assert moved == 0 if step in (Step.UPLOAD, Step.SHARE) else moved > 0
    else:
        with pytest.raises(RoundError, match=phase):
            after(phase, step)


def test_a_stored_number_keeps_its_phase():
    assert list(STORED) == ["proposed", "open", "closed", "selected", "released", "failed"]
    assert set(Phase) - set(STORED) == {"stating", "ranging"}  # a key holder is in neither
    with refused("malformed"):
        Reader(b"\xff", "it").choice(STORED)
