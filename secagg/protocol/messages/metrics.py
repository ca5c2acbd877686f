"""Metrics: a few named numbers from each client, of which only weighted means come out.

They go beside a round and share nothing with it but the parties' round keys, so they can neither
sway nor fail it. A client adds a pad that only the aggregator can take off, and Shamir-shares the
sum among the key holders. protocols/metrics.md specifies this.
"""

import math
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from secagg._util.binary import Bytes, Reader, blob, pack, text
from secagg.errors import MessageError, RoundError
from secagg.protocol.choice import towering
from secagg.protocol.metrics import LARGEST, MOST_METRICS, is_name
from secagg.protocol.parameters import MAX_DEGREE
from secagg.protocol.messages.framing import ENVELOPE, digest_of
from secagg.protocol.messages.opening import Opened, Proposal
from secagg.protocol.messages.requests import flags, read_panel
from secagg.rules.base import require_cohort
from secagg.wire.envelope import Message, Subject
from secagg.wire.identity import Identity
from secagg.wire.sealing import SealingKey

PRIME = 2**255 - 19
SCALE = 2**100  # with the limits on a value, a degree and the roster, a sum stays below 2^212
# An exact sum of float32 numbers could be split into its terms, so each is blurred by half a step.
_BLUR = 24  # bits below the value
_SIZE, _TAG = 32, 16  # bytes of a number, and of a box's tag
_NONCE = bytes(12)  # each box has a key of its own


def metrics_id(opened: Opened) -> bytes:
    """It stands in the round's place in the envelope, so no other step takes these messages."""
    return digest_of("metrics", opened.round_id)


def packed(numbers: Iterable[int]) -> bytes:
    return b"".join((number % PRIME).to_bytes(_SIZE, "little") for number in numbers)


def read_numbers(reader: Reader, count: int) -> list[int]:
    numbers = [int.from_bytes(reader.take(_SIZE), "little") for _ in range(count)]
    reader.end()
    return numbers


def _drawn(seed: bytes, count: int) -> list[int]:
    stream = blake3(key=seed).digest(64 * count)
    return [int.from_bytes(stream[at : at + 64], "little") for at in range(0, len(stream), 64)]


def pads(own: SealingKey, peer: bytes, opened: Opened, sender: bytes, count: int) -> list[int]:
    """Without them, c + 1 key holders could read a client's numbers without the aggregator."""
    return _drawn(own.agree(peer, opened.round_id, sender, b"secagg metric pad 2"), count)


def _cipher(own: SealingKey, peer: bytes, opened: Opened, sender: bytes, place: int) -> AESGCM:
    context = sender + opened.holders[place]
    return AESGCM(own.agree(peer, opened.round_id, context, b"secagg metric share 2"))


def _encoded(value: float, degree: int) -> int:
    exact = round(Fraction(value) * degree * SCALE)
    blur = abs(exact) >> _BLUR
    return exact - blur + secrets.randbelow(2 * blur + 1)


def _dealt(secret: int, holders: int, colluding: int) -> list[int]:
    terms = [secret, *(secrets.randbelow(PRIME) for _ in range(colluding))]
    return [sum(a * x**power for power, a in enumerate(terms)) for x in range(1, holders + 1)]


def _lagrange(panel: Sequence[int], own: int) -> int:
    return math.prod((h + 1) * pow(h - own, -1, PRIME) for h in panel if h != own) % PRIME


def _heading(degree: int, names: Sequence[str]) -> bytes:
    return pack("QB", degree, len(names)) + b"".join(map(text, names))


