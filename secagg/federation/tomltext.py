"""Read the federation file's TOML, within limits.

`tomllib` has none of its own. Its time and memory grow with the square of the dots in a key.
"""

import codecs
import re
import tomllib
from typing import Any

from secagg._util import files
from secagg._util.files import PathLike
from secagg.errors import UsageError

DEEPEST = 32  # parts of a dotted key, or levels of brackets
MOST_TOKENS = 250_000  # texts, comments and punctuation. A site takes about 10, and a bound 3
_QUOTED = (
    r'"""(?:[^"\\]+|\\[\s\S]|"(?!""))*"{0,5}',
    r"'''(?:[^']+|'(?!''))*'{0,5}",
    r'"(?:[^"\\\n]+|\\.)*"?',
    r"'[^'\n]*'?",
)
_HUGE = r"(?P<huge>\b[0-9][0-9_]{400})"  # longer than any float. Python refuses 4,301 digits
# A text matches even without its end, so that the search never goes back.
_TOKEN = re.compile("|".join([*_QUOTED, "#.*", r"(?P<mark>[][{}.,=])", _HUGE]))


def read(path: PathLike) -> bytes:
    return files.read(path, limit=files.SMALL)


def _require_within_limits(text: str) -> None:
    depth = dots = 0
    for count, token in enumerate(_TOKEN.finditer(text), 1):
        mark, excess = token["mark"], None
        if mark:
            depth += (mark in "[{") - (mark in "]}")
            dots = dots + 1 if mark == "." else 0
        if count > MOST_TOKENS:
            excess = f"takes the file past {MOST_TOKENS:,} texts, comments and punctuation marks"
        elif dots >= DEEPEST:
            excess = f"has a key of more than {DEEPEST} parts"
        elif depth > DEEPEST:
            excess = f"nests more than {DEEPEST} brackets"
        elif token["huge"]:
            excess = "has a number of more than 64 bits"
        if excess:
            line = text.count("\n", 0, token.start()) + 1
            raise UsageError(f"line {line} {excess}, which is the limit")


def parse(data: bytes) -> dict[str, Any]:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("the text is not Unicode; save the file as UTF-8") from None
    _require_within_limits(text)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise UsageError(
            f"this is not TOML: {error}. Use straight quotes, ordinary spaces, LF or CRLF, "
            "two brackets in [[sites]], and in paths / not \\"
        ) from None
