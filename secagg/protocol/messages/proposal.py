"""The proposal, with which the aggregator asks the key holders to serve a round (spec §3)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from blake3 import blake3

from secagg._util.binary import Bytes, Reader, blob, pack, raw, text
from secagg.errors import MessageError, UsageError
from secagg.protocol.committee import Committee, require_size, tolerated
from secagg.protocol.messages.framing import digest_of
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import Parameters, read_fields
from secagg.protocol.privacy import Noise
from secagg.protocol.sizes import SecretShape
from secagg.weights.dtypes import NAMES
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout
from secagg.wire.envelope import NOTHING, Message, Subject, signed
from secagg.wire.identity import Identity

_NOISE = 2  # the tag of the proposal's one extension


def plan_digest(plan: object) -> bytes:
    if plan is not None and (not isinstance(plan, bytes) or len(plan) != 32):
        raise UsageError("plan must be the 32 bytes of Plan.digest", option="plan")
    return plan or NOTHING


def reference_digest(reference: Flat | None, layout: Layout) -> bytes:
    if reference is None:
        return NOTHING
    digest = blake3()
    for tensor in layout.stored:
        values = reference[tensor.name]
        digest.update(text(tensor.name) + pack("BQ", NAMES.index(values.dtype.name), values.size))
        digest.update(raw(values))
    return digest.digest()


def extensions(tag: int, content: bytes) -> bytes:
    """Encode a list of extensions that has this one, or none if `content` is empty."""
    return pack("BH", 1, tag) + blob(content) if content else pack("B", 0)


def read_extensions(reader: Reader, *known: int) -> dict[int, Reader]:
    """Read a list of extensions. A party never joins a round with one that it does not know."""
    entries = {}
    for _ in range(reader.one("B")):
        if (tag := reader.one("H")) not in known or tag in entries:  # [P2]
            cause = f"{reader.what} has an extension, number {tag}, that this release does not know"
            raise MessageError("version", cause, remedies=["upgrade secagg"])
        entries[tag] = Reader(reader.blob(), reader.what)
    return entries


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A proposed round. It holds only digests of the model, so its size is the same for any."""

    aggregator: bytes
    sealing_key: bytes  # the aggregator's X25519 key for this round
    committee: Committee
    roster: tuple[bytes, ...]
    parameters: Parameters
    keys: int  # how many each client draws
    label: bytes
    # These three are digests. The first two are NOTHING if the round has none.
    reference: bytes
    plan: bytes
    description: bytes

    def __post_init__(self) -> None:
        parameters, holders = self.parameters, len(self.committee.members)
        if len(self.roster) != parameters.clients:
            cause = f"the roster has {len(self.roster)} members, and the round {parameters.clients}"
            raise UsageError(cause, option="roster")
        if len(self.indices) != len(self.roster):  # [P4]
            raise UsageError(
                "the roster names an identity twice; each member needs its own", option="roster"
            )
        SecretShape.of(parameters, self.keys)  # [P5]
        require_size(parameters.mode, holders, tolerated(holders, self.committee.colluding))
        self.committee.require_distrust(self.aggregator)
        if self.keys not in ((1, 2) if parameters.mode is Mode.ROBUST else (1,)):  # [P9]
            raise UsageError(f"a {parameters.mode} round cannot have {self.keys} keys")
        if parameters.noise:
            parameters.noise.require_counted(self.indices, self.aggregator, self.committee)

    @cached_property
    def indices(self) -> dict[bytes, int]:
        """Each client's index, by its identity."""
        return {client: index for index, client in enumerate(self.roster)}

    @cached_property
    def secrets(self) -> SecretShape:
        return SecretShape.of(self.parameters, self.keys)

    @cached_property
    def body(self) -> bytes:
        committee, noise = self.committee, self.parameters.noise
        return b"".join(
            [
                self.sealing_key + self.reference + self.plan + self.description,
                pack("BBB", self.keys, committee.colluding, len(committee.members)),
                *committee.members,
                blob(self.label),
                self.parameters.to_bytes(),
                *self.roster,
                extensions(_NOISE, noise.to_bytes() if noise else b""),
            ]
        )

    @cached_property
    def digest(self) -> bytes:
        """The proposal's id."""
        return digest_of("proposal", self.aggregator, self.body)

    def signed_by(self, identity: Identity) -> bytes:
        return signed(identity, Subject.PROPOSAL, NOTHING, self.body)

    @classmethod
    def verified(cls, data: Bytes, aggregator: bytes | None) -> Self:
        """Read a proposal that `aggregator` has signed. With None, any signer will do."""
        message = Message.parse(data, Subject.PROPOSAL)
        reader = message.verify(aggregator or message.sender, NOTHING).alone()
        proposal = cls.read(reader, message.sender)
        reader.end()
        return proposal

    @classmethod
    def read(cls, reader: Reader, aggregator: bytes) -> Self:
        sealing_key, reference, plan, description = reader.unpack("32s32s32s32s")
        keys, colluding, count = reader.unpack("BBB")
        holders = reader.unpack("32s" * count)
        label, fields = bytes(reader.blob()), read_fields(reader)
        if (clients := len(fields["degrees"])) > (most := fields["mode"].most_clients):  # [P1]
            raise reader.malformed(f"such a round takes at most {most:,} clients")
        roster = reader.unpack("32s" * clients)
        if entry := read_extensions(reader, _NOISE).get(_NOISE):
            fields["noise"] = Noise.read(entry, fields["limit"])
        with reader.checking():
            return cls(
                aggregator=aggregator,
                sealing_key=sealing_key,
                parameters=Parameters(**fields),
                committee=Committee(holders, colluding),
                roster=roster,
                keys=keys,
                label=label,
                reference=reference,
                plan=plan,
                description=description,
            )