@dataclass(frozen=True, repr=False)
class Slip:
    """One client's metrics. Its degree and their names are in clear."""

    data: bytes
    message: Message
    seat: int
    degree: int
    names: tuple[str, ...]
    boxes: tuple[Bytes, ...]

    @staticmethod
    def signed_by(
        identity: Identity, opened: Opened, values: Mapping[str, float], degree: int
    ) -> bytes:
        key, proposal, names = SealingKey(os.urandom(32)), opened.proposal, sorted(values)
        own_pads = pads(key, proposal.sealing_key, opened, identity.public, len(names))
        shares = [
            _dealt(_encoded(values[name], degree) + pad, len(opened.offers), proposal.colluding)
            for name, pad in zip(names, own_pads, strict=True)
        ]
        body = [heading := _heading(degree, names)]
        for place, offer in enumerate(opened.offers):
            cipher = _cipher(key, offer.key, opened, identity.public, place)
            body.append(cipher.encrypt(_NONCE, packed(row[place] for row in shares), heading))
        frame = identity, Subject.UPLOAD, metrics_id(opened)
        return ENVELOPE.signed(*frame, *body, series=key.public)

    @classmethod
    def verified(cls, data: Bytes, opened: Opened) -> Self:
        message = ENVELOPE.parse(data, Subject.UPLOAD)
        if (seat := opened.proposal.outline.members.get(message.sender)) is None:
            cause = f"{message.sender.hex()[:8]} has metrics here, and is not on the roster"
            raise MessageError("stranger", cause, party=message.sender)
        reader = message.verify(message.sender, metrics_id(opened)).reader()
        degree, count = reader.unpack("QB")
        if message.index or not (1 <= degree <= MAX_DEGREE and 1 <= count <= MOST_METRICS):
            raise reader.malformed("its index, its degree or its number of metrics is out of range")
        terms = opened.proposal.terms
        if max(terms.degrees) > 1 and not terms.allows(seat, degree):
            raise reader.malformed("the round's terms do not allow its degree")
        names = [reader.text() for _ in range(count)]
        if names != sorted(set(names)) or not all(map(is_name, names)):
            raise reader.malformed("a metric's name is repeated, out of order, or not allowed")
        boxes = tuple(reader.take(_SIZE * count + _TAG) for _ in opened.offers)
        reader.end()
        return cls(bytes(data), message, seat, degree, tuple(names), boxes)

    def shares(self, opened: Opened, place: int, key: SealingKey) -> dict[str, int]:
        sender, heading = self.message.sender, _heading(self.degree, self.names)
        try:
            cipher = _cipher(key, self.message.series, opened, sender, place)
            box = cipher.decrypt(_NONCE, self.boxes[place], heading)
        except InvalidTag:
            cause = f"the metrics of {sender.hex()[:8]} do not open"
            raise MessageError("malformed", cause, party=sender) from None
        numbers = read_numbers(Reader(box, "a box"), len(self.names))
        return dict(zip(self.names, numbers, strict=True))


def cohorts_of(slips: Iterable[Slip], min_clients: int) -> dict[str, list[Slip]]:
    """By name, in order, the slips that are summed. A name that hides too few is left out."""
    having, cohorts = defaultdict[str, list[Slip]](list), {}
    for slip in slips:
        for name in slip.names:
            having[name].append(slip)
    for name, cohort in sorted(having.items()):
        degrees = np.array([slip.degree for slip in cohort], float)
        degrees[towering(degrees, min_clients, min_clients)] = 0
        try:
            require_cohort(degrees, min_clients)
        except RoundError:
            continue
        cohorts[name] = [slip for slip, kept in zip(cohort, degrees, strict=True) if kept]
    return cohorts


def mean_of(total: int, degree: int) -> float | None:
    """None if no valid values add up to this. The blur leaves seven digits."""
    mean = ((total + PRIME // 2) % PRIME - PRIME // 2) / (degree * SCALE)
    return float(f"{mean:.7g}") if abs(mean) <= 1.001 * LARGEST else None


@dataclass(frozen=True, repr=False)
class Request:
    """The aggregator's request for each name's sum over these slips."""

    opened: Opened
    panel: list[int]
    slips: list[Slip]  # by seat

    def chunks(self) -> list[Bytes]:
        head = self.opened.to_bytes(), flags(self.panel, len(self.opened.offers))
        return [*head, pack("I", len(self.slips)), *(blob(each.data) for each in self.slips)]

    @classmethod
    def read(cls, reader: Reader, proposal: Proposal, offer: bytes) -> Self:
        """For the key holder that made this `offer`."""
        opened = Opened.read(reader, proposal)
        if offer not in (offers := [each.message for each in opened.offers]):
            raise MessageError("wrong-round", "the metrics are for another key holder, or key")
        panel = read_panel(reader, opened, offers.index(offer), opened.smallest_panel)
        slips = [Slip.verified(reader.blob(), opened) for _ in range(reader.one("I"))]
        reader.end()
        if (seats := [slip.seat for slip in slips]) != sorted(set(seats)):
            raise MessageError("duplicate", "a client's metrics are counted twice, or out of order")
        return cls(opened, panel, slips)

    @property
    def content(self) -> bytes:
        """What a key holder pins: all but the panel."""
        digests = (slip.message.digest for slip in self.slips)
        return digest_of("evaluation", self.opened.round_id, *digests)

    def answer(self, holder: bytes, key: SealingKey, digest: bytes) -> bytes:
        """λ times the sums, under masks that cancel only if the whole panel answers this."""
        opened, own = self.opened, self.opened.holders.index(holder)
        cohorts = cohorts_of(self.slips, opened.proposal.terms.min_clients)
        shares = {slip.seat: slip.shares(opened, own, key) for slip in self.slips}
        factor = _lagrange(self.panel, own)
        sums = [factor * sum(shares[r.seat][name] for r in rs) for name, rs in cohorts.items()]
        for other in set(self.panel) - {own}:
            context = b"".join([*opened.identities(sorted((own, other))), digest])
            peer, sign = opened.offers[other].key, 1 if own < other else -1
            seed = key.agree(peer, opened.round_id, context, b"secagg metric mask 2")
            sums = [x + sign * mask for x, mask in zip(sums, _drawn(seed, len(sums)), strict=True)]
        return packed(sums)
