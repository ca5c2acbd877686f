"""The phases of a round, and the steps that lead from one to the next (spec §8)."""

import enum

from secagg.errors import RoundError
from secagg.protocol.modes import Mode


class Phase(enum.StrEnum):
    PROPOSED = "proposed"
    STATING = "stating"  # the clients state the sizes of their updates
    RANGING = "ranging"  # the largest of those wait to be decrypted
    OPEN = "open"
    CLOSED = "closed"  # a robust round waits to be measured
    SELECTED = "selected"  # the sum waits to be decrypted
    RELEASED = "released"
    FAILED = "failed"


# A key holder's phase is stored as its index here, so append a new one wherever it comes.
STORED = (Phase.PROPOSED, Phase.OPEN, Phase.CLOSED, Phase.SELECTED, Phase.RELEASED, Phase.FAILED)


class Step(enum.StrEnum):
    OPEN = "open the round"
    OPEN_STATEMENTS = "open the round for statements"
    CLOSE_STATEMENTS = "close the statements"
    SET_RANGES = "set the ranges"
    UPLOAD = "take an upload"
    CLOSE_LINEAR = "close the round"
    CLOSE_ROBUST = "close the robust round"
    SHARE = "hand over the key shares"
    MEASURE = "measure the updates"
    RELEASE = "release a result"
    FAIL = "abort the round"


TRANSITIONS = {
    (Phase.PROPOSED, Step.OPEN): Phase.OPEN,
    (Phase.PROPOSED, Step.OPEN_STATEMENTS): Phase.STATING,
    (Phase.STATING, Step.UPLOAD): Phase.STATING,
    (Phase.STATING, Step.CLOSE_STATEMENTS): Phase.RANGING,
    (Phase.RANGING, Step.SHARE): Phase.RANGING,
    (Phase.RANGING, Step.SET_RANGES): Phase.OPEN,
    (Phase.OPEN, Step.UPLOAD): Phase.OPEN,
    (Phase.OPEN, Step.CLOSE_LINEAR): Phase.SELECTED,
    (Phase.OPEN, Step.CLOSE_ROBUST): Phase.CLOSED,
    (Phase.CLOSED, Step.SHARE): Phase.CLOSED,
    (Phase.SELECTED, Step.SHARE): Phase.SELECTED,
    (Phase.CLOSED, Step.MEASURE): Phase.SELECTED,
    (Phase.SELECTED, Step.RELEASE): Phase.RELEASED,
    (Phase.PROPOSED, Step.FAIL): Phase.FAILED,
    (Phase.STATING, Step.FAIL): Phase.FAILED,
    (Phase.RANGING, Step.FAIL): Phase.FAILED,
    (Phase.OPEN, Step.FAIL): Phase.FAILED,
    (Phase.CLOSED, Step.FAIL): Phase.FAILED,
    (Phase.SELECTED, Step.FAIL): Phase.FAILED,
    # Aborting is always safe, and takes back no release.
    (Phase.RELEASED, Step.FAIL): Phase.RELEASED,
    (Phase.FAILED, Step.FAIL): Phase.FAILED,
}


def closing_step(mode: Mode) -> Step:
    return Step.CLOSE_ROBUST if mode is Mode.ROBUST else Step.CLOSE_LINEAR


def out_of_phase(action: str, phase: Phase) -> RoundError:
    remedies = ["start a new round"] if phase in (Phase.RELEASED, Phase.FAILED) else []
    return RoundError(f"cannot {action} in the phase '{phase}'", remedies=remedies)


def after(phase: Phase, step: Step) -> Phase:
    """Return the phase that follows, or raise if the step is not allowed now."""
    if (phase, step) not in TRANSITIONS:  # [T1]
        raise out_of_phase(step, phase)
    return TRANSITIONS[phase, step]
