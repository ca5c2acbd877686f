"""The federation file's keys, with their types and defaults."""

import re
from pathlib import Path
from typing import Any

from secagg._util.calls import unknown
from secagg._util.checks import shown
from secagg.errors import UsageError
from secagg.roles import DEFAULT_MAX_DEGREE, Configuration, Privacy

VERSION = 7
_REQUIRED: Any = object()
_NUMBER, _BOUND, _HOLDERS, _NAMES = (int, float), (int, float, dict), (str, list), (list,)
TOP = {
    "version": (int, 4),  # a file that states none may be from before version 5
    "model": (str, None),
    "model_digest": (str, None),
    "rounds": (int, None),
    "keep_models": (int, 5),
    "round": (dict, {}),
    "privacy": (dict, None),
    "aggregator": (dict, _REQUIRED),
    "key_holders": (_HOLDERS, None),
    "sites": (list, _REQUIRED),
    "auditors": (list, []),
}
ROUND: dict[str, Any] = {
    "rule": (str, "mean"),
    "min_clients": (int, None),
    "allow_dominance": (bool, False),
    "may_reveal": (_NAMES, []),
    "may_reveal_sums": (_NAMES, []),
    "colluding": (int, None),
    "deadline": (_NUMBER, 3600),
    "grace": (_NUMBER, 30),
    "bound": (_BOUND, None),
    "max_norm": (_NUMBER, None),
    "bits": (int, None),
    "max_degree": (int, DEFAULT_MAX_DEGREE),
    "engine": (str, Configuration.engine),
    "kinds": (dict, None),
    "server_optimiser": (str, None),
}
WAIVERS = "may_reveal", "may_reveal_sums"  # the keys of [round] that list sites
PRIVACY = {
    "clip_norm": (_NUMBER, _REQUIRED),
    "noise_multiplier": (_NUMBER, _REQUIRED),
    "budget": (_NUMBER, _REQUIRED),
    "delta": (_NUMBER, Privacy.delta),
    "colluding_clients": (int, Privacy.colluding_clients),
}
# How an error's remedy names each option that the file sets.
FILE_KEYS = {
    key: f"{key} in every party's federation file"
    for key in (*ROUND, "key_holders", "colluding_clients")
} | {"privacy": "[privacy] in the federation file", "budget": "budget in its federation file"}
SERVER = {
    "url": (str, _REQUIRED),
    "identity": (str, _REQUIRED),
    "certificate": (str, None),
    "insecure": (bool, False),
}
ADDRESS = tuple(("aggregator", key) for key in SERVER if key != "identity")  # each party's own
# No fingerprint covers these keys, so the coordinator's edit of one waits for nobody.
UNAGREED = (
    *((key,) for key in ("model", "rounds", "keep_models")),
    *(("round", key) for key in ("deadline", "grace", "engine")),
    *ADDRESS,
)
HOLDER = {"name": (str, _REQUIRED), "identity": (str, _REQUIRED)}
SITE = HOLDER | {"degree": (int, None), "budget": (_NUMBER, None)}
_WORDS = {
    int: "a whole number",
    _NUMBER: "a number",
    _BOUND: "a number, or a [round.bound] section with one for each tensor",
    str: "text in quotes",
    bool: "true or false",
    dict: "a [section]",
    _HOLDERS: '"sites", or a list of [[key_holders]] sections',
    _NAMES: 'a list of names, such as ["North Hospital"]',
    list: "a list of [[sections]]",
}


def section(where: str, table: object, keys: dict[str, Any]) -> dict[str, Any]:
    """Check a section against its `keys`, and return its values with the defaults filled in."""
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a section")
    for key, value in table.items():
        if key not in keys:
            homes = ("the top, before any section", TOP), ("[round]", ROUND), ("[privacy]", PRIVACY)
            if home := next((name for name, others in homes if key in others), None):
                raise UsageError(f"the key {key!r} is in {where}, and belongs in {home}")
            raise unknown(f"key in {where}:", key, keys)
        kind = keys[key][0]
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            raise UsageError(f"{key} in {where} must be {_WORDS[kind]}, not {shown(value)}")
    values = {key: table.get(key, default) for key, (_, default) in keys.items()}
    if missing := [key for key, value in values.items() if value is _REQUIRED]:
        raise UsageError(f"{where} lacks the key '{missing[0]}'")
    return values


def digest_in(
    text: str | None, key: str = "model_digest", source: str = "`secagg check` prints"
) -> bytes | None:
    """Read a model's digest, in either case, and with any spaces or hyphens between its digits."""
    if text is None:
        return None
    if not re.fullmatch("[0-9a-f]{64}", digits := re.sub(r"\W", "", text).lower()):
        raise UsageError(f"{key} must have the 64 digits that {source}, not {shown(text)}")
    return bytes.fromhex(digits)


def path_in(folder: Path, text: str) -> Path:
    if not text.isprintable():
        raise UsageError(f"the path {text!r} has a control character; write / in place of \\")
    return folder / text.replace("\\", "/")
