"""Encrypted metrics: named numbers from each client, of which only means come out (spec §10).

They travel beside a round and share only its X25519 keys, so they can neither sway it nor fail it.
A client adds a pad that only the aggregator can remove, and shares the sum among the key holders.
"""

import math
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Self

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from secagg._util.binary import Bytes, Reader, blob, pack, text
from secagg.errors import MessageError
from secagg.protocol.cohort import hides
from secagg.protocol.messages.announcement import Opening
from secagg.protocol.messages.framing import digest_of, flags
from secagg.protocol.messages.proposal import Proposal
from secagg.protocol.messages.requests import read_panel
from secagg.protocol.metrics import LARGEST, MOST_METRICS, is_name
from secagg.protocol.parameters import MAX_DEGREE
from secagg.protocol.repeats import ServedSum
from secagg.wire.envelope import Message, Subject, signed
from secagg.wire.identity import Identity
from secagg.wire.sealing import SealingKey

PRIME = 2**255 - 19
SCALE = 2**100  # with the limits on a value, a sample count and the roster, a sum is below 2^212
# A precise mean of a few short numbers, such as accuracies, could be split into its terms.
_BLUR = 11  # bits below the value
_SIZE, _TAG = 32, 16  # bytes of a number, and of AES-GCM's tag
_NONCE = bytes(12)  # each holder's shares are encrypted under a key of their own


def metrics_id(opening: Opening) -> bytes:
    """Return what these messages have as their round's id, so that no other step takes them."""
    return digest_of("metrics", opening.round_id)


def packed(numbers: Iterable[int]) -> bytes:
    return b"".join((number % PRIME).to_bytes(_SIZE, "little") for number in numbers)


def read_numbers(reader: Reader, count: int) -> list[int]:
    numbers = [int.from_bytes(reader.take(_SIZE), "little") for _ in range(count)]
    reader.end()
    return numbers


def _drawn(seed: bytes, count: int) -> list[int]:
    stream = blake3(key=seed).digest(64 * count)
    return [int.from_bytes(stream[at : at + 64], "little") for at in range(0, len(stream), 64)]


def pads(own: SealingKey, peer: bytes, opening: Opening, sender: bytes, count: int) -> list[int]:
    """Return a client's pads. They keep c + 1 key holders from reading its numbers."""
    return _drawn(own.agree(peer, opening.round_id, sender, b"secagg metric pad 2"), count)


def _cipher(own: SealingKey, peer: bytes, opening: Opening, sender: bytes, holder: int) -> AESGCM:
    context = sender + opening.holders[holder]
    return AESGCM(own.agree(peer, opening.round_id, context, b"secagg metric share 2"))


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
class MetricsMessage:
    """One client's metrics. Its sample count and the metrics' names are in clear."""

    data: bytes
    message: Message
    client: int
    degree: int
    names: tuple[str, ...]
    encrypted: tuple[Bytes, ...]  # the shares, by holder index

    @staticmethod
    def signed_by(
        identity: Identity, opening: Opening, values: Mapping[str, float], degree: int
    ) -> bytes:
        key, names = SealingKey(os.urandom(32)), sorted(values)
        own_pads = pads(key, opening.proposal.sealing_key, opening, identity.public, len(names))
        shares = [
            _dealt(_encoded(values[name], degree) + pad, len(opening.offers), opening.colluding)
            for name, pad in zip(names, own_pads, strict=True)
        ]
        body = [heading := _heading(degree, names)]
        for holder, offer in enumerate(opening.offers):
            cipher = _cipher(key, offer.key, opening, identity.public, holder)
            body.append(cipher.encrypt(_NONCE, packed(row[holder] for row in shares), heading))
        return signed(identity, Subject.UPLOAD, metrics_id(opening), *body, series=key.public)

    @classmethod
    def verified(cls, data: Bytes, opening: Opening) -> Self:
        message, parameters = Message.parse(data, Subject.UPLOAD), opening.proposal.parameters
        if (client := opening.proposal.indices.get(message.sender)) is None:  # [E4]
            cause = f"{message.sender.hex()[:8]} has metrics here, and is not on the roster"
            raise MessageError("stranger", cause, party=message.sender)
        reader = message.verify(message.sender, metrics_id(opening)).reader()
        degree, count = reader.unpack("QB")
        # [N1]
        if message.index or not (1 <= degree <= MAX_DEGREE and 1 <= count <= MOST_METRICS):
            raise reader.malformed("its index, its degree or its number of metrics is out of range")
        if max(parameters.degrees) > 1 and not parameters.allows(client, degree):
            raise reader.malformed("the round's parameters do not allow its degree")
        names = [reader.text() for _ in range(count)]
        if names != sorted(set(names)) or not all(map(is_name, names)):  # [N2]
            raise reader.malformed("a metric's name is repeated, out of order, or not allowed")
        encrypted = tuple(reader.take(_SIZE * count + _TAG) for _ in opening.offers)
        reader.end()
        return cls(bytes(data), message, client, degree, tuple(names), encrypted)

    def shares(self, opening: Opening, holder: int, key: SealingKey) -> dict[str, int]:
        """Decrypt this holder's share of each metric."""
        sender, heading = self.message.sender, _heading(self.degree, self.names)
        try:
            cipher = _cipher(key, self.message.series, opening, sender, holder)
            shares = cipher.decrypt(_NONCE, self.encrypted[holder], heading)
        except InvalidTag:  # [N6]
            cause = f"the metrics of {sender.hex()[:8]} do not open"
            raise MessageError("malformed", cause, party=sender) from None
        numbers = read_numbers(Reader(shares, "the metrics' shares"), len(self.names))
        return dict(zip(self.names, numbers, strict=True))


