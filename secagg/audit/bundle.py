"""A bundle: the audit log as one zip file, which verifies with no aggregator and no key.

Its maker signs the list of its members, since a reader cannot know what the maker was given.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from blake3 import blake3

from secagg._util import files
from secagg.audit.archive import UNREADABLE, Archive, too_large
from secagg.audit.chain import DETAILS, MISSHAPEN, Fault, canonical, view
from secagg.audit.checkpoint import Checkpoint
from secagg.audit.sums import SumsCheckpoint, SumsVerdict
from secagg.audit.verdict import Verdict
from secagg.errors import MessageError
from secagg.federation.file import Federation
from secagg.roles import Endorsement
from secagg.wire.identity import Identity, is_signed, sign

VERSION = 4
_MAGIC = b"SABU\1"
_CONTENTS = "trail.json"
MOST_MISSING = 10_000  # records. Each missing one is a fault of its own


def _record_name(number: int, folder: str = "records") -> str:
    return f"{folder}/{number:06}.json"


def _endorsements_name(number: int) -> str:
    return f"endorsements/{number:06}"


def _part_name(number: int, part: int) -> str:
    return f"models/{number:06}/{part:06}"


class Writer:
    def __init__(self, archive: ZipFile, maker: Identity) -> None:
        self._archive, self._maker = archive, maker
        self._members: dict[str, str] = {}
        self._sums: Any = None  # the signed checkpoint of the sums

    def _add(self, name: str, data: bytes, compression: int) -> None:
        self._archive.writestr(name, data, compression)
        self._members[name] = blake3(data).hexdigest()

    def model(self, number: int, messages: Iterable[bytes]) -> Iterator[bytes]:
        """Yield each of a model's messages, once it is written."""
        for part, message in enumerate(messages):
            self._add(_part_name(number, part), message, ZIP_STORED)
            yield message

    def endorsements(self, number: int, messages: list[bytes]) -> None:
        if messages:
            self._add(_endorsements_name(number), b"".join(messages), ZIP_DEFLATED)

    def _records(self, folder: str, records: list[Any], sections: Sequence[str]) -> None:
        for number, record in enumerate(records, 1):
            with suppress(*MISSHAPEN):  # verifying then reports the record as missing
                text = json.dumps(view(record, sections), indent=1)
                self._add(_record_name(number, folder), text.encode(), ZIP_DEFLATED)

    def sums(self, checkpoint: Any, records: list[Any]) -> None:
        """Write the sums' records. Their results stay with the sites."""
        self._sums = checkpoint
        self._records("sums", records, ())

    def audit_log(
        self, checkpoint: Any, records: list[Any], sections: Sequence[str], later: Any, since: int
    ) -> None:
        """Finish the bundle. `later` is the checkpoint after any models were fetched, or None.

        `since` is the earliest model that the maker may fetch.
        """
        sections = [name for name in sections if name != DETAILS]  # a bundle goes to others
        self._records("records", records, sections)
        contents = {"version": VERSION, "head": checkpoint, "later": later, "sections": sections}
        contents |= {"maker": self._maker.public.hex(), "members": self._members, "since": since}
        contents["sums"] = self._sums
        contents["signature"] = sign(self._maker, _MAGIC + canonical(contents)).hex()
        self._archive.writestr(_CONTENTS, json.dumps(contents, indent=1), ZIP_DEFLATED)


@contextmanager
def writing(path: Path, maker: Identity) -> Iterator[Writer]:
    with files.atomic(path) as file, ZipFile(file, "w") as archive:
        yield Writer(archive, maker)


def _contents(archive: Archive, federations: Sequence[Federation]) -> dict[str, Any]:
    try:
        contents = dict(archive.json(_CONTENTS))
        if contents["version"] > VERSION:
            raise MessageError("version", "the bundle has a newer format; upgrade secagg")
        maker, signature = map(bytes.fromhex, (contents["maker"], contents.pop("signature")))
        is_sound = is_signed(maker, signature, _MAGIC + canonical(contents))
    except MISSHAPEN:
        raise BadZipFile(f"it has no valid {_CONTENTS} at its top") from None
    if not is_sound:
        raise MessageError("signature", f"the bundle's {_CONTENTS} has been changed; get it again")
    if not any(maker in file.parties or file.is_auditor(maker) for file in federations):
        raise MessageError(
            "stranger",
            f"the bundle is made by {maker.hex()[:8]}, whom this federation file does not name; "
            "use the right file, or add one that does with --earlier",
        )
    return contents


def _unlisted(archive: Archive, members: dict[str, str]) -> Iterator[Fault]:
    """Yield a fault for each member that the maker has not signed for, or that appears twice."""
    seen = set()
    for name in archive.names:
        digest = blake3(archive.member(name) or b"").hexdigest()
        if name in seen or (name != _CONTENTS and digest != members.get(name)):
            if not (number := re.match(r"(records|models|endorsements|sums)/([0-9]{1,18})", name)):
                raise MessageError("altered", f"{name!r} has been added to the bundle")
            text = f"the bundle's {name!r} is not what its maker wrote"
            yield Fault(int(number[2]), text, "sum" if number[1] == "sums" else "round")
        seen.add(name)


def _messages(archive: Archive, number: int) -> Iterator[bytes]:
    for part in count():
        if (message := archive.member(_part_name(number, part))) is None:
            return
        yield message


def _records(archive: Archive, folder: str, ended: int) -> list[Any]:
    if ended > len(archive.names) + MOST_MISSING:
        raise too_large(f"it lacks over {MOST_MISSING:,} of the {ended:,} records it states")
    return [archive.json(_record_name(number, folder)) for number in range(1, ended + 1)]


def _verdict(archive: Archive, federations: Sequence[Federation]) -> Verdict:
    contents, aggregator = _contents(archive, federations), federations[0].aggregator.identity
    checkpoint = Checkpoint.verified(contents["head"], aggregator)
    last = SumsCheckpoint()
    if contents.get("sums"):  # a bundle of up to version 2 has no chain of sums
        last = SumsCheckpoint.verified(contents["sums"], aggregator)
    sums = SumsVerdict(federations, last, _records(archive, "sums", last.ended))
    records = _records(archive, "records", checkpoint.ended)
    verdict = Verdict(federations, checkpoint, records, contents["sections"], sums)
    for number in verdict.endorsed.sites:
        joined, size = archive.member(_endorsements_name(number)) or b"", Endorsement.SIZE
        verdict.endorsed.add(joined[at : at + size] for at in range(0, len(joined), size))
    if contents["later"] is not None:
        later = Checkpoint.verified(contents["later"], aggregator)
        since = contents.get("since", 0)
        for number in sorted(n for n in checkpoint.kept.keys() & later.kept if n >= since):
            verdict.check_model(number, _messages(archive, number))
    known = {(fault.of, fault.round) for fault in verdict.faults}
    unlisted = _unlisted(archive, contents["members"])
    verdict.faults += (fault for fault in unlisted if (fault.of, fault.round) not in known)
    return verdict


def verified(path: Path, federations: Sequence[Federation]) -> Verdict:
    size = files.ordinary_size(path)
    try:
        with files.trying_to(f"read {path}"), ZipFile(path) as file:
            return _verdict(Archive(file, size), federations)
    except (*UNREADABLE, *MISSHAPEN) as error:
        cause = f"{path} is no bundle ({error}); pass what `secagg verify --export` wrote"
        raise MessageError("malformed", cause) from None
