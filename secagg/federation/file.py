"""The federation file: who takes part, where the services are, and the terms of each round."""

import codecs
import tomllib
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from secagg._util import files
from secagg._util.checks import positive, shown, whole
from secagg._util.files import PathLike
from secagg._util.wording import located, wording
from secagg.errors import UsageError
from secagg.federation import rulespec
from secagg.roles import DEFAULT_MAX_DEGREE, MAX_DEGREE, Job, Settings, Terms, jobs
from secagg.weights import Layout, Weights
from secagg.wire.identity import Identity, from_hex

VERSION = 1
_REQUIRED: Any = object()
_NUMBER = (int, float)
# Each key's type and default.
_TOP = {
    "version": (int, VERSION),
    "model": (str, _REQUIRED),
    "rounds": (int, None),
    "round": (dict, {}),
    "aggregator": (dict, _REQUIRED),
    "key_holder": (dict, _REQUIRED),
    "sites": (list, _REQUIRED),
}
_ROUND = {
    "rule": (str, "mean"),
    "min_clients": (int, Settings.min_clients),
    "deadline": (_NUMBER, 3600),
    "bound": (_NUMBER, Settings.bound),
    "max_norm": (_NUMBER, Settings.max_norm),
    "max_degree": (int, DEFAULT_MAX_DEGREE),
    "engine": (str, Settings.engine),
}
# The spelling of the options that the file sets, for an error's remedies.
FILE_KEYS = {key: f"{key} in every party's federation file" for key in _ROUND}
_SERVER = {
    "url": (str, _REQUIRED),
    "identity": (str, _REQUIRED),
    "certificate": (str, None),
    "insecure": (bool, False),
}
_SITE = {"name": (str, _REQUIRED), "identity": (str, _REQUIRED), "degree": (int, None)}
_WORDS = {
    int: "a whole number",
    _NUMBER: "a number",
    str: "text in quotes",
    bool: "true or false",
    dict: "a [section]",
    list: "a list of [[sections]]",
}


