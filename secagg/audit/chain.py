"""The hash chain: each record has the digest of the one before, and the aggregator's signature.

A reader who may not see a section of a record can still check the rest, because the digest covers a
salted commitment in that section's place.
"""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256
from typing import Any, NamedTuple, Unpack

from secagg.audit.records import Attestations, Draft, Record, RecordSignature
from secagg.federation.file import Federation
from secagg.wire.identity import Identity, is_signed, sign

VERSION = 4  # of a record and of the checkpoint
START = "0" * 64  # stands for the digest before round 1
FIGURES, DETAILS = "figures", "details"  # the sections that not every reader may see
_FIGURES = ("change", "metrics", "metric_sites", "metrics_note")  # keys of a record
_DETAILS = ("coefficient", "groups", "metric_degree")  # keys of each site in a record
_MAGIC = b"SARC\1"
# The errors that unchecked JSON of an unexpected shape can cause.
MISSHAPEN = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Fault(NamedTuple):
    round: int
    text: str
    of: str = "round"  # or "sum", for a fault in the chain of sums

    def __str__(self) -> str:
        return f"{self.of} {self.round}: {self.text}"

    def to_json(self) -> dict[str, object]:
        return {self.of: self.round, "text": self.text}


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def sections_for(federation: Federation, reader: bytes) -> tuple[str, ...]:
    """Return the sections that a party may read. A separate key holder may read neither."""
    if reader == federation.aggregator.identity:
        return FIGURES, DETAILS
    return (FIGURES,) if reader in federation.roster or federation.is_auditor(reader) else ()


def _only(fields: Any, keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key in keys}


def _commitment(record: Draft, section: str, salt: str) -> str:
    details = [_only(site, _DETAILS) for site in record["sites"]]
    content = _only(record, _FIGURES) if section == FIGURES else details
    return sha256(canonical([section, salt, content])).hexdigest()


def view(record: Any, sections: Collection[str]) -> dict[str, Any]:
    """Return the record as a reader of these sections gets it."""
    shown = _only(record, record.keys() - (() if FIGURES in sections else _FIGURES))
    hidden = () if DETAILS in sections else _DETAILS
    shown["sites"] = [_only(site, site.keys() - hidden) for site in record["sites"]]
    shown["seal"] = record["seal"] | {"salts": _only(record["seal"]["salts"], sections)}
    return shown


def digest_of(record: Record) -> str:
    public = view(record, ())
    public["seal"]["signature"] = None
    return sha256(_MAGIC + canonical(public)).hexdigest()


def signed_record(
    draft: Draft, previous: str, identity: Identity | None, **attestations: Unpack[Attestations]
) -> Record:
    """Link a record to the one before it, whose digest is `previous`, and sign it.

    Without an identity the record is marked as unsigned, and only later signatures protect it.
    """
    salts = {section: os.urandom(16).hex() for section in (FIGURES, DETAILS)}
    seal: RecordSignature = {
        "version": VERSION,
        "previous": previous,
        "commitments": {name: _commitment(draft, name, salt) for name, salt in salts.items()},
        **attestations,
        "salts": salts,
        "signature": None,
    }
    record: Record = {**draft, "signed": identity is not None, "seal": seal}
    if identity is not None:
        seal["signature"] = sign(identity, _MAGIC + bytes.fromhex(digest_of(record))).hex()
    return record


def _flaw(record: Any, number: int, aggregator: bytes, of: str) -> str | None:
    if record is None:
        return "its record is missing"
    seal = record["seal"]
    if seal["version"] > VERSION:
        return f"its record has format version {seal['version']:d}; upgrade secagg"
    statement = _MAGIC + bytes.fromhex(digest_of(record))
    if record["signed"] and not is_signed(aggregator, bytes.fromhex(seal["signature"]), statement):
        return "its record has been changed, or is another aggregator's: the signature is wrong"
    if (record["round"], kind := "sum" if "sum" in record else "round") != (number, of):
        return f"its place has the record of {kind} {record['round']:d}"
    if view(record, salts := seal["salts"]) != record or any(
        _commitment(record, section, salt) != seal["commitments"][section]
        for section, salt in salts.items()
    ):
        return "its metrics or other figures have been changed"
    return None


class Chain:
    """Checks JSON that claims to be the records from round `first` on, with None for a gap."""

    def __init__(
        self, records: Sequence[Any], first: int, aggregator: bytes, of: str = "round"
    ) -> None:
        """`of` is "round" or "sum". Each has a chain of its own."""
        self.last, self.of = first + len(records) - 1, of
        self.sound: dict[int, Record] = {}  # those that are valid, apart from their links
        self.faults: list[Fault] = []
        for number, record in enumerate(records, first):
            try:
                flaw = _flaw(record, number, aggregator, of)
            except MISSHAPEN:
                flaw = "its record cannot be read"
            if flaw:
                self.faults.append(Fault(number, flaw, of))
            else:
                self.sound[number] = record
        self.digests = {number: digest_of(record) for number, record in self.sound.items()}
        self.faults = sorted([*self.faults, *self._broken_links()])

    @property
    def ends_unsigned(self) -> bool:
        return self.last in self.sound and not self.sound[self.last]["signed"]

    def faults_up_to(self, ended: int, digest: str) -> list[Fault]:
        """Return the faults of a whole chain, given what its checkpoint says of the last record."""
        if ({0: START} | self.digests).get(ended) in (None, digest):
            return list(self.faults)
        text = "its record, or an earlier one, is not what the checkpoint has"
        return [*self.faults, Fault(ended, text, self.of)]

    def _broken_links(self) -> Iterator[Fault]:
        digests, is_begun = {0: START} | self.digests, False
        for number, record in self.sound.items():
            if is_begun and not record["signed"]:
                yield Fault(number, "its record is unsigned, after signed ones", self.of)
            is_begun = is_begun or record["signed"]
            if number - 1 in digests and record["seal"].get("previous") != digests[number - 1]:
                text = f"its record, or an earlier one, is not what {self.of} {number} follows from"
                yield Fault(number - 1, text, self.of)
