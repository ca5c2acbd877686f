"""The JSON with which the aggregator tells sites and key holders what is going on.

Only TLS vouches for it, so a party uses it to decide when to act, and never what to trust.
"""

from typing import Literal, NotRequired, TypedDict

TaskKind = Literal["offer", "answer", "metrics"]
BEFORE_RANGES = ("stating", "ranging")  # the phases in which a site waits with its upload
UNCLOSED = (*BEFORE_RANGES, "open")  # those in which a site may join
# Why a site refuses a round. It sends only the key, so nothing of its own can reach the records.
REFUSAL_CAUSES = {
    "parties": "its federation file has other sites or key holders than the round",
    "rule": "its federation file has another rule or server optimiser than the round",
    "options": "its federation file has other options in [round] or [privacy] than the round",
    "version": "it runs another release of secagg",
    "budget": "its privacy budget does not allow the round",
    "joined": "its state has another announcement under this round's number",
    "history": "the model or the records are not what it has verified before",
    "result": "the model does not verify as the true result of the rounds before",
}
MOST_FINGERPRINTS = 1024  # of a site's, in one round


def is_phrase(text: object) -> bool:
    """Return whether a fingerprint may have this name or digest. A record may quote the name."""
    return isinstance(text, str) and text.isprintable() and len(text.encode()) <= 200


class UploadStatus(TypedDict):
    attempt: int
    received: int  # how many of the segments
    segments: int


class StatementStatus(TypedDict):
    attempt: int
    receipt: str | None  # names the statement, once it is complete


class FileStatus(TypedDict):
    """Where the aggregator's federation file stands. A version is named by its fingerprint."""

    in_effect: str
    proposed: str | None  # a change that has not taken effect yet
    awaited: list[str]  # the names of the parties that have yet to accept it
    awaits_caller: bool
    earlier_round: int | None  # the open round, if it keeps an earlier version


class RoundStatus(TypedDict):
    """An announced round, as one caller sees it."""

    round: int
    phase: str  # a `Phase`
    seconds_left: int  # the caller's own time to send, or else the longest of any awaited site
    joined: bool  # False until a site joins, and so starts the round's time
    sent: list[str]  # the sites' names
    awaited: list[str]  # those whose statements, or after the ranges whose uploads, are due
    refused: dict[str, str]  # why sites have refused the round, by name
    seated: bool  # whether the round expects something of the caller
    rejection: str | None  # why the round has rejected the caller's update
    statement: StatementStatus | None  # the caller's own
    upload: UploadStatus | None  # the caller's own
    receipt: str | None  # names that upload, once it is complete


class Status(TypedDict):
    """The answer of /v1/status. During a training round it has the keys of `RoundStatus` too."""

    round: int | None
    phase: str  # "waiting", "paused" or "finished" if `round` is None
    ended: int  # as in the `Checkpoint`, like the next five
    released: int
    model: int
    kept: list[int]  # only those that the caller may fetch
    rollback: int | None
    evaluated: int | None
    paused: bool
    trains: bool  # whether the federation has a model
    sums: int  # how many sums are done
    sum: str | None  # what the sites' calls for a sum wait for, if there are any
    evaluation: RoundStatus | None  # an open evaluation, which leaves `round` at None
    request: TaskKind | None  # what the key holders are being asked for
    awaited_holders: list[str]  # the names of those whose answers to that are due
    problem: str | None  # what holds the round up
    health: list[str]
    file: FileStatus
    serial: int  # a caller passes this back to wait for a change
    seconds_left: NotRequired[int]
    joined: NotRequired[bool]
    sent: NotRequired[list[str]]
    awaited: NotRequired[list[str]]
    refused: NotRequired[dict[str, str]]
    seated: NotRequired[bool]
    rejection: NotRequired[str | None]
    statement: NotRequired[StatementStatus | None]
    upload: NotRequired[UploadStatus | None]
    receipt: NotRequired[str | None]


class TaskStatus(TypedDict):
    id: str
    kind: TaskKind
    word: bool  # whether a cohort attestation is wanted with the answer


class Duty(TypedDict):
    proposal: str | None  # the SHA-256 of the only proposal whose keys are still needed
    task: TaskStatus | None


class KeyHolderStatus(Duty):
    """The answer of /v1/duty: what is due for the rounds of training, and for the sums."""

    serial: int
    sums: Duty
    file: FileStatus


class SumStatus(TypedDict):
    """The answer to a site's call for a sum. It is "open" while the site's upload is due."""

    state: Literal["waiting", "open", "done", "conflict", "failed"]
    sum: int | None  # its number, if it is open or done
    attempt: int  # of the upload that is due
    awaited: list[str]  # the sites that have not asked for it, or have not sent to it
    problem: str | None  # what holds it up, or has ended the call
