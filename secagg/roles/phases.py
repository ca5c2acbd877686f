"""The phases of a round, which the aggregator and the key holder both go through."""

import enum

from secagg.errors import RoundError


class Phase(enum.StrEnum):
    PROPOSED = "proposed"
    OPEN = "open"
    CLOSED = "closed"  # a robust round waits to be measured
    SELECTED = "selected"  # the sum waits to be decrypted
    RELEASED = "released"
    FAILED = "failed"


class Step(enum.StrEnum):
    OPEN = "open the round"
    UPLOAD = "take an upload"
    CLOSE_PLAIN = "close the round"
    CLOSE_ROBUST = "close the robust round"
    MEASURE = "measure the updates"
    RELEASE = "release a result"
    FAIL = "abort the round"


TRANSITIONS = {
    (Phase.PROPOSED, Step.OPEN): Phase.OPEN,
    (Phase.OPEN, Step.UPLOAD): Phase.OPEN,
    (Phase.OPEN, Step.CLOSE_PLAIN): Phase.SELECTED,
    (Phase.OPEN, Step.CLOSE_ROBUST): Phase.CLOSED,
    (Phase.CLOSED, Step.MEASURE): Phase.SELECTED,
    (Phase.SELECTED, Step.RELEASE): Phase.RELEASED,
    (Phase.PROPOSED, Step.FAIL): Phase.FAILED,
    (Phase.OPEN, Step.FAIL): Phase.FAILED,
    (Phase.CLOSED, Step.FAIL): Phase.FAILED,
    (Phase.SELECTED, Step.FAIL): Phase.FAILED,
    # Aborting is always safe, and takes back no release.
    (Phase.RELEASED, Step.FAIL): Phase.RELEASED,
    (Phase.FAILED, Step.FAIL): Phase.FAILED,
}


def after(phase: Phase, step: Step) -> Phase:
    if (phase, step) not in TRANSITIONS:
        remedy = "; start a new round" if phase in (Phase.RELEASED, Phase.FAILED) else ""
        raise RoundError(f"cannot {step} in the phase '{phase}'{remedy}")
    return TRANSITIONS[phase, step]
