"""The aggregator's side of a round's encrypted metrics (spec §10)."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from secagg._util.binary import Bytes
from secagg.errors import MessageError, RoundError
from secagg.protocol.messages import metrics
from secagg.protocol.messages.announcement import Opening
from secagg.protocol.messages.framing import SignedBody, VerifiedBody
from secagg.protocol.messages.metrics import MetricsMessage, MetricsRequest
from secagg.protocol.metrics import Means
from secagg.wire.envelope import Subject
from secagg.wire.identity import Identity
from secagg.wire.sealing import SealingKey


class MetricsCollector:
    """Checks the clients' metrics messages, and makes the request for their means.

    It holds the round's sealing key, so a driver should let go of it when the round ends.
    """

    def __init__(self, identity: Identity, opening: Opening, key: SealingKey) -> None:
        self._identity, self._opening, self._key = identity, opening, key

    def check(self, message: Bytes, sender: bytes) -> int:
        """Check a message from `ClientRole.metrics_message`, and return its client's index."""
        verified = MetricsMessage.verified(message, self._opening)
        if verified.message.sender != sender:
            raise MessageError("stranger", "a client may send only its own metrics", party=sender)
        self._key.require_valid(verified.message.series)  # [K1], or its pads could not be removed
        return verified.client

    def exchange(self, messages: Collection[Bytes], holders: Sequence[bytes]) -> "MetricsExchange":
        """Ask a panel of the first of these `holders`. Raise a `RoundError` if they are too few.

        If that panel fails, another may be asked, but only about the same messages.
        """
        opening = self._opening
        indices = [opening.holders.index(holder) for holder in holders if holder in opening.holders]
        if len(indices) < (needed := opening.smallest_panel):
            raise RoundError(f"the metrics need {needed} key holders")
        verified = [MetricsMessage.verified(message, opening) for message in messages]
        verified.sort(key=lambda message: message.client)
        request = MetricsRequest(opening, sorted(indices[:needed]), verified)
        return MetricsExchange(self._identity, request, self._key)


class MetricsExchange:
    def __init__(self, identity: Identity, request: MetricsRequest, key: SealingKey) -> None:
        self._request, self._key, opening = request, key, request.opening
        self._round_id = metrics.metrics_id(opening)
        self._signed = SignedBody.of(identity, Subject.SUM, self._round_id, *request.chunks())
        self.panel = opening.identities(request.panel)

    def request(self, holder: bytes) -> Iterator[bytes]:
        """Return the messages for `KeyHolderRole.answer_metrics`."""
        return iter(self._signed.messages)

    def means(self, answers: Mapping[bytes, Sequence[Bytes]]) -> Means:
        """Add up the panel's answers, and remove the pads. This raises as `accept` does."""
        parts = [self._read(holder, answers[holder]) for holder in self.panel if holder in answers]
        if len(parts) < len(self.panel):  # [N10]
            raise RoundError("the metrics need the whole panel")
        pads = {message.client: self._pads(message) for message in self._request.messages}
        means = Means(
            too_few=sorted({n for own in pads.values() for n in own} - {*self._request.cohorts})
        )
        for (name, cohort), *terms in zip(self._request.cohorts.items(), *parts, strict=True):
            total = sum(terms) - sum(pads[message.client][name] for message in cohort)
            if (mean := metrics.mean_of(total, sum(message.degree for message in cohort))) is None:
                means.garbled.append(name)
            else:
                means.values[name], means.clients[name] = mean, len(cohort)
                means.degrees.update((message.client, message.degree) for message in cohort)
        return means

    def _pads(self, sent: MetricsMessage) -> dict[str, int]:
        message, opening = sent.message, self._request.opening
        pads = metrics.pads(self._key, message.series, opening, message.sender, len(sent.names))
        return dict(zip(sent.names, pads, strict=True))

    def _read(self, holder: bytes, messages: Sequence[Bytes]) -> list[int]:
        try:
            answer = VerifiedBody.of_answer(messages, holder, self._round_id, self._signed.digest)
            return metrics.read_numbers(answer.reader(), len(self._request.cohorts))
        except MessageError as error:
            error.party = holder
            raise
