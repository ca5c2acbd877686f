"""Names and public identities, as people paste them into a command."""

import os
import re
import unicodedata

from nacl.bindings import crypto_core_ed25519_is_valid_point

from secagg._util import files
from secagg._util.checks import shown
from secagg.errors import UsageError
from secagg.federation import keys
from secagg.federation.parties import Member
from secagg.wire.identity import KEY_FILE_MAGIC

_DIGITS = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")


def _contents(whose: str, path: str) -> str:
    if (data := files.read(path, limit=files.SMALL)).startswith(KEY_FILE_MAGIC):
        raise UsageError(
            f"{path} is a private key, and {whose} needs the public identity, which `secagg "
            "identity` prints from it. If another party has sent you this file, it must make a new "
            "key, and send only what that command prints"
        )
    return data.replace(b"\0", b"").decode(errors="ignore")  # PowerShell writes UTF-16


def identity_in(whose: str, text: str) -> bytes:
    """Return the public identity in a text, or in the file that the text names."""
    text = _contents(whose, text) if os.path.exists(text) else text
    text = "".join(c for c in text.lower() if unicodedata.category(c) != "Cf")
    # Mail wraps a long line, and people put the digits into groups.
    found = set(_DIGITS.findall(text) or _DIGITS.findall(re.sub(r"[\s:>-]", "", text)))
    if len(found) != 1:
        raise UsageError(
            f"{whose} needs one public identity: the 64 hexadecimal digits that `secagg identity` "
            "prints, or a file that has them"
        )
    if not crypto_core_ed25519_is_valid_point(identity := bytes.fromhex(found.pop())):
        raise UsageError(f"the identity of {whose} has a wrong digit; ask its owner for it again")
    return identity


def member(role: str, name: str, identity: str) -> tuple[str, bytes]:
    whose = f"the {role} {shown(name)}"
    if any(unicodedata.category(c) == "Cs" for c in name):  # bytes that the locale cannot decode
        raise UsageError(f"the name of {whose} is not Unicode; use a terminal that has UTF-8")
    table = {"name": name, "identity": identity_in(whose, identity).hex()}
    parsed = Member.parse(whose, table, keys.HOLDER)
    return parsed.name, parsed.identity


def members(role: str, entries: list[str] | None) -> list[tuple[str, bytes]]:
    """Read the values of a repeated option such as --site NAME=IDENTITY."""
    pairs = [entry.rpartition("=") for entry in entries or ()]
    if not all(name for name, _, _ in pairs):
        raise UsageError(f'write each {role} as --{role.replace(" ", "-")} "NAME=IDENTITY"')
    return [member(role, name, identity) for name, _, identity in pairs]
