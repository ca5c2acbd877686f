"""Records as a chain. Each has a seal, with the digest of the one before and a signature.

A reader who may not see a section of a record can still check the rest, since the digest covers a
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

VERSION = 1
START = "0" * 64  # before round 1
FIGURES, DETAILS = "figures", "details"  # the sections
_FIGURES = ("change", "metrics", "metric_sites", "metrics_note")  # a record's fields
_DETAILS = ("coefficient", "groups", "metric_degree")  # a site's
_MAGIC = b"SARC\1"
# What reading JSON of another shape than ours can raise.
MISSHAPEN = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Fault(NamedTuple):
    round: int
    text: str

    def __str__(self) -> str:
        return f"round {self.round}: {self.text}"


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def sections_for(federation: Federation, reader: bytes) -> tuple[str, ...]:
    """A key holder that is nothing else learns no more than who sent."""
    if federation.is_server(reader):
        return FIGURES, DETAILS
    return (FIGURES,) if reader in federation.roster or federation.is_auditor(reader) else ()


def _only(fields: Any, keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key in keys}


def _commitment(record: Draft, section: str, salt: str) -> str:
    details = [_only(site, _DETAILS) for site in record["sites"]]
    content = _only(record, _FIGURES) if section == FIGURES else details
    return sha256(canonical([section, salt, content])).hexdigest()


def view(record: Any, sections: Collection[str]) -> dict[str, Any]:
    """What a reader of these sections gets."""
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


def _flaw(record: Any, number: int, aggregator: bytes) -> str | None:
    seal = record["seal"]
    if seal["version"] > VERSION:
        return f"its record has format version {seal['version']:d}; upgrade secagg"
    statement = _MAGIC + bytes.fromhex(digest_of(record))
    if record["signed"] and not is_signed(aggregator, bytes.fromhex(seal["signature"]), statement):
        return "its record has been changed, or is another aggregator's: the signature is wrong"
    if record["round"] != number:
        return f"its place has the record of round {record['round']:d}"
    if view(record, salts := seal["salts"]) != record or any(
        _commitment(record, section, salt) != seal["commitments"][section]
        for section, salt in salts.items()
    ):
        return "its metrics or other figures have been changed"
    return None


class Chain:
    """Records that claim to be those of round `first` and the following, with None for a gap."""

    def __init__(self, records: Sequence[Any], first: int, aggregator: bytes) -> None:
        self.last = first + len(records) - 1
        self.sound: dict[int, Record] = {}  # those that hold by themselves
        self.faults: list[Fault] = []
        for number, record in enumerate(records, first):
            try:
                flaw = (
                    "its record is missing" if record is None else _flaw(record, number, aggregator)
                )
            except MISSHAPEN:
                flaw = "its record cannot be read"
            if flaw:
                self.faults.append(Fault(number, flaw))
            else:
                self.sound[number] = record
        self.digests = {number: digest_of(record) for number, record in self.sound.items()}
        self.faults = sorted([*self.faults, *self._broken_links()])

    @property
    def ends_unsigned(self) -> bool:
        return self.last in self.sound and not self.sound[self.last]["signed"]

    def _broken_links(self) -> Iterator[Fault]:
        digests, is_begun = {0: START} | self.digests, False
        for number, record in self.sound.items():
            if is_begun and not record["signed"]:
                yield Fault(number, "its record is unsigned, after signed ones")
            is_begun = is_begun or record["signed"]
            if number - 1 in digests and record["seal"].get("previous") != digests[number - 1]:
                text = f"its record, or an earlier one, is not what round {number} follows from"
                yield Fault(number - 1, text)
