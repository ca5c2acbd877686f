"""What a round is: its terms, the aggregator's proposal and the key holder's announcement."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Self

import numpy as np

from secagg._util.binary import Bytes, Reader, blob, pack, raw, text
from secagg._util.checks import positive, whole
from secagg.ckks.keys import PublicKey
from secagg.ckks.params import Floats
from secagg.errors import MessageError, UsageError
from secagg.rules import reducers
from secagg.rules.reducers import Reducer
from secagg.weights.dtypes import NAMES
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout
from secagg.wire.envelope import NOTHING, Message, Subject, signed
from secagg.wire.identity import Identity

MODES = ("mean", "sum", "robust")
MAX_CLIENTS = 4096  # the sum's range and noise then leave few bits to drop
MAX_ROBUST_CLIENTS = 256  # the aggregator holds 96 KiB for each pair, 3 GiB here
MAX_DEGREE = 2**40


@dataclass(frozen=True)
class Terms:
    """The job, from which every party derives the same encoding."""

    layout: Layout
    mode: str
    limit: float  # `bound` in a plain round and `max_norm` in a robust one
    degrees: tuple[int, ...]  # one for each roster member
    declared: bool  # whether clients state their degrees, with those above as the most allowed
    min_clients: int
    quorum: int  # the fewest valid uploads that the rule works with
    all_pairs: bool
    rooted: bool  # whether the aggregator adds a public update, to measure the others against
    reducer: Reducer

    def __post_init__(self) -> None:
        check_roster_size(len(self.degrees), self.robust)
        positive("max_norm" if self.robust else "bound", self.limit)
        for degree in (min(self.degrees), max(self.degrees)):
            whole("a degree", degree, 1, MAX_DEGREE)
        if not 1 <= self.min_clients <= self.quorum <= len(self.degrees):
            raise UsageError("the roster is smaller than the round needs")
        if not self.layout.size or (self.robust and not self.layout.parameters.size):
            raise UsageError("there is nothing to aggregate; pass tensors that hold floats")
        if self.declared and self.mode != "mean":
            raise UsageError(
                "only the weighted mean takes a client's word for its degree; leave out "
                "max_degree, and give a robust round degrees="
            )
        if self.mode == "sum" and max(self.degrees) > 1:
            raise UsageError("a sum is not weighted; leave out degrees=, or scale the updates")
        if not self.robust and (self.all_pairs or self.rooted or self.reducer != Reducer()):
            raise UsageError("a plain round measures nothing")

    @property
    def robust(self) -> bool:
        return self.mode == "robust"

    def divisor(self, degrees: Floats) -> float:
        """What a plain round's weighted sum over a cohort with these degrees is divided by."""
        return 1.0 if self.mode == "sum" else float(degrees.sum())

    def allows(self, member: int, degree: int) -> bool:
        return (1 if self.declared else self.degrees[member]) <= degree <= self.degrees[member]

    def to_bytes(self) -> bytes:
        reducer = reducers.NAMES.index(self.reducer.name), self.reducer.f
        return b"".join(
            [
                pack("BdII", MODES.index(self.mode), self.limit, self.min_clients, self.quorum),
                pack("???BI", self.declared, self.all_pairs, self.rooted, *reducer),
                pack(f"I{len(self.degrees)}Q", len(self.degrees), *self.degrees),
                self.layout.to_bytes(),
            ]
        )

    @classmethod
    def read(cls, reader: Reader) -> Self:
        mode, (limit, min_clients, quorum) = reader.choice(MODES), reader.unpack("dII")
        declared, all_pairs, rooted = reader.flag(), reader.flag(), reader.flag()
        reducer = Reducer(reader.choice(reducers.NAMES), reader.one("I"))
        degrees = tuple(reader.array(np.uint64, reader.one("I")).tolist())
        job = Layout.read(reader), mode, limit, degrees, declared
        try:
            return cls(*job, min_clients, quorum, all_pairs, rooted, reducer)
        except UsageError as error:
            raise reader.malformed(str(error)) from None


