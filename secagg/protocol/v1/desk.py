"""`Desk`: what the aggregator's exchanges work from, once the round has closed."""

from dataclasses import dataclass

from secagg._util.binary import Bytes
from secagg.errors import MessageError, RoundError
from secagg.protocol.choice import Tally
from secagg.protocol.intake import Intake
from secagg.protocol.interface import Answer, Answers, Exchange, Opener
from secagg.protocol.v1.messages import ENVELOPE, Announcement
from secagg.wire.envelope import Series, SeriesWriter, Subject


@dataclass(frozen=True, repr=False)
class Desk:
    opener: Opener
    announcement: Announcement
    intake: Intake
    tally: Tally

    def request(self, subject: Subject, head: bytes) -> SeriesWriter:
        identity, round_id = self.opener.identity, self.announcement.round_id
        return SeriesWriter(ENVELOPE, identity, subject, round_id, head)

    @property
    def key_holder(self) -> bytes:
        return self.announcement.proposal.key_holder

    def sole(self, answers: Answers) -> list[Bytes]:
        if self.key_holder not in answers:
            raise RoundError("the key holder has not answered", remedies=["ask it again"])
        return answers[self.key_holder]

    def answer_to(self, request: SeriesWriter, answer: list[Bytes], subject: Subject) -> Series:
        key_holder, round_id = self.key_holder, self.announcement.round_id
        series = Series(ENVELOPE, answer, key_holder, round_id, subject)
        if series.head.series != request.digest:
            raise MessageError("wrong-round", "the answer is to another request", party=key_holder)
        return series


class Asking(Exchange[Answer]):
    """An exchange with the one key holder."""

    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self.panel = (desk.key_holder,)
