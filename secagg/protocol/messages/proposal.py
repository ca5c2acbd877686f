"""The proposal, with which the aggregator asks the key holders to serve a round (spec §3)."""

from collections.abc import Mapping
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
from secagg.protocol.sizes import SecretShape, require_enough_bits
from secagg.weights.dtypes import NAMES
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout
from secagg.wire.envelope import NOTHING, Message, Subject, digest, signed
from secagg.wire.identity import Identity

_NOISE, _SAFEGUARDS, _FORMAT, _HASHED = 2, 3, 4, 5  # the tags of the proposal's extensions
_MOST_CIPHERTEXTS = 2**22  # of one key, for the largest model


def plan_digest(plan: object) -> bytes:
    if plan is not None and (not isinstance(plan, bytes) or len(plan) != 32):
        raise UsageError("plan must be the 32 bytes of Plan.digest", option="plan")
    return plan or NOTHING


def reference_digest(reference: Flat | None, layout: Layout) -> bytes:
    if reference is None:
        return NOTHING
    state = blake3()
    for tensor in layout.stored:
        dtype = reference.layout[tensor.name].dtype
        state.update(text(tensor.name) + pack("BQ", NAMES.index(dtype.name), tensor.size))
        for run in reference.runs(tensor.name):
            state.update(raw(run.astype(dtype, copy=False)))
    return state.digest()


def topic_of_sums(aggregator: bytes, name: str = "") -> bytes:
    """All sums of statistics have one topic, since any two of them may overlap.

    An earlier release gave each `name` its own, under which key holders have stored its sums.
    """
    return digest_of("statistics", aggregator, name.encode())


def topic_of(parameters: Parameters, aggregator: bytes, reference: Flat | None) -> bytes:
    """Return what rounds have in common if their clients may send the same updates (spec §6).

    It is NOTHING if nothing shows that, or if the noise of a private round makes it harmless. It
    leaves out the names, the order and the ties, which an aggregator could vary between rounds.
    """
    if parameters.noise:
        return NOTHING
    if parameters.summed:
        return topic_of_sums(aggregator)
    if reference is None:
        return NOTHING
    tensors = {digest(raw(reference[tensor.name])) for tensor in parameters.layout.stored}
    return digest_of("topic", *sorted(tensors))


def extensions(contents: Mapping[int, bytes]) -> bytes:
    """Encode a list of extensions, by tag, without those that are empty."""
    entries = [pack("H", tag) + blob(content) for tag, content in contents.items() if content]
    return b"".join([pack("B", len(entries)), *entries])


def read_extensions(reader: Reader, *known: int) -> dict[int, Reader]:
    """Read a list of extensions. A party never joins a round with one that it does not know."""
    entries: dict[int, Reader] = {}
    for _ in range(reader.one("B")):
        if (tag := reader.one("H")) not in known or tag <= max(entries, default=0):  # [P2]
            cause = f"{reader.what} has an extension, number {tag}, that this release does not know"
            raise MessageError("version", cause, remedies=["upgrade secagg"])
        entries[tag] = Reader(reader.blob(), reader.what)
    return entries


