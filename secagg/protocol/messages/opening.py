"""The messages that open a round: the proposal, the offers and the announcement."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

from secagg._util.binary import Bytes, Reader, blob, pack
from secagg.errors import MessageError, UsageError
from secagg.protocol.charter import Charter, Outline
from secagg.protocol.committee import Committee, fewest, require_size, smallest_panel, tolerated
from secagg.protocol.modes import PLAIN, ROBUST
from secagg.protocol.privacy import Noise
from secagg.protocol.parameters import Policy, Terms, read_policy
from secagg.protocol.messages.framing import ENVELOPE, digest_of
from secagg.protocol.sizes import Secrets, key_count
from secagg.weights.layout import Layout
from secagg.wire.envelope import NOTHING, Subject
from secagg.wire.identity import Identity

MOST_CLIENTS = {
    PLAIN: 4096,
    ROBUST: 1024,  # a weighted sum then still fits two primes
}
_BOUNDS = 1  # the tag of an extension of the description
_NOISE = 2  # and of the proposal


def _extensions(tag: int, content: bytes) -> bytes:
    return pack("BH", 1, tag) + blob(content) if content else pack("B", 0)


def _read_extensions(reader: Reader, *known: int) -> dict[int, Reader]:
    """Later terms come as tagged entries. A party must not join a round whose terms it ignores."""
    entries = {}
    for _ in range(reader.one("B")):
        if (tag := reader.one("H")) not in known or tag in entries:
            cause = f"{reader.what} has a term, number {tag}, that this release does not know"
            raise MessageError("version", cause, remedies=["upgrade secagg"])
        entries[tag] = Reader(reader.blob(), reader.what)
    return entries


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _description(charter: Charter) -> bytes:
    """What only those who handle values must know."""
    layout, bounds = charter.terms.layout, charter.terms.bounds
    listed = [bounds[tensor.name] for tensor in layout.parameters.tensors] if bounds else []
    return layout.to_bytes() + _extensions(_BOUNDS, pack(f"{len(listed)}d", *listed))


@dataclass(frozen=True)
class Proposal:
    """The aggregator's proposal. It has the layout's digest only, and so one size for any model."""

    outline: Outline
    committee: Committee
    colluding: int
    sealing_key: bytes
    description: bytes  # a digest
    keys: int

    def __post_init__(self) -> None:
        holders, terms = self.committee.members, self.outline.terms
        require_size(terms.mode, len(holders), tolerated(len(holders), self.colluding))
        self.committee.require_distrust(self.outline.aggregator)
        if self.keys not in ((1, 2) if terms.mode is ROBUST else (1,)):
            raise UsageError(f"a {terms.mode.name} round cannot have {self.keys} keys")
        if terms.noise:
            roster, aggregator = self.outline.members, self.outline.aggregator
            terms.noise.require_counted(roster, aggregator, self.committee)

    @classmethod
    def of(cls, charter: Charter, committee: Committee, sealing_key: bytes) -> Self:
        description, keys = digest_of("model", _description(charter)), key_count(charter.terms)
        return cls(charter, committee, committee.colluding or 0, sealing_key, description, keys)

    @property
    def terms(self) -> Policy:
        return self.outline.terms

    @cached_property
    def secrets(self) -> Secrets:
        return Secrets.of(self.terms, self.keys)

    @cached_property
    def body(self) -> bytes:
        outline, holders = self.outline, self.committee.members
        head = self.sealing_key, outline.reference, outline.plan, self.description
        sizes = pack("BBB", self.keys, self.colluding, len(holders))
        terms = blob(outline.label), outline.terms.to_bytes(), *outline.roster
        noise = _extensions(_NOISE, self.terms.noise.to_bytes() if self.terms.noise else b"")
        return b"".join([*head, sizes, *holders, *terms, noise])

    @cached_property
    def digest(self) -> bytes:
        return digest_of("proposal", self.outline.aggregator, self.body)

    def signed_by(self, identity: Identity) -> bytes:
        return ENVELOPE.signed(identity, Subject.PROPOSAL, NOTHING, self.body)

    @classmethod
    def read(cls, reader: Reader, aggregator: bytes) -> Self:
        sealing_key, reference, plan, description = reader.unpack("32s32s32s32s")
        keys, colluding, count = reader.unpack("BBB")
        holders = reader.unpack("32s" * count)
        label, policy = bytes(reader.blob()), read_policy(reader)
        if (clients := len(policy["degrees"])) > (most := MOST_CLIENTS[policy["mode"]]):
            raise reader.malformed(f"such a round takes at most {most:,} clients")
        roster = reader.unpack("32s" * clients)
        if entry := _read_extensions(reader, _NOISE).get(_NOISE):
            policy["noise"] = Noise.read(entry, policy["limit"])
        with reader.checking():
            outline = Outline(
                aggregator=aggregator,
                roster=roster,
                terms=Policy(**policy),
                reference=reference,
                plan=plan,
                label=label,
            )
            Secrets.of(outline.terms, keys)  # which refuses degrees that take too many bits
            committee = Committee(holders, colluding)
            return cls(outline, committee, colluding, sealing_key, description, keys)

    def require_committee(self, own: Committee) -> None:
        """An aggregator that could choose the key holders would need no attack."""
        if others := set(self.committee.members) ^ set(own.members):
            raise MessageError(
                "policy",
                f"the round's key holders and this party's differ in {min(others).hex()[:8]}",
                option="key_holders",
                party=min(others),
                remedies=["agree on {key_holders}"],
            )
        if self.colluding != own.colluding:
            raise MessageError(
                "policy",
                f"the round tolerates {self.colluding} colluding key holders, and this party asks "
                f"for {own.colluding}",
                option="colluding",
                remedies=["agree on {colluding}"],
            )


@dataclass(frozen=True)
class Offer:
    """A key holder's acceptance of a proposal, with its fresh X25519 key."""

    holder: bytes
    key: bytes
    message: bytes

    @staticmethod
    def signed_by(identity: Identity, proposal: Proposal, key: bytes) -> bytes:
        return ENVELOPE.signed(identity, Subject.OFFER, proposal.digest, key)

    @classmethod
    def verified(cls, data: Bytes, proposal: Proposal) -> Self:
        message = ENVELOPE.parse(data, Subject.OFFER)
        if (holder := message.sender) not in proposal.committee.members:
            cause = f"{holder.hex()[:8]} makes an offer, and is not one of the key holders"
            raise MessageError("stranger", cause, party=holder)
        reader = message.verify(holder, proposal.digest).alone()
        key = reader.one("32s")
        reader.end()
        return cls(holder, key, bytes(data))


