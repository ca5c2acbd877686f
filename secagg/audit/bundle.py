"""A trail as one zip file, which verifies with no aggregator and no key.

Its maker signs the list of its members, since a reader cannot know what that party was given.
"""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from blake3 import blake3

from secagg._util import files
from secagg.audit.chain import DETAILS, MISSHAPEN, Fault, canonical, view
from secagg.audit.checkpoint import Checkpoint
from secagg.audit.verdict import Verdict
from secagg.errors import MessageError, StorageError
from secagg.federation.file import Federation
from secagg.wire.identity import Identity, is_signed, sign

VERSION = 1
_MAGIC = b"SABU\1"
_CONTENTS = "trail.json"
_LARGEST = 2**26  # bytes of a member
# The last two are for a member under a password, or in a compression that Python lacks.
_UNREADABLE = (BadZipFile, EOFError, zlib.error, NotImplementedError, RuntimeError)


def _record_name(number: int) -> str:
    return f"records/{number:06}.json"


def _part_name(number: int, part: int) -> str:
    return f"models/{number:06}/{part:06}"


class Writer:
    def __init__(self, archive: ZipFile, maker: Identity) -> None:
        self._archive, self._maker = archive, maker
        self._members: dict[str, str] = {}

    def _add(self, name: str, data: bytes, compression: int) -> None:
        self._archive.writestr(name, data, compression)
        self._members[name] = blake3(data).hexdigest()

    def model(self, number: int, messages: list[bytes]) -> None:
        for part, message in enumerate(messages):
            self._add(_part_name(number, part), message, ZIP_STORED)

    def audit_log(self, head: Any, records: list[Any], sections: Sequence[str], later: Any) -> None:
        """`later` is the head once the models were fetched, or None if there are no models."""
        sections = [name for name in sections if name != DETAILS]  # a bundle is for handing on
        for number, record in enumerate(records, 1):
            with suppress(*MISSHAPEN):  # it is then missing
                text = json.dumps(view(record, sections), indent=1)
                self._add(_record_name(number), text.encode(), ZIP_DEFLATED)
        contents = {"version": VERSION, "head": head, "later": later, "sections": sections}
        contents |= {"maker": self._maker.public.hex(), "members": self._members}
        contents["signature"] = sign(self._maker, _MAGIC + canonical(contents)).hex()
        self._archive.writestr(_CONTENTS, json.dumps(contents, indent=1), ZIP_DEFLATED)


@contextmanager
def writing(path: Path, maker: Identity) -> Iterator[Writer]:
    with files.atomic(path) as file, ZipFile(file, "w") as archive:
        yield Writer(archive, maker)


def _member(archive: ZipFile, name: str) -> bytes | None:
    """Nothing, if it is damaged."""
    try:
        with archive.open(name) as member:
            return member.read(_LARGEST)
    except KeyError:
        return None
    except _UNREADABLE:
        return b""


def _json(archive: ZipFile, name: str) -> Any:
    if (data := _member(archive, name)) is None:
        return None
    try:
        return json.loads(data)
    except MISSHAPEN:
        return {}


def _contents(archive: ZipFile, federations: Sequence[Federation]) -> dict[str, Any]:
    try:
        contents = dict(_json(archive, _CONTENTS))
        if contents["version"] > VERSION:
            raise MessageError("version", "the bundle has a newer format; upgrade secagg")
        maker, signature = (
            bytes.fromhex(contents["maker"]),
            bytes.fromhex(contents.pop("signature")),
        )
        is_sound = is_signed(maker, signature, _MAGIC + canonical(contents))
    except MISSHAPEN:
        raise BadZipFile(f"it has no sound {_CONTENTS} at its top") from None
    if not is_sound:
        raise MessageError("signature", f"the bundle's {_CONTENTS} has been changed; get it again")
    if not any(maker in file.parties or file.is_auditor(maker) for file in federations):
        raise MessageError(
            "stranger",
            f"the bundle is made by {maker.hex()[:8]}, whom this federation file does not name; "
            "use the right file, or add one that does with --earlier",
        )
    return contents


def _unlisted(archive: ZipFile, members: dict[str, str]) -> Iterator[Fault]:
    """The members that are not as their maker wrote them, or have a twin."""
    seen = set()
    for name in (each.filename for each in archive.infolist() if not each.is_dir()):
        digest = blake3(_member(archive, name) or b"").hexdigest()
        if name in seen or (name != _CONTENTS and digest != members.get(name)):
            if not (number := re.match(r"(?:records|models)/([0-9]{1,18})", name)):
                raise MessageError("altered", f"{name!r} has been added to the bundle")
            yield Fault(int(number[1]), f"the bundle's {name!r} is not what its maker wrote")
        seen.add(name)


def _verdict(archive: ZipFile, federations: Sequence[Federation]) -> Verdict:
    contents, aggregator = _contents(archive, federations), federations[0].aggregator.identity
    head = Checkpoint.verified(contents["head"], aggregator)
    records = [_json(archive, _record_name(number)) for number in range(1, head.ended + 1)]
    verdict = Verdict.of(federations, head, records, contents["sections"])
    if contents["later"] is not None:
        for number in sorted(
            head.kept.keys() & Checkpoint.verified(contents["later"], aggregator).kept
        ):
            messages: list[bytes] = []
            while (message := _member(archive, _part_name(number, len(messages)))) is not None:
                messages.append(message)
            verdict.check_model(number, messages)
    known = {fault.round for fault in verdict.faults}
    verdict.faults += (f for f in _unlisted(archive, contents["members"]) if f.round not in known)
    return verdict


def verified(path: Path, federations: Sequence[Federation]) -> Verdict:
    try:
        with ZipFile(path) as archive:
            return _verdict(archive, federations)
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    except (*_UNREADABLE, *MISSHAPEN) as error:
        cause = f"{path} is no bundle ({error}); pass what `secagg verify --export` wrote"
        raise MessageError("malformed", cause) from None
