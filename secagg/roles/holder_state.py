"""A key holder's state, and its stored form."""

from dataclasses import dataclass, field
from typing import Self

from secagg._util.binary import Bytes, blob, pack
from secagg.protocol.journal import Saved
from secagg.protocol.phases import STORED_NUMBERS, Phase, read_phase
from secagg.protocol.messages.opening import Opened, Proposal
from secagg.wire.envelope import NOTHING, REQUESTS, Subject


@dataclass(frozen=True, repr=False)
class Held:
    """One client's share, opened."""

    ticket: bytes  # a digest
    degree: int
    share: bytes


@dataclass(repr=False)
class State:
    offer: bytes
    deadline: float  # in seconds since 1970
    key: bytes  # the round key, and nothing once it is deleted
    phase: Phase = Phase.OPEN
    opened: Opened | None = None
    held: dict[int, Held] = field(default_factory=dict)  # by seat
    # The pins: the query's panel and listing, as they came, and a digest of the sum's content.
    measured: bytes = b""
    summed: bytes = b""
    # For each subject, the latest request's digest and its answer.
    answers: dict[Subject, tuple[bytes, list[bytes]]] = field(default_factory=dict)

    def forget(self) -> None:
        self.key, self.held, self.answers = b"", {}, {}

    def parts(self) -> tuple[list[Bytes], bytes]:
        """The public parts, and the secret one."""
        public: list[Bytes] = [
            blob(self.offer),
            pack("dB", self.deadline, STORED_NUMBERS[self.phase]),
        ]
        public += [blob(self.measured), blob(self.summed), pack("?", self.opened is not None)]
        if self.opened is not None:
            public.append(self.opened.to_bytes())
        for subject in REQUESTS:
            digest, messages = self.answers.get(subject, (NOTHING, []))
            public += [digest, pack("B", len(messages)), *map(blob, messages)]
        secret = [blob(self.key), pack("I", len(self.held))]
        for seat, held in self.held.items():
            secret += [pack("I32sQ", seat, held.ticket, held.degree), blob(held.share)]
        return public, b"".join(secret)

    @classmethod
    def read(cls, saved: Saved, proposal: Proposal) -> Self:
        public, secret = saved.public, saved.secret
        state = cls(bytes(public.blob()), public.one("d"), bytes(secret.blob()), read_phase(public))
        state.measured, state.summed = bytes(public.blob()), bytes(public.blob())
        if public.flag():
            state.opened = Opened.read(public, proposal)
        for subject in REQUESTS:
            digest, count = public.unpack("32sB")
            if count:
                state.answers[subject] = digest, [bytes(public.blob()) for _ in range(count)]
            elif digest != NOTHING:
                raise public.malformed("a request has no answer")
        for _ in range(secret.one("I")):
            seat, ticket, degree = secret.unpack("I32sQ")
            if seat in state.held:
                raise secret.malformed("a seat is repeated")
            state.held[seat] = Held(ticket, degree, bytes(secret.blob()))
        public.end()
        secret.end()
        return state