@dataclass(frozen=True)
class Opened:
    """A proposal and its offers, in the committee's order. A holder's *place* is its offer's."""

    proposal: Proposal
    offers: tuple[Offer, ...]

    def __post_init__(self) -> None:
        proposal = self.proposal
        if list(self.holders) != [h for h in proposal.committee.members if h in self.holders]:
            raise UsageError("a key holder's offer is repeated, or out of order")
        if len(self.offers) < (needed := fewest(proposal.terms.mode, proposal.colluding)):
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
        return digest_of("round", self.proposal.digest, *offers)

    @property
    def smallest_panel(self) -> int:
        return smallest_panel(len(self.offers), self.proposal.colluding)

    @property
    def smallest_measuring_panel(self) -> int:
        return max(self.smallest_panel, fewest(ROBUST, self.proposal.colluding))

    def identities(self, places: Iterable[int]) -> tuple[bytes, ...]:
        return tuple(self.holders[place] for place in places)

    def to_bytes(self) -> bytes:
        return b"".join([pack("B", len(self.offers)), *(blob(o.message) for o in self.offers)])

    @classmethod
    def read(cls, reader: Reader, proposal: Proposal) -> Self:
        offers = [Offer.verified(reader.blob(), proposal) for _ in range(reader.one("B"))]
        with reader.checking():
            return cls(proposal, tuple(offers))


def announcement_of(identity: Identity, opened: Opened, charter: Charter) -> bytes:
    body = opened.proposal.body, opened.to_bytes(), blob(_description(charter))
    return ENVELOPE.signed(identity, Subject.ANNOUNCEMENT, NOTHING, *body)


def read_announcement(data: Bytes, aggregator: bytes | None) -> tuple[Opened, Charter]:
    message = ENVELOPE.parse(data, Subject.ANNOUNCEMENT)
    reader = message.verify(aggregator or message.sender, NOTHING).alone()
    proposal = Proposal.read(reader, message.sender)
    opened, description = Opened.read(reader, proposal), reader.blob()
    reader.end()
    if digest_of("model", description) != proposal.description:
        raise reader.malformed("its layout is not the proposal's")
    reader = Reader(description, reader.what)
    layout = Layout.read(reader)
    bounds = {}
    if entry := _read_extensions(reader, _BOUNDS).get(_BOUNDS):
        bounds = {tensor.name: entry.one("d") for tensor in layout.parameters.tensors}
        entry.end()
        if not bounds:
            raise reader.malformed("it has bounds, and no parameters")
    reader.end()
    with reader.checking():
        terms = Terms(layout=layout, bounds=bounds, **_fields(proposal.terms))
        outline = _fields(proposal.outline)
        outline["terms"] = terms
        charter = Charter(**outline, hash=ENVELOPE.hash)
    if proposal.keys != key_count(terms):
        raise reader.malformed("its number of keys does not suit its layout")
    return opened, charter