@dataclass(frozen=True)
class Safeguards:
    """What key holders need in order to protect single updates, and what the users have waived."""

    topic: bytes  # from `topic_of`
    allow_dominance: bool
    may_reveal: frozenset[bytes]
    ciphertexts: tuple[int, ...]  # in a robust round, how many each key encrypts

    def to_bytes(self) -> bytes:
        head = pack("32s?I", self.topic, self.allow_dominance, len(self.may_reveal))
        counts = pack(f"B{len(self.ciphertexts)}I", len(self.ciphertexts), *self.ciphertexts)
        return b"".join([head, *sorted(self.may_reveal), counts])

    @classmethod
    def read(cls, reader: Reader) -> Self:
        topic, allow_dominance = reader.one("32s"), reader.flag()
        named = [reader.one("32s") for _ in range(reader.one("I"))]
        ciphertexts = reader.unpack(f"{reader.one('B')}I")
        reader.end()
        if named != sorted(set(named)):  # [P15]
            raise reader.malformed("may_reveal has a repeat, or is out of order")
        return cls(topic, allow_dominance, frozenset(named), ciphertexts)


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A proposed round. It has only the model's digests and length, so it does not grow with it."""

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
    # Only a stored proposal of a past round may lack these three.
    safeguards: Safeguards | None
    primes: int | None  # of a client's keys
    is_hashed: bool = True  # whether clients sign a hash of their uploads

    def __post_init__(self) -> None:
        parameters, holders = self.parameters, len(self.committee.members)
        if len(self.roster) != parameters.clients:
            cause = f"the roster has {len(self.roster)} members, and the round {parameters.clients}"
            raise UsageError(cause, option="roster")
        if len(self.indices) != len(self.roster):  # [P4]
            raise UsageError(
                "the roster names an identity twice; each member needs its own", option="roster"
            )
        # [P18]
        if self.primes not in ((None, 3) if parameters.mode is Mode.ROBUST else (None, 2, 3)):
            raise UsageError(f"a {parameters.mode} round's keys cannot have {self.primes} primes")
        require_enough_bits(parameters)
        require_size(parameters.mode, holders, tolerated(holders, self.committee.colluding))
        self.committee.require_distrust(self.aggregator)
        if self.keys not in ((1, 2) if parameters.mode is Mode.ROBUST else (1,)):  # [P9]
            raise UsageError(f"a {parameters.mode} round cannot have {self.keys} keys")
        if parameters.noise:
            parameters.noise.require_counted(self.indices, self.aggregator, self.committee)
        if self.safeguards:  # [P15]
            counts, keys = self.safeguards.ciphertexts, self.keys * (parameters.mode is Mode.ROBUST)
            is_in_range = all(self.secrets.rank < count <= _MOST_CIPHERTEXTS for count in counts)
            if len(counts) != keys or not is_in_range:
                raise UsageError("its numbers of ciphertexts do not suit its keys")

    @property
    def is_current(self) -> bool:
        """Whether this release can take part in the round, and not only read its record."""
        return self.safeguards is not None and self.primes is not None and self.is_hashed

    def require_safeguards(self) -> Safeguards:
        """Return the safeguards, without which no party takes part in a round ([P16])."""
        if self.safeguards is None or not self.is_current:
            raise MessageError(
                "version",
                "the round is from an earlier release of secagg, whose messages differ",
                remedies=["upgrade secagg to the same release at every party"],
            )
        return self.safeguards

    @property
    def topic(self) -> bytes | None:
        """The round's topic, if it has one. Key holders rely on the clients to have checked it."""
        return None if (topic := self.require_safeguards().topic) == NOTHING else topic

    @cached_property
    def indices(self) -> dict[bytes, int]:
        """Each client's index, by its identity."""
        return {client: index for index, client in enumerate(self.roster)}

    @cached_property
    def secrets(self) -> SecretShape:
        return SecretShape.of(self.parameters, self.keys, self.primes or 3)

    @cached_property
    def body(self) -> bytes:
        committee = self.committee
        optional = {_NOISE: self.parameters.noise, _SAFEGUARDS: self.safeguards}
        entries = {tag: each.to_bytes() for tag, each in optional.items() if each}
        if self.primes is not None:
            entries[_FORMAT] = pack("BB", self.primes, self.parameters.bits or 0)
        entries[_HASHED] = b"\1" * self.is_hashed
        return b"".join(
            [
                self.sealing_key + self.reference + self.plan + self.description,
                pack("BBB", self.keys, committee.colluding, len(committee.members)),
                *committee.members,
                blob(self.label),
                self.parameters.to_bytes(),
                *self.roster,
                extensions(entries),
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
        entries = read_extensions(reader, _NOISE, _SAFEGUARDS, _FORMAT, _HASHED)
        if _NOISE in entries:
            fields["noise"] = Noise.read(entries[_NOISE], fields["limit"])
        safeguards = Safeguards.read(entries[_SAFEGUARDS]) if _SAFEGUARDS in entries else None
        primes = None
        if entry := entries.get(_FORMAT):
            primes, bits = entry.unpack("BB")
            fields["bits"] = bits or None
            entry.end()
        if (entry := entries.get(_HASHED)) and bytes(entry.rest()) != b"\1":  # [P19]
            raise reader.malformed("it names an unknown hash")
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
                safeguards=safeguards,
                primes=primes,
                is_hashed=_HASHED in entries,
            )
