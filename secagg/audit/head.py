"""Where a federation stands. Its aggregator signs that with each record, so that neither the last
records nor a kept model can go missing unnoticed."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from secagg.audit.chain import MISSHAPEN, START, VERSION, canonical, digest_of
from secagg.errors import MessageError
from secagg.federation.records import EVALUATED, FAILED, RELEASED, ROLLED_BACK, Record
from secagg.wire.identity import Identity, is_signed, sign

_MAGIC = b"SAHD\1"


@dataclass(frozen=True)
class Kept:
    digest: str
    released: int  # how many results have led to this model


@dataclass(frozen=True)
class Head:
    ended: int = 0
    digest: str = START  # of that round's record
    model: int = 0  # the last round that released, or was rolled back
    kept: Mapping[int, Kept] = field(default_factory=dict)  # the current model, and past ones
    is_summed: bool = False
    evaluated: int | None = None  # the round that has evaluated the current model
    failures: int = 0  # of the last rounds, in a row
    failure: str | None = None  # why the last one failed

    @property
    def released(self) -> int:
        """The results that count. A rollback takes back those that it undoes."""
        return self.kept[self.model].released

    @property
    def problem(self) -> str | None:
        if self.failures < 2:
            return None
        return f"the last {self.failures} rounds have failed; round {self.ended}: {self.failure}"

    def after(self, record: Record) -> Self:
        number, outcome = record["round"], record["outcome"]
        head = replace(self, ended=number, digest=digest_of(record), failures=0, failure=None)
        if outcome == FAILED:
            return replace(head, failures=self.failures + 1, failure=record["reason"])
        if outcome == EVALUATED:
            return replace(head, evaluated=number)
        assert outcome in (RELEASED, ROLLED_BACK)
        new = self.kept.get(record["restored"]) or Kept(record["model"], self.released + 1)
        return replace(head, model=number, kept={**self.kept, number: new}, evaluated=None)

    def keeping(self, past: int, spared: int | None) -> Self:
        numbers = {*sorted(self.kept)[-past - 1 :], spared}
        return replace(self, kept={n: kept for n, kept in self.kept.items() if n in numbers})

    def signed_by(self, identity: Identity) -> Record:
        fields: Record = asdict(self) | {"version": VERSION}
        fields["kept"] = {str(number): kept for number, kept in fields["kept"].items()}
        return fields | {"signature": sign(identity, _MAGIC + canonical(fields)).hex()}

    @classmethod
    def verified(cls, signed: Any, aggregator: bytes) -> Self:
        try:
            fields = dict(signed)
            signature = bytes.fromhex(fields.pop("signature"))
            if fields["version"] > VERSION:
                raise MessageError("version", "the trail has a newer format; upgrade secagg")
            if is_signed(aggregator, signature, _MAGIC + canonical(fields)):
                del fields["version"]
                fields["kept"] = {int(n): Kept(**each) for n, each in fields["kept"].items()}
                return cls(**fields)
        except MISSHAPEN:
            pass
        cause = "the trail's head is missing or changed, or is another aggregator's"
        raise MessageError("signature", cause)