def check_roster_size(count: int, robust: bool) -> None:
    most, kind = (MAX_ROBUST_CLIENTS, "robust") if robust else (MAX_CLIENTS, "plain")
    if not 1 <= count <= most:
        remedy = "sample fewer for each round" if count else "pass some"
        raise UsageError(f"a {kind} round takes 1 to {most:,} clients, not {count:,}; {remedy}")


def plan_digest(plan: object) -> bytes:
    if plan is not None and (not isinstance(plan, bytes) or len(plan) != 32):
        raise UsageError("plan must be the 32 bytes of Plan.digest")
    return plan or NOTHING


def reference_digest(reference: Flat | None, layout: Layout) -> bytes:
    if reference is None:
        return NOTHING
    digest = sha256()
    for tensor in layout.stored:
        values = reference[tensor.name]
        digest.update(text(tensor.name) + pack("BQ", NAMES.index(values.dtype.name), values.size))
        digest.update(raw(values))
    return digest.digest()


@dataclass(frozen=True)
class Proposal:
    """The aggregator's offer of a round. Its fresh sealing key makes it unique."""

    aggregator: bytes
    key_holder: bytes
    sealing_key: bytes
    reference: bytes
    plan: bytes
    label: bytes
    roster: tuple[bytes, ...]
    terms: Terms

    def __post_init__(self) -> None:
        if len(self.members) != len(self.roster):
            raise UsageError("the roster names an identity twice; each member needs its own")
        if self.key_holder == self.aggregator or self.aggregator in self.members:
            raise UsageError("the aggregator must be neither the key holder nor a client")
        integers = self.terms.robust and self.terms.layout.span(Kind.INTEGER).size
        if integers and self.reference == NOTHING:
            raise UsageError("a robust round with integer tensors needs a reference")

    @cached_property
    def members(self) -> dict[bytes, int]:
        return {member: index for index, member in enumerate(self.roster)}

    def require_min_clients(self, min_clients: int) -> None:
        if self.terms.min_clients < whole("min_clients", min_clients, 1):
            raise MessageError(
                "policy",
                f"the round may release a result of {self.terms.min_clients} clients, and this "
                f"party asks for {min_clients}; agree on min_clients=",
            )

    def signed_by(self, identity: Identity) -> bytes:
        head = self.key_holder + self.sealing_key + self.reference + self.plan + blob(self.label)
        body = head + self.terms.to_bytes() + b"".join(self.roster)
        return signed(identity, Subject.PROPOSAL, NOTHING, body)

    @classmethod
    def open(cls, data: Bytes, aggregator: bytes | None) -> Self:
        message = Message.parse(data, Subject.PROPOSAL)
        reader = message.verify(aggregator or message.sender, NOTHING).alone()
        key_holder, sealing_key, reference, plan = reader.unpack("32s" * 4)
        label, terms = bytes(reader.blob()), Terms.read(reader)
        roster = reader.unpack("32s" * len(terms.degrees))
        reader.end()
        try:
            return cls(
                message.sender, key_holder, sealing_key, reference, plan, label, roster, terms
            )
        except UsageError as error:
            raise reader.malformed(str(error)) from None


@dataclass(frozen=True)
class Announcement:
    """The key holder's acceptance of a proposal, with the round's fresh public key."""

    round_id: bytes
    proposal: Proposal
    key: PublicKey

    @staticmethod
    def signed_by(identity: Identity, proposal: Bytes, key: PublicKey) -> bytes:
        return signed(identity, Subject.ANNOUNCEMENT, NOTHING, blob(proposal), key.data)

    @classmethod
    def open(cls, data: Bytes, key_holder: bytes, aggregator: bytes | None) -> Self:
        message = Message.parse(data, Subject.ANNOUNCEMENT).verify(key_holder, NOTHING)
        reader = message.alone()
        proposal, key = Proposal.open(reader.blob(), aggregator), PublicKey.read(reader)
        reader.end()
        if proposal.key_holder != key_holder:
            raise reader.malformed("its proposal names another key holder")
        return cls(message.digest, proposal, key)
