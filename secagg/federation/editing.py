"""Edits of a federation file that keep its comments, its layout and its encoding."""

import codecs
import json
import os
import re
import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT

from secagg._util import files
from secagg.errors import StorageError, UsageError
from secagg.federation import tomltext
from secagg.federation.file import Federation

Key = tuple[str | int, ...]  # such as ("round", "deadline") or ("sites", 2, "budget")
_DOOMED = "\0"  # marks a line that is to be deleted. No TOML text has this character


def quoted(value: object) -> str:
    """Return a text or a number as TOML spells it."""
    return json.dumps(value, ensure_ascii=False)


def section_text(name: str, values: Mapping[str, object]) -> str:
    lines = [f"[[{name}]]", *(f"{key} = {quoted(value)}" for key, value in values.items())]
    return "\n" + "\n".join(lines) + "\n"


def value_in(document: Any, key: Key) -> Any:
    """Return a value of a parsed file, or None if the file does not set it."""
    for part in key:
        if (document := document[part] if isinstance(part, int) else document.get(part)) is None:
            return None
    return document


class Editor:
    """`text` is the file after the edits so far, and `values` is what it says."""

    def __init__(self, federation: Federation) -> None:
        self._original = federation
        self.text, self.values = federation.text, tomltext.parse(federation.text)
        self._encoding = "utf-8-sig" if self.text.startswith(codecs.BOM_UTF8) else "utf-8"
        if self.text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            self._encoding = "utf-16"
        self._newline = "\r\n" if "\r\n" in self.text.decode(self._encoding) else "\n"

    def _document(self) -> Any:
        text = self.text.decode(self._encoding).replace("\r\n", "\n")
        try:
            return tomlkit.parse(text.removesuffix("\n") + "\n")
        except TOMLKitError as error:
            raise UsageError(f"cannot edit the file ({error}); edit it by hand") from None

    def _keep(self, text: str) -> None:
        self.text = text.replace("\n", self._newline).encode(self._encoding)
        self.values = tomltext.parse(self.text)

    def set(self, key: Key, value: object) -> None:
        """Set a value, or with None delete it."""
        if value_in(self.values, key) == value:
            return
        table = document = self._document()
        for part in key[:-1]:
            if isinstance(part, str) and part not in table:
                table[part] = tomlkit.table()
            table = table[part]
        if value is None:
            del table[key[-1]]
        else:
            table[key[-1]] = value
        self._keep(document.as_string())

    def copy(self, source: Federation, *keys: Key) -> None:
        """Give these keys the values that they have in another version of the file."""
        theirs = tomltext.parse(source.text)
        for key in keys:
            self.set(key, value_in(theirs, key))

    def append(self, section: str, values: Mapping[str, object]) -> None:
        """Add an entry straight after the last one, and before any comment on what follows."""
        document, end = self._document(), ""
        if (entries := document.get(section)) is None:
            end = section_text(section, values)
        elif isinstance(entries, AoT):
            *_, last = entries[-1].values()
            last.trivia.trail += section_text(section, values)
        else:
            (entry := tomlkit.inline_table()).update(values)
            entries.append(entry)
        self._keep(document.as_string() + end)

    def remove(self, section: str, index: int) -> None:
        """Delete an entry's own lines. Comments on other lines stay."""
        document = self._document()
        if isinstance(entries := document[section], AoT):
            for item in (entries[index], *entries[index].values()):
                item.trivia.indent = _DOOMED
        else:
            del entries[index]
        self._keep(re.sub(f"(?m)(^\n)?^{_DOOMED}.*\n", "", document.as_string()))

    def result(self) -> Federation:
        """Return the edited file, or raise if it cannot be used."""
        return self._original.with_text(self.text)


def replace_file(old: Federation, new: Federation) -> Path:
    """Write `new` over the file that `old` was read from. Return the path where `old` is kept."""
    assert old.path is not None
    files.ordinary_size(old.path)  # refuses a pipe
    if tomltext.read(old.path) != old.text:
        raise StorageError(f"someone has just changed {old.path}; run the command again")
    names = (old.path.with_stem(f"{old.path.stem}.{number}") for number in count(1))
    earlier, target = next(name for name in names if not os.path.lexists(name)), old.path.resolve()
    files.create(earlier, old.text, private=False)
    with files.atomic(target) as file:
        file.write(new.text)
        for copy in (earlier, file.name):
            shutil.copymode(target, copy)
    return earlier
