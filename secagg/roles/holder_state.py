"""A key holder's state for one round, and its stored form."""

from dataclasses import dataclass, field
from typing import Self

from secagg._util.binary import Reader, blob, pack
from secagg.protocol.messages.announcement import Opening
from secagg.protocol.messages.proposal import Proposal
from secagg.protocol.phases import STORED, Phase
from secagg.wire.envelope import NOTHING, REQUESTS, Subject


@dataclass(frozen=True, repr=False)
class HeldShare:
    """One client's share, decrypted."""

    commitment: bytes  # the digest of the client's share commitment
    degree: int
    share: bytes
    projection: bytes  # the digest of the client's u, in a robust round


@dataclass(repr=False)
class HolderState:
    signed_proposal: bytes
    proposal: Proposal
    offer: bytes
    deadline: float  # in seconds since 1970
    key: bytes  # the private X25519 round key. It is empty once it is deleted
    phase: Phase = Phase.OPEN
    opening: Opening | None = None  # it arrives with the shares
    shares: dict[int, HeldShare] = field(default_factory=dict)  # by client index
    remembered: int = 0  # how many entries the memory had on the round's topic, at the offer
    # A pin records the one query, or the one sum, that the key holder serves in this round.
    query_pin: bytes = b""  # the query's panel and listing
    sum_pin: bytes = b""  # the digest of the sum's content
    # For each subject, the digest of the latest request, and the answer that it got.
    answers: dict[Subject, tuple[bytes, list[bytes]]] = field(default_factory=dict)

    def forget(self) -> None:
        self.key, self.shares, self.answers = b"", {}, {}

    def parts(self) -> tuple[bytes, bytes]:
        """Return the public part of the stored form, and the secret one."""
        public = [blob(self.signed_proposal), blob(self.offer)]
        public += [pack("dB", self.deadline, STORED.index(self.phase))]
        public += [blob(self.query_pin), blob(self.sum_pin), pack("?", self.opening is not None)]
        if self.opening is not None:
            public.append(self.opening.to_bytes())
            if self.proposal.primes is not None:
                public.append(blob(self.opening.stage))
        for subject in REQUESTS:
            digest, messages = self.answers.get(subject, (NOTHING, []))
            public += [digest, pack("B", len(messages)), *map(blob, messages)]
        if self.proposal.safeguards:
            public.append(pack("I", self.remembered))
        secret = [blob(self.key), pack("I", len(self.shares))]
        for client, held in self.shares.items():
            secret += [pack("I32sQ", client, held.commitment, held.degree), blob(held.share)]
            secret.append(held.projection)
        return b"".join(public), b"".join(secret)

    @classmethod
    def read(cls, public: Reader, secret: Reader) -> Self:
        # The key holder checked the proposal's sender when it accepted it, and has sealed it since.
        proposal = Proposal.verified(signed := bytes(public.blob()), None)
        offer, deadline, key = bytes(public.blob()), public.one("d"), bytes(secret.blob())
        state = cls(signed, proposal, offer, deadline, key, public.choice(STORED))
        state.query_pin, state.sum_pin = bytes(public.blob()), bytes(public.blob())
        if public.flag():
            opening = Opening.read(public, proposal)
            state.opening = opening.at(bytes(public.blob())) if proposal.primes else opening
        for subject in REQUESTS:
            digest, count = public.unpack("32sB")
            if count:
                state.answers[subject] = digest, [bytes(public.blob()) for _ in range(count)]
            elif digest != NOTHING:
                raise public.malformed("a request has no answer")
        state.remembered = public.one("I") if proposal.safeguards else 0
        for _ in range(secret.one("I")):
            client, commitment, degree = secret.unpack("I32sQ")
            if client in state.shares:
                raise secret.malformed("a client is repeated")
            share, size = bytes(secret.blob()), proposal.secrets.projection_bytes
            projection = bytes(secret.take(size if proposal.safeguards else 0))
            state.shares[client] = HeldShare(commitment, degree, share, projection)
        public.end()
        secret.end()
        return state
