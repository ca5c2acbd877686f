"""The checkpoint, which says where a federation stands.

The aggregator signs a new one with each record, so that neither the last records nor a kept model
can go missing unnoticed.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self, TypeVar

from blake3 import blake3

from secagg.audit.chain import MISSHAPEN, START, VERSION, canonical, digest_of
from secagg.audit.models import recorded_digest
from secagg.audit.records import EVALUATED, FAILED, ROLLED_BACK, Record, is_replaced
from secagg.errors import MessageError
from secagg.weights import Weights
from secagg.wire.identity import Identity, is_signed, sign

T = TypeVar("T")
_MAGIC = b"SAHD\1"


def _layout(model: Weights) -> str:
    return blake3(model.layout.to_bytes()).hexdigest()


def state_digest(segments: Iterable[bytes]) -> str:
    return blake3(b"".join(blake3(segment).digest() for segment in segments)).hexdigest()


@dataclass(frozen=True)
class KeptModel:
    digest: str  # of its values, as in the records
    layout: str  # the digest of its layout
    state: str  # the digest of the server optimiser's state, which determines the next model
    released: int  # how many results have led to this model

    @classmethod
    def of(cls, model: Weights, salt: list[bytes], state: Iterable[bytes], released: int) -> Self:
        return cls(recorded_digest(model, salt), _layout(model), state_digest(state), released)

    @property
    def context(self) -> bytes:
        """The digest of what the next model follows from, besides this one's values."""
        return blake3(bytes.fromhex(self.layout + self.state)).digest()

    @property
    def whole(self) -> bytes:
        """The digest by which a federation file names the model that sites verify from."""
        return blake3(bytes.fromhex(self.digest) + self.context).digest()

    def is_of(self, model: Weights, salt: list[bytes]) -> bool:
        return (self.digest, self.layout) == (recorded_digest(model, salt), _layout(model))


def first_digest(model: Weights) -> bytes:
    """Return a federation file's `model_digest`, given its model 0."""
    return KeptModel.of(model, [], [], 0).whole


@dataclass(frozen=True)
class Checkpoint:
    ended: int = 0
    digest: str = START  # of that round's record
    model: int = 0  # the last round that released, or was rolled back
    kept: Mapping[int, KeptModel] = field(default_factory=dict)  # the current model, and past ones
    is_summed: bool = False  # whether its rounds were sums, as an earlier release allowed
    rollback: int | None = None  # the round to go back to, while that is ordered and not done
    evaluated: int | None = None  # the round that has evaluated the current model
    failures: int = 0  # how many rounds in a row have just failed
    failure: str | None = None  # why the last one failed

    @property
    def released(self) -> int:
        """The number of results so far, without those that a rollback has undone."""
        return self.kept[self.model].released if self.kept else 0

    @property
    def trains(self) -> bool:
        """Whether there is a model from which a round can start."""
        return bool(self.kept) and not self.is_summed

    @property
    def problem(self) -> str | None:
        if self.failures < 2:
            return None
        return f"the last {self.failures} rounds have failed; round {self.ended}: {self.failure}"

    def after(self, record: Record, new: KeptModel | None) -> Self:
        """Return the checkpoint after this record. `new` is the model that its round leaves."""
        number, outcome = record["round"], record["outcome"]
        following = replace(self, ended=number, digest=digest_of(record), failures=0, failure=None)
        if is_replaced(record):  # nothing has gone wrong
            return replace(following, failures=self.failures, failure=self.failure)
        if outcome == FAILED:
            return replace(following, failures=self.failures + 1, failure=record["reason"])
        if outcome == EVALUATED:
            return replace(following, evaluated=number)
        assert new is not None
        following = replace(
            following, model=number, kept={**self.kept, number: new}, evaluated=None
        )
        return replace(following, rollback=None) if outcome == ROLLED_BACK else following

    def keeping(self, past: int) -> Self:
        """Drop all models but the current one, `past` before it, and a rollback's target.

        One earlier model always stays, since a site that restarts verifies the current one from it.
        """
        numbers = {*sorted(self.kept)[-max(past, 1) - 1 :], self.rollback}
        return replace(self, kept={n: kept for n, kept in self.kept.items() if n in numbers})

    def signed_by(self, identity: Identity) -> dict[str, Any]:
        fields: dict[str, Any] = asdict(self) | {"version": VERSION}
        fields["kept"] = {str(number): kept for number, kept in fields["kept"].items()}
        return fields | {"signature": sign(identity, _MAGIC + canonical(fields)).hex()}

    @classmethod
    def verified(cls, signed: Any, aggregator: bytes) -> Self:
        def build(kept: dict[str, Any], **fields: Any) -> Any:
            return cls(kept={int(n): KeptModel(**each) for n, each in kept.items()}, **fields)

        checkpoint: Self = signed_fields(signed, aggregator, _MAGIC, VERSION, build)
        return checkpoint


def signed_fields(
    signed: Any, aggregator: bytes, magic: bytes, version: int, build: Callable[..., T]
) -> T:
    """Return what `build` makes of a checkpoint's fields, if the aggregator has signed them."""
    try:
        fields = dict(signed)
        signature = bytes.fromhex(fields.pop("signature"))
        if fields["version"] > version:
            raise MessageError("version", "the audit log has a newer format; upgrade secagg")
        if is_signed(aggregator, signature, magic + canonical(fields)):
            del fields["version"]
            return build(**fields)
    except MISSHAPEN:
        pass
    cause = "the audit log's checkpoint is missing or changed, or is another aggregator's"
    raise MessageError("signature", cause)
