"""What the sites ask to have added up, and the round that follows from that (spec §9)."""

import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple, Self

import numpy as np

from secagg._util.checks import positive, shown
from secagg.errors import MessageError, UsageError
from secagg.federation.file import Federation
from secagg.roles import Configuration, Scheme, scheme_for
from secagg.rules.base import Sum
from secagg.sums import limbs
from secagg.weights import Layout, Weights
from secagg.weights.names import some

MOST_VALUES, MOST_ARRAYS, LONGEST = 4_000_000, 1000, 200  # the last is in characters
_MOST_AXES = 32


def checked_name(name: object) -> str:
    text = unicodedata.normalize("NFC", name) if isinstance(name, str) else ""
    if not (text.strip() and _is_line(text)):
        cause = f"a sum's name must be one line of 1 to {LONGEST} characters, not {shown(name)}"
        raise UsageError(cause, option="name")
    return text


def _is_line(text: str) -> bool:
    """`isprintable` varies with Python's release, so the parties could disagree on it."""
    return len(text) <= LONGEST and not re.search(
        "[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", text
    )


def require_size(values: int, arrays: int) -> None:
    if arrays > MOST_ARRAYS or not 1 <= values <= MOST_VALUES:
        raise UsageError(
            f"a sum takes 1 to {MOST_VALUES:,} values, in up to {MOST_ARRAYS:,} arrays; "
            + ("split this one into several" if values else "this one has none")
        )


def label_of(number: int) -> bytes:
    return b"sum %d" % number


class Entry(NamedTuple):
    """One number, array or table in a sum."""

    key: str  # the keys that lead to it, joined by dots
    shape: tuple[int, ...]
    labels: str  # the digest of its pandas labels, or empty if it has none

    def __str__(self) -> str:
        what = f"shape {self.shape}" if self.shape else "a number"
        what += f" with the labels {self.labels[:8]}" * bool(self.labels)
        return f"{self.key!r}: {what}" if self.key else what


@dataclass(frozen=True)
class Description:
    """All sites must ask for the same one. It holds nothing of their values."""

    name: str
    entries: tuple[Entry, ...]  # in the order of their keys
    clip_norm: float | None  # only a private federation's sums have one

    def __post_init__(self) -> None:
        checked_name(self.name)
        require_size(self.size, len(self.entries))
        for key, _, _ in self.entries:
            if not _is_line(key):
                cause = f"a sum's keys must be one line of up to {LONGEST} characters"
                raise UsageError(f"{cause}, not {shown(key)}")

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        """Read another party's description."""
        try:
            entries = tuple(Entry(key, tuple(shape), x) for key, shape, x in fields["entries"])
            for _, shape, labels in entries:
                are_counts = all(type(n) is int and 0 <= n <= MOST_VALUES for n in shape)
                if len(shape) > _MOST_AXES or not are_counts:
                    raise ValueError
                if not re.fullmatch("([0-9a-f]{64})?", labels):
                    raise ValueError
            norm = None if fields["clip_norm"] is None else positive("it", fields["clip_norm"])
            return cls(fields["name"], entries, norm)
        except (LookupError, TypeError, ValueError):
            raise MessageError("malformed", "the description of a sum cannot be read") from None

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True, separators=(",", ":")).encode()

    def to_json(self) -> dict[str, Any]:
        return dict(json.loads(self.to_bytes()))

    @cached_property
    def digest(self) -> bytes:
        """What the round's proposal has as its plan."""
        return sha256(b"secagg sum 1" + self.to_bytes()).digest()

    @property
    def size(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.entries)

    @property
    def limbs(self) -> int:
        """How many numbers travel for each value. A private sum clips the values themselves."""
        return 1 if self.clip_norm else limbs.count_for(self.size)

    @cached_property
    def layout(self) -> Layout:
        """The layout of the sum's round."""
        return Weights(limbs.tensors(np.zeros(self.size), self.limbs)).layout

    def configuration(self, federation: Federation) -> Configuration:
        """Return the configuration of this sum's round, which needs every site."""
        own = federation.configuration
        if own.privacy and not self.clip_norm:
            raise UsageError(
                "the federation file has [privacy], so a sum gets noise, which needs a limit on "
                "what one site adds; nothing is sent",
                option="clip_norm",
                remedies=["pass that limit to site.sum as clip_norm="],
            )
        if self.clip_norm and not own.privacy:
            raise UsageError(
                "this federation's file has no [privacy] section, so its sums get no noise; "
                "nothing is sent",
                option="clip_norm",
                remedies=["leave out clip_norm=", "have that section added"],
            )
        return Configuration.for_committee(
            federation.committee,
            federation.roster,
            rule=Sum(),
            min_clients=len(federation.roster),
            privacy=own.privacy and replace(own.privacy, clip_norm=self.clip_norm or 0),
            may_reveal={*own.may_reveal, *(() if own.privacy else federation.may_reveal_sums)},
            engine=own.engine,
        )

    def scheme(self, federation: Federation) -> Scheme:
        return scheme_for(self.configuration(federation), self.layout, len(federation.roster), None)


def differences(asked: Mapping[str, Description]) -> str:
    """Say who has asked for what. `asked` has each party's description, by the party's name."""
    askers = defaultdict[Description, list[str]](list)
    for party, description in asked.items():
        askers[description].append(party)
    common = set.intersection(*(set(description.entries) for description in askers))
    has_one_name = len({description.name for description in askers}) == 1
    parts = []
    for description, parties in askers.items():
        odd = [str(entry) for entry in description.entries if entry not in common]
        odd += [f"clip_norm={description.clip_norm!r}"] * bool(description.clip_norm)
        details = ", ".join(odd[:5]) + ", ..." * (len(odd) > 5) or "nothing more"
        parts.append(f"{some(parties)} for {description.name!r}" + f" ({details})" * has_one_name)
    return "; ".join(parts)
