"""The key holders' offers, and the announcement that carries them to the clients (spec §3)."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from secagg._util.binary import Bytes, Reader, blob, pack
from secagg.errors import MessageError, UsageError
from secagg.protocol.messages.framing import digest_of
from secagg.protocol.messages.proposal import Proposal, extensions, read_extensions
from secagg.protocol.parameters import Parameters
from secagg.protocol.repeats import RepeatRule
from secagg.protocol.sizes import ciphertext_counts, key_count, key_primes
from secagg.weights.layout import Layout
from secagg.wire.envelope import NOTHING, Message, Subject, signed
from secagg.wire.identity import Identity, public_identity

_BOUNDS = 1  # the tag of the description's one extension
STATEMENTS = NOTHING  # the stage of the statements. That of the uploads is the ranges' digest


@dataclass(frozen=True)
class Offer:
    """A key holder's acceptance of a proposal, with its fresh X25519 key for the round."""

    holder: bytes
    key: bytes
    message: bytes

    @staticmethod
    def signed_by(identity: Identity, proposal: Proposal, key: bytes) -> bytes:
        return signed(identity, Subject.OFFER, proposal.digest, key)

    @classmethod
    def verified(cls, data: Bytes, proposal: Proposal) -> Self:
        message = Message.parse(data, Subject.OFFER)
        if (holder := message.sender) not in proposal.committee.members:  # [E4]
            cause = f"{holder.hex()[:8]} makes an offer, and is not one of the key holders"
            raise MessageError("stranger", cause, party=holder)
        reader = message.verify(holder, proposal.digest).alone()
        key = reader.one("32s")
        reader.end()
        return cls(holder, key, bytes(data))


@dataclass(frozen=True)
class Opening:
    """A proposal with its offers. A key holder's index is that of its offer here."""

    proposal: Proposal
    offers: tuple[Offer, ...]
    stage: bytes = b""  # a round that has statements has two, each with an id of its own (spec §12)

    def __post_init__(self) -> None:
        """Check [O2] or [A1]."""
        committee = self.proposal.committee
        if list(self.holders) != [h for h in committee.members if h in self.holders]:
            raise UsageError("a key holder's offer is repeated, or out of order")
        needed = committee.needed(self.proposal.parameters.mode)
        if self.proposal.safeguards and len(self.offers) < needed:
            raise UsageError(
                f"the round needs offers from {needed} key holders and has {len(self.offers)}",
                remedies=["wait for the others"],
            )

    @cached_property
    def holders(self) -> tuple[bytes, ...]:
        return tuple(offer.holder for offer in self.offers)

    @cached_property
    def round_id(self) -> bytes:
        offers = (offer.holder + offer.key for offer in self.offers)
        whole = digest_of("round", self.proposal.digest, *offers)
        return digest_of("stage", whole, self.stage) if self.stage else whole

    @property
    def is_for_statements(self) -> bool:
        return self.stage == STATEMENTS

    def at(self, stage: bytes) -> Self:
        return replace(self, stage=stage)

    @property
    def colluding(self) -> int:
        return self.proposal.committee.colluding

    @property
    def smallest_panel(self) -> int:
        return self.proposal.committee.smallest_panel

    @property
    def repeat_rule(self) -> RepeatRule:
        """A client may be revealed only if every other key holder has agreed by its offer."""
        proposal, stated = self.proposal, self.proposal.require_safeguards()
        is_agreed = stated.may_reveal.issuperset({*proposal.committee.members} - {*self.holders})
        named = stated.may_reveal if is_agreed else frozenset()
        return RepeatRule(proposal.parameters.min_clients, stated.allow_dominance, named)

    def identities(self, holders: Iterable[int]) -> tuple[bytes, ...]:
        return tuple(self.holders[holder] for holder in holders)

    def to_bytes(self) -> bytes:
        """Return the `offers` field."""
        return b"".join([pack("B", len(self.offers)), *(blob(o.message) for o in self.offers)])

    @classmethod
    def read(cls, reader: Reader, proposal: Proposal) -> Self:
        offers = [Offer.verified(reader.blob(), proposal) for _ in range(reader.one("B"))]
        with reader.checking():
            return cls(proposal, tuple(offers))


def description_of(parameters: Parameters) -> bytes:
    """Encode the parameters that grow with the model. Only clients get these."""
    layout, bounds = parameters.layout, parameters.bounds
    listed = [bounds[tensor.name] for tensor in layout.parameters.tensors] if bounds else []
    return layout.to_bytes() + extensions({_BOUNDS: pack(f"{len(listed)}d", *listed)})


def _with_description(parameters: Parameters, reader: Reader) -> Parameters:
    layout, bounds = Layout.read(reader), {}  # [A3]
    if entry := read_extensions(reader, _BOUNDS).get(_BOUNDS):
        bounds = {tensor.name: entry.one("d") for tensor in layout.parameters.tensors}
        entry.end()
        if not bounds:  # [A11]
            raise reader.malformed("it has bounds, and no parameters")
    reader.end()
    return replace(parameters, model=layout, bounds=bounds)


@dataclass(frozen=True, repr=False)
class Announcement:
    """An open round, as its clients learn of it."""

    message: bytes
    opening: Opening
    parameters: Parameters  # unlike the proposal's, these have the layout and the bounds

    @property
    def proposal(self) -> Proposal:
        return self.opening.proposal

    @staticmethod
    def signed_by(identity: Identity, opening: Opening, parameters: Parameters) -> bytes:
        body = opening.proposal.body, opening.to_bytes(), blob(description_of(parameters))
        return signed(identity, Subject.ANNOUNCEMENT, NOTHING, *body)

    @classmethod
    def verified(cls, data: Bytes, aggregator: bytes) -> Self:
        """Read an announcement that `aggregator` has signed.

        This shows only that it is well formed. `secagg.protocol.agreement` has the checks of
        whether a party should join.
        """
        public_identity("aggregator", aggregator)
        if isinstance(data, bytes) and not data:
            raise MessageError("truncated", "the announcement is empty until the aggregator opens")
        message = Message.parse(data, Subject.ANNOUNCEMENT)
        reader = message.verify(aggregator, NOTHING).alone()
        proposal = Proposal.read(reader, message.sender)
        opening, description = Opening.read(reader, proposal), reader.blob()
        reader.end()
        if digest_of("model", description) != proposal.description:  # [A2]
            raise reader.malformed("its layout is not the proposal's")
        parameters = _with_description(proposal.parameters, Reader(description, reader.what))
        with reader.checking():
            parameters.require_model()
            if proposal.reference == NOTHING:
                parameters.require_no_need_of_reference()
            if proposal.is_current and proposal.primes != key_primes(parameters):  # [A4], [P5]
                raise UsageError("its number of primes does not suit its layout")
        if proposal.keys != key_count(parameters):  # [A4]
            raise reader.malformed("its number of keys does not suit its layout")
        stated = proposal.safeguards if proposal.is_current else None
        if stated and stated.ciphertexts != ciphertext_counts(parameters):  # [A4]
            raise reader.malformed("its numbers of ciphertexts do not suit its layout")
        return cls(bytes(data), opening, parameters)
