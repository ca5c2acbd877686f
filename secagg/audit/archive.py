"""Reads a bundle's zip file, which comes from another party, in work that follows from its size."""

import zlib
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from secagg._util import jsontext
from secagg._util.checks import shown
from secagg.errors import MessageError

LARGEST = 2**26  # bytes of a member
_INFLATION = 200  # for the whole file, beyond one largest member. Records of 4,096 sites reach 60
_VALUES_A_BYTE = 5  # likewise, beyond one largest document. Such records reach 2.5
# The last two come from a feature that Python lacks, and from a member with a password.
UNREADABLE = (BadZipFile, EOFError, zlib.error, NotImplementedError, RuntimeError)


def too_large(reason: str) -> MessageError:
    return MessageError(
        "too-large",
        f"the bundle is past a limit: {reason}; ask its maker for the file as "
        "`secagg verify --export` wrote it",
    )


class Archive:
    def __init__(self, file: ZipFile, size: int) -> None:
        """`size` is the file's on disk. `zipfile` inflates no more of a member than it states."""
        members = [each for each in file.infolist() if not each.is_dir()]
        for each in members:
            # Python inflates bzip2 and LZMA with no bound, whatever size the member states.
            if each.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
                raise too_large(f"{shown(each.filename)} has another compression than Deflate")
            if each.file_size > LARGEST:
                raise too_large(f"{shown(each.filename)} has more than {LARGEST:,} bytes")
        self.names = [each.filename for each in members]
        if sum(file.getinfo(name).file_size for name in self.names) > LARGEST + _INFLATION * size:
            raise too_large(f"it inflates to more than {_INFLATION} times its size")
        self._file, self._values_left = file, jsontext.MOST_VALUES + _VALUES_A_BYTE * size

    def member(self, name: str) -> bytes | None:
        """Return a member's content, or None if it is missing, or no bytes if it is damaged."""
        try:
            with self._file.open(name) as member:
                return member.read(self._file.getinfo(name).file_size + 1)
        except KeyError:
            return None
        except UNREADABLE:
            return b""

    def json(self, name: str) -> Any:
        """Return a member's document, or None if it is missing, or {} if it is damaged."""
        if (data := self.member(name)) is None:
            return None
        self._values_left -= jsontext.values_in(data)
        if self._values_left < 0:
            raise too_large(
                f"its JSON has more than {_VALUES_A_BYTE} values for each byte of the file"
            )
        try:
            return jsontext.parse(data)
        except jsontext.TooMuch as error:
            raise too_large(f"{name} cannot be read, because {error}") from None
        except ValueError:
            return {}
