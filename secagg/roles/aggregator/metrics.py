"""The aggregator's side of a round's metrics."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from secagg._util.binary import Bytes
from secagg.errors import MessageError, RoundError
from secagg.protocol.metrics import Evaluation, Means, Poll
from secagg.protocol.messages import metrics
from secagg.protocol.messages.framing import Received, Written
from secagg.protocol.messages.metrics import Request, Slip
from secagg.protocol.messages.opening import Opened
from secagg.wire.envelope import NOTHING, Subject
from secagg.wire.identity import Identity
from secagg.wire.sealing import SealingKey


class Evaluating(Evaluation):
    def __init__(self, identity: Identity, opened: Opened, key: SealingKey) -> None:
        self._identity, self._opened, self._key = identity, opened, key

    def seat_of(self, slip: Bytes, sender: bytes) -> int:
        verified = Slip.verified(slip, self._opened)
        if verified.message.sender != sender:
            raise MessageError("stranger", "a client may send only its own metrics", party=sender)
        self._key.agree(verified.message.series, NOTHING, b"")  # else it has no pads
        return verified.seat

    def poll(self, slips: Collection[Bytes], holders: Sequence[bytes]) -> "Polling":
        opened = self._opened
        places = [opened.holders.index(holder) for holder in holders if holder in opened.holders]
        if len(places) < (needed := opened.smallest_panel):
            raise RoundError(f"the metrics need {needed} key holders")
        verified = sorted((Slip.verified(r, opened) for r in slips), key=lambda r: r.seat)
        return Polling(
            self._identity, Request(opened, sorted(places[:needed]), verified), self._key
        )


class Polling(Poll):
    def __init__(self, identity: Identity, request: Request, key: SealingKey) -> None:
        self._request, self._key, opened = request, key, request.opened
        self._round_id = metrics.metrics_id(opened)
        self._written = Written.of(identity, Subject.SUM, self._round_id, *request.chunks())
        self._cohorts = metrics.cohorts_of(request.slips, opened.proposal.terms.min_clients)
        self.panel = opened.identities(request.panel)

    def request(self, holder: bytes) -> Iterator[bytes]:
        return iter(self._written.messages)

    def means(self, answers: Mapping[bytes, Sequence[Bytes]]) -> Means:
        parts = [self._read(holder, answers[holder]) for holder in self.panel if holder in answers]
        if len(parts) < len(self.panel):
            raise RoundError("the metrics need the whole panel")
        pads = {slip.seat: self._pads(slip) for slip in self._request.slips}
        means = Means(too_few=sorted({n for own in pads.values() for n in own} - {*self._cohorts}))
        for (name, cohort), *terms in zip(self._cohorts.items(), *parts, strict=True):
            total = sum(terms) - sum(pads[slip.seat][name] for slip in cohort)
            if (mean := metrics.mean_of(total, sum(slip.degree for slip in cohort))) is None:
                means.garbled.append(name)
            else:
                means.values[name], means.clients[name] = mean, len(cohort)
                means.degrees.update((slip.seat, slip.degree) for slip in cohort)
        return means

    def _pads(self, slip: Slip) -> dict[str, int]:
        message, opened = slip.message, self._request.opened
        pads = metrics.pads(self._key, message.series, opened, message.sender, len(slip.names))
        return dict(zip(slip.names, pads, strict=True))

    def _read(self, holder: bytes, messages: Sequence[Bytes]) -> list[int]:
        try:
            answer = Received.of(messages, holder, self._round_id, Subject.ANSWER)
            if answer.head.series != self._written.digest:
                raise MessageError("wrong-round", "the answer is to another request")
            return metrics.read_numbers(answer.reader(), len(self._cohorts))
        except MessageError as error:
            error.party = holder
            raise
