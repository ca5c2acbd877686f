"""The parties that a federation file names."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from secagg._util.calls import unknown
from secagg._util.checks import shown, whole
from secagg.errors import UsageError
from secagg.federation.keys import SERVER, path_in, section
from secagg.roles import MAX_DEGREE, checked_epsilon
from secagg.wire.identity import from_hex


@dataclass(frozen=True)
class Server:
    """The aggregator, which is the only party that listens."""

    url: str
    identity: bytes
    certificate: Path | None  # trusted authorities; by default the identity signs the certificate

    @classmethod
    def parse(cls, table: object, folder: Path) -> Self:
        where = "[aggregator]"
        values = section(where, table, SERVER)
        url = values["url"].strip().rstrip("/")
        try:
            parts = urlsplit(url)
            sound = parts.hostname and parts.port != 0 and url.isprintable() and " " not in url
            sound = sound and not (parts.query or parts.fragment or parts.username)
        except ValueError:
            sound = False
        if not sound or parts.scheme not in ("http", "https"):
            raise UsageError(f"url in {where} must look like https://host:port, not {url!r}")
        if parts.scheme == "http" and not values["insecure"]:
            raise UsageError(f"url in {where} has no TLS; write https, or set insecure = true")
        certificate = path_in(folder, values["certificate"]) if values["certificate"] else None
        identity = from_hex(f"identity in {where}", values["identity"])
        return cls(parts.geturl(), identity, certificate)

    @property
    def secure(self) -> bool:
        return self.url.startswith("https:")

    @property
    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return str(parts.hostname), parts.port or (443 if self.secure else 80)


def normal_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


@dataclass(frozen=True)
class Member:
    """A site, a key holder or an auditor."""

    name: str
    identity: bytes
    degree: int | None
    budget: float | None  # a site's own privacy budget, which replaces the federation's

    @classmethod
    def parse(cls, where: str, table: object, keys: dict[str, Any]) -> Self:
        values = section(where, table, keys)
        name = normal_name(values["name"])
        one_line = not any(unicodedata.category(c) in ("Cc", "Zl", "Zp") for c in name)
        if not (one_line and 0 < len(name) <= 100):
            raise UsageError(f"name in {where} must be one line of 1 to 100 characters")
        if (degree := values.get("degree")) is not None:
            whole(f"degree in {where}", degree, 0, MAX_DEGREE)
        if (budget := values.get("budget")) is not None:
            budget = checked_epsilon(f"budget in {where}", budget)
        return cls(name, from_hex(f"identity in {where}", values["identity"]), degree, budget)


def identity_of(key: str, entry: object, sites: tuple[Member, ...]) -> bytes:
    """Return the identity that an entry of a list such as may_reveal stands for."""
    if not isinstance(entry, str):
        raise UsageError(f"{key} takes sites' names in quotes, not {shown(entry)}")
    name = normal_name(entry)
    if name in (identities := {site.name: site.identity for site in sites}):
        return identities[name]
    if re.fullmatch("[0-9a-fA-F]{64}", name):
        return bytes.fromhex(name)
    error = unknown(f"site in {key}:", name, identities)
    raise UsageError(f"{error} (for a site that has left the file, write its identity's 64 digits)")