def mean_of(total: int, degree: int) -> float | None:
    """Decode a sum to the three digits that the blur leaves. Return None if it is out of range."""
    mean = ((total + PRIME // 2) % PRIME - PRIME // 2) / (degree * SCALE)
    return float(f"{mean:.3g}") if abs(mean) <= 1.001 * LARGEST else None  # [N11]


@dataclass(frozen=True, repr=False)
class MetricsRequest:
    """The aggregator's request for each name's sum over these messages."""

    opening: Opening
    panel: list[int]
    messages: list[MetricsMessage]  # in the order of their clients

    def chunks(self) -> list[Bytes]:
        head = self.opening.to_bytes(), flags(self.panel, len(self.opening.offers))
        return [*head, pack("I", len(self.messages)), *(blob(each.data) for each in self.messages)]

    @classmethod
    def read(cls, reader: Reader, proposal: Proposal, offer: bytes) -> Self:
        """Read a request as the key holder that made this `offer`."""
        opening = Opening.read(reader, proposal)
        if offer not in (offers := [each.message for each in opening.offers]):  # [N3]
            raise MessageError("wrong-round", "the metrics are for another key holder, or key")
        panel = read_panel(reader, opening, offers.index(offer), opening.smallest_panel)
        messages = [MetricsMessage.verified(reader.blob(), opening) for _ in range(reader.one("I"))]
        reader.end()
        if (clients := [message.client for message in messages]) != sorted(set(clients)):  # [N4]
            raise MessageError("duplicate", "a client's metrics are counted twice, or out of order")
        return cls(opening, panel, messages)

    @property
    def content(self) -> bytes:
        """The digest that a key holder pins. It covers everything but the panel."""
        digests = (each.message.digest for each in self.messages)
        return digest_of("evaluation", self.opening.round_id, *digests)

    @cached_property
    def cohorts(self) -> dict[str, list[MetricsMessage]]:
        """The messages in each name's sum, by name in ascending order.

        A name is left out if too few clients have it, or if one client would dominate its mean.
        """
        rule, cohorts = self.opening.repeat_rule, {}
        having = defaultdict[str, list[MetricsMessage]](list)
        for message in self.messages:
            for name in message.names:
                having[name].append(message)
        for name, cohort in sorted(having.items()):
            if hides([each.degree for each in cohort], rule.min_clients, rule.allow_dominance):
                cohorts[name] = cohort
        return cohorts

    @property
    def sums(self) -> set[ServedSum]:
        return {
            ServedSum.of(name, {each.message.sender: each.degree for each in cohort})
            for name, cohort in self.cohorts.items()
        }

    def answer(self, holder: bytes, key: SealingKey, digest: bytes) -> bytes:
        """Return λ times each sum, under masks that cancel only if the whole panel answers."""
        opening, own = self.opening, self.opening.holders.index(holder)
        shares = {each.client: each.shares(opening, own, key) for each in self.messages}
        factor, cohorts = _lagrange(self.panel, own), self.cohorts
        sums = [factor * sum(shares[m.client][name] for m in ms) for name, ms in cohorts.items()]
        for other in set(self.panel) - {own}:
            context = b"".join([*opening.identities(sorted((own, other))), digest])
            peer, sign = opening.offers[other].key, 1 if own < other else -1
            seed = key.agree(peer, opening.round_id, context, b"secagg metric mask 2")
            sums = [x + sign * mask for x, mask in zip(sums, _drawn(seed, len(sums)), strict=True)]
        return packed(sums)  # [N9]