def _section(where: str, table: object, keys: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a section")
    for key, value in table.items():
        if key not in keys:
            homes = ("the top, before any section", _TOP), ("[round]", _ROUND)
            if home := next((name for name, others in homes if key in others), None):
                raise UsageError(f"the key {key!r} is in {where}, and belongs in {home}")
            raise rulespec.unknown(f"key in {where}:", key, keys)
        kind = keys[key][0]
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            raise UsageError(f"{key} in {where} must be {_WORDS[kind]}, not {shown(value)}")
    values = {key: table.get(key, default) for key, (_, default) in keys.items()}
    if missing := [key for key, value in values.items() if value is _REQUIRED]:
        raise UsageError(f"{where} lacks the key '{missing[0]}'")
    return values


def _path(folder: Path, text: str) -> Path:
    if not text.isprintable():
        raise UsageError(f"the path {text!r} has a control character; write / in place of \\")
    return folder / text.replace("\\", "/")


@dataclass(frozen=True)
class Server:
    role: str
    url: str
    identity: bytes
    certificate: Path | None  # by default, the service's identity vouches for its certificate

    @classmethod
    def parse(cls, role: str, table: object, folder: Path) -> Self:
        where = f"[{role.replace(' ', '_')}]"
        values = _section(where, table, _SERVER)
        url = values["url"].strip().rstrip("/")
        try:
            parts = urlsplit(url)
            sound = parts.hostname and parts.port != 0 and url.isprintable() and " " not in url
            sound = sound and not (parts.path or parts.query or parts.fragment or parts.username)
        except ValueError:
            sound = False
        if not sound or parts.scheme not in ("http", "https"):
            raise UsageError(f"url in {where} must look like https://host:port, not {url!r}")
        if parts.scheme == "http" and not values["insecure"]:
            raise UsageError(f"url in {where} has no TLS; write https, or set insecure = true")
        certificate = _path(folder, values["certificate"]) if values["certificate"] else None
        url = parts.geturl()
        return cls(role, url, from_hex(f"identity in {where}", values["identity"]), certificate)

    @property
    def secure(self) -> bool:
        return self.url.startswith("https:")

    @property
    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return str(parts.hostname), parts.port or (443 if self.secure else 80)


@dataclass(frozen=True)
class Member:
    name: str
    identity: bytes
    degree: int | None

    @classmethod
    def parse(cls, number: int, table: object) -> Self:
        values = _section(where := f"site {number}", table, _SITE)
        name = unicodedata.normalize("NFC", values["name"].strip())
        one_line = not any(unicodedata.category(c) in ("Cc", "Zl", "Zp") for c in name)
        if not (one_line and 0 < len(name) <= 100):
            raise UsageError(f"name in {where} must be one line of 1 to 100 characters")
        if values["degree"] is not None:
            whole(f"degree in {where}", values["degree"], 1, MAX_DEGREE)
        return cls(name, from_hex(f"identity in {where}", values["identity"]), values["degree"])


@dataclass(frozen=True)
class Federation:
    model: Path  # the first reference, which only the aggregator reads
    rounds: int | None  # how many must release; None for no end
    rule: str  # as it was typed
    deadline: float
    settings: Settings
    aggregator: Server
    key_holder: Server
    sites: tuple[Member, ...]

    @classmethod
    def load(cls, path: PathLike) -> Self:
        try:
            with wording(FILE_KEYS):
                return cls.parse(files.read(path), Path(path).absolute().parent)
        except UsageError as error:
            raise located(error, f"in {path}: ") from None

    @classmethod
    def parse(cls, data: bytes, folder: Path) -> Self:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            document = tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
        except UnicodeDecodeError:
            raise UsageError("the text is not Unicode; save the file as UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"this is not TOML: {error}. Use straight quotes, ordinary spaces, LF or CRLF, "
                "and in paths / not \\"
            ) from None
        if isinstance(version := document.get("version"), int) and version != VERSION:
            raise UsageError(f"this release reads version {VERSION} of the file; upgrade secagg")
        top = _section("the file", document, _TOP)
        terms = _section("[round]", top["round"], _ROUND)
        sites = tuple(Member.parse(i, site) for i, site in enumerate(top["sites"], 1))
        degrees = tuple(site.degree for site in sites if site.degree is not None)
        if 0 < len(degrees) < len(sites):
            raise UsageError("give every site a degree, or none of them")
        settings = Settings(
            rule=rulespec.parse(terms["rule"]),
            degrees=degrees or None,
            bound=terms["bound"],
            max_norm=terms["max_norm"],
            min_clients=terms["min_clients"],
            engine=terms["engine"],
        )
        return cls(
            model=_path(folder, top["model"]),
            rounds=top["rounds"],
            rule=terms["rule"],
            deadline=terms["deadline"],
            settings=settings.for_training(whole("max_degree", terms["max_degree"], 1, MAX_DEGREE)),
            aggregator=Server.parse("aggregator", top["aggregator"], folder),
            key_holder=Server.parse("key holder", top["key_holder"], folder),
            sites=sites,
        )

    def __post_init__(self) -> None:
        positive("deadline", self.deadline, 0.01, 1e8)
        if self.rounds is not None:
            whole("rounds", self.rounds, 1)
        servers = self.aggregator.identity, self.key_holder.identity
        for what, values in [
            ("name", [site.name for site in self.sites]),
            ("identity", [identity.hex() for identity in (*servers, *self.roster)]),
        ]:
            if repeated := [value for value, count in Counter(values).items() if count > 1]:
                raise UsageError(f"two parties have the {what} {repeated[0]!r}; each needs its own")
        self.terms(Weights([0.0]).layout)  # whatever the model, the rule needs enough sites

    @property
    def roster(self) -> tuple[bytes, ...]:
        return tuple(site.identity for site in self.sites)

    def terms(self, layout: Layout) -> Terms:
        return jobs.make_terms(self.settings, layout, len(self.sites))

    def job(self, model: Weights) -> Job:
        """The round that starts from this model."""
        return jobs.make_job(self.settings, model.layout, len(self.sites), model)

    def require_role(self, identity: Identity, server: Server) -> None:
        if identity.public != server.identity:
            raise UsageError(
                f"{identity!r} is not the {server.role} that the federation file names"
            )
