"""`Committee`: a round's key holders, as each party has them in its own settings."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Self

from secagg._util.checks import whole
from secagg.errors import UsageError
from secagg.protocol.modes import ROBUST, Mode
from secagg.wire.identity import public_identity

MOST_HOLDERS = 32


def only_with_committee(option: str) -> UsageError:
    return UsageError(
        f"{option} has a meaning in protocol 2 only",
        option=option,
        remedies=["choose that with {key_holders}", f"leave out {{{option}}}"],
    )


def require_no_collusion(colluding: object) -> None:
    if colluding is not None:
        raise only_with_committee("colluding")


def tolerated(holders: int, colluding: int | None) -> int:
    """How many of the key holders may collude with the aggregator."""
    if colluding is None:
        return 0 if holders == 1 else max(1, (holders - 1) // 3)
    colluding = whole("colluding", colluding, 0)
    if colluding >= holders:
        raise UsageError(
            f"{colluding} colluding key holders out of {holders} would leave no honest one",
            option="colluding",
            remedies=["raise {key_holders}", "lower {colluding}"],
        )
    return colluding


def fewest(mode: Mode, colluding: int) -> int:
    """The key holders that a round needs. A product of two shares has twice their degree."""
    return (2 if mode is ROBUST else 1) * colluding + 1


def smallest_panel(holders: int, colluding: int) -> int:
    """Any two panels of this size share c + 1 holders, and so an honest one."""
    return (holders + colluding) // 2 + 1


def require_size(mode: Mode, holders: int, colluding: int) -> None:
    if holders < (needed := fewest(mode, colluding)):
        raise UsageError(
            f"a {mode.name} round that tolerates {colluding} colluding needs {needed} key holders, "
            f"not {holders}",
            option="key_holders",
            remedies=["raise {key_holders}", "lower {colluding}"],
        )


@dataclass(frozen=True)
class Committee:
    members: tuple[bytes, ...]
    colluding: int | None = None  # None for protocol 1, with its one key holder

    def __post_init__(self) -> None:
        whole("the number of key holders", len(self.members), 1, MOST_HOLDERS, option="key_holders")
        if len(set(self.members)) != len(self.members):
            raise UsageError(
                "the key holders name an identity twice; each needs its own", option="key_holders"
            )

    @classmethod
    def of(
        cls, key_holder: object, key_holders: object = None, colluding: int | None = None
    ) -> Self:
        """From a role's keywords."""
        if (key_holder is None) == (key_holders is None):
            raise UsageError(
                "pass either key_holders=, for protocol 2, or protocol 1's one key_holder=",
                option="key_holders",
            )
        if key_holders is None:
            require_no_collusion(colluding)
            return cls((public_identity("key_holder", key_holder),))
        if not isinstance(key_holders, Iterable) or isinstance(key_holders, bytes | str):
            raise UsageError(
                "a role's key_holders must be a list of public identities", option="key_holders"
            )
        checked = cls(tuple(public_identity("key_holders", x, "a key holder") for x in key_holders))
        return cls(checked.members, tolerated(len(checked.members), colluding))

    @property
    def size(self) -> int | None:
        """As `Settings.key_holders`."""
        return None if self.colluding is None else len(self.members)

    @property
    def keywords(self) -> dict[str, Any]:
        """The inverse of `of`."""
        if self.colluding is None:
            return {"key_holder": self.members[0]}
        return {"key_holders": self.members, "colluding": self.colluding}

    def to_open(self, mode: Mode) -> int:
        """How many members a round needs at its start."""
        return fewest(mode, self.colluding or 0)

    def to_finish(self, mode: Mode) -> int:
        """How many it needs later, if all were there at the start."""
        return max(smallest_panel(len(self.members), self.colluding or 0), self.to_open(mode))

    def require_distrust(self, aggregator: bytes) -> None:
        if aggregator in self.members and not self.colluding:
            raise UsageError(
                "the aggregator is a key holder, so it could read every update",
                option="colluding",
                remedies=["choose other key holders", "count it in {colluding}"],
            )

    def min_clients(self, asked: int | None, roster: Collection[object], default: int) -> int:
        """Key holders that are sites know their own updates, so two others must hide each other."""
        if asked is not None:
            return asked
        if self.colluding is None or not any(member in roster for member in self.members):
            return default
        return self.colluding + 2
