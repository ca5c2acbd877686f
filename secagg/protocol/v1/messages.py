"""The bytes of the messages that open a round: the proposal and the announcement."""

from dataclasses import dataclass
from typing import Self

from secagg._util.binary import Bytes, Reader, blob
from secagg.ckks.keys import PublicKey
from secagg.errors import UsageError
from secagg.protocol.charter import Charter
from secagg.protocol.modes import PLAIN, ROBUST
from secagg.protocol.terms import Terms, read_policy
from secagg.weights.layout import Layout
from secagg.wire.envelope import NOTHING, Envelope, Subject
from secagg.wire.identity import Identity

ENVELOPE = Envelope(version=1)
UPLOAD_FIELDS = "QI"  # the degree and the attempt, before a segment's sealed ciphertexts
MOST_CLIENTS = {
    PLAIN: 4096,  # the sum's range and noise then leave few bits to drop
    ROBUST: 256,  # the aggregator holds 96 KiB for each pair, 3 GiB here
}


def _read_terms(reader: Reader) -> Terms:
    policy, layout = read_policy(reader), Layout.read(reader)
    if len(policy["degrees"]) > MOST_CLIENTS[mode := policy["mode"]]:
        raise reader.malformed(f"a {mode.name} round takes at most {MOST_CLIENTS[mode]:,} clients")
    with reader.checking():
        return Terms(layout=layout, **policy)


@dataclass(frozen=True)
class Proposal:
    """The aggregator's offer of a round. Its fresh sealing key makes it unique."""

    charter: Charter
    key_holder: bytes
    sealing_key: bytes

    def __post_init__(self) -> None:
        aggregator = self.charter.aggregator
        if aggregator == self.key_holder or aggregator in self.charter.members:
            raise UsageError("the aggregator must be neither the key holder nor a client")

    def signed_by(self, identity: Identity) -> bytes:
        charter = self.charter
        head = self.key_holder + self.sealing_key + charter.reference + charter.plan
        terms = charter.terms.to_bytes(), charter.terms.layout.to_bytes()
        body = head, blob(charter.label), *terms, *charter.roster
        return ENVELOPE.signed(identity, Subject.PROPOSAL, NOTHING, *body)

    @classmethod
    def verified(cls, data: Bytes, aggregator: bytes | None) -> Self:
        message = ENVELOPE.parse(data, Subject.PROPOSAL)
        reader = message.verify(aggregator or message.sender, NOTHING).alone()
        key_holder, sealing_key, reference, plan = reader.unpack("32s32s32s32s")
        label, terms = bytes(reader.blob()), _read_terms(reader)
        roster = tuple(reader.one("32s") for _ in range(terms.clients))
        reader.end()
        with reader.checking():
            charter = Charter(
                aggregator=message.sender,
                roster=roster,
                terms=terms,
                reference=reference,
                plan=plan,
                label=label,
            )
            return cls(charter, key_holder, sealing_key)


@dataclass(frozen=True)
class Announcement:
    """The key holder's acceptance of a proposal, with the round's fresh public key."""

    round_id: bytes
    proposal: Proposal
    key: PublicKey

    @staticmethod
    def signed_by(identity: Identity, proposal: Bytes, key: PublicKey) -> bytes:
        return ENVELOPE.signed(identity, Subject.ANNOUNCEMENT, NOTHING, blob(proposal), key.data)

    @classmethod
    def verified(cls, data: Bytes, key_holder: bytes, aggregator: bytes | None) -> Self:
        message = ENVELOPE.parse(data, Subject.ANNOUNCEMENT).verify(key_holder, NOTHING)
        reader = message.alone()
        proposal, key = Proposal.verified(reader.blob(), aggregator), PublicKey.read(reader)
        reader.end()
        if proposal.key_holder != key_holder:
            raise reader.malformed("its proposal names another key holder")
        return cls(message.digest, proposal, key)
