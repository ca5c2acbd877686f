"""A trail as one zip file, which verifies with no aggregator and no key."""

import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from secagg._util import files
from secagg.audit.chain import DETAILS, MISSHAPEN, view
from secagg.audit.head import Head
from secagg.audit.verdict import Verdict
from secagg.errors import MessageError, StorageError
from secagg.federation.file import Federation

VERSION = 1
_CONTENTS = "trail.json"
_LARGEST = 2**24  # bytes of a member, as of a message
# The last two are for a member under a password, or in a compression that Python lacks.
_UNREADABLE = (BadZipFile, EOFError, zlib.error, NotImplementedError, RuntimeError)


def _record_name(number: int) -> str:
    return f"records/{number:06}.json"


def _part_name(number: int, part: int) -> str:
    return f"models/{number:06}/{part:06}"


class Writer:
    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive

    def _json(self, name: str, value: object) -> None:
        self._archive.writestr(name, json.dumps(value, indent=1), ZIP_DEFLATED)

    def model(self, number: int, messages: list[bytes]) -> None:
        for part, message in enumerate(messages):
            self._archive.writestr(_part_name(number, part), message)

    def trail(self, head: Any, records: list[Any], sections: Sequence[str], later: Any) -> None:
        """`later` is the head once the models were fetched, or None if there are no models."""
        sections = [name for name in sections if name != DETAILS]  # a bundle is for handing on
        for number, record in enumerate(records, 1):
            with suppress(*MISSHAPEN):  # it is then missing
                self._json(_record_name(number), view(record, sections))
        self._json(
            _CONTENTS, {"version": VERSION, "head": head, "later": later, "sections": sections}
        )


@contextmanager
def writing(path: Path) -> Iterator[Writer]:
    with files.atomic(path) as file, ZipFile(file, "w") as archive:
        yield Writer(archive)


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


def _verdict(archive: ZipFile, federations: Sequence[Federation]) -> Verdict:
    contents, aggregator = _json(archive, _CONTENTS), federations[0].aggregator.identity
    try:
        version, later, sections = contents["version"], contents["later"], {*contents["sections"]}
    except MISSHAPEN:
        raise BadZipFile(f"it has no sound {_CONTENTS} at its top") from None
    if version != VERSION:
        raise MessageError("version", "the bundle has a newer format; upgrade secagg")
    head = Head.verified(contents.get("head"), aggregator)
    records = [_json(archive, _record_name(number)) for number in range(1, head.ended + 1)]
    verdict = Verdict.of(federations, head, records, sections)
    if later is not None:
        if (later := Head.verified(later, aggregator)).ended < head.ended:
            raise MessageError("order", "the bundle's second head is older than its first")
        for number in sorted(head.kept.keys() & later.kept.keys()):
            messages: list[bytes] = []
            while (message := _member(archive, _part_name(number, len(messages)))) is not None:
                messages.append(message)
            verdict.check_model(number, messages)
    return verdict


def verified(path: Path, federations: Sequence[Federation]) -> Verdict:
    try:
        with ZipFile(path) as archive:
            return _verdict(archive, federations)
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    except _UNREADABLE as error:
        cause = f"{path} is no bundle ({error}); pass what `secagg verify --export` wrote"
        raise MessageError("malformed", cause) from None
