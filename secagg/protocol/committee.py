"""`Committee`: a round's key holders, and how many of them each step needs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from secagg._util.checks import whole
from secagg.errors import UsageError
from secagg.protocol.modes import Mode
from secagg.wire.identity import public_identity

MOST_HOLDERS = 32


def tolerated(holders: int, colluding: int | None) -> int:
    """Check `colluding`, or return its default for this many key holders."""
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


def fewest_holders(mode: Mode, colluding: int) -> int:
    """Return how many key holders it takes to compute on shares.

    Shares lie on a polynomial of degree c. A robust round multiplies two, which doubles the degree.
    """
    return (2 if mode is Mode.ROBUST else 1) * colluding + 1


def require_size(mode: Mode, holders: int, colluding: int) -> None:
    if holders < (needed := fewest_holders(mode, colluding)):  # [P7]
        raise UsageError(
            f"a {mode} round that tolerates {colluding} colluding needs {needed} key holders, "
            f"not {holders}",
            option="key_holders",
            remedies=["raise {key_holders}", "lower {colluding}"],
        )


@dataclass(frozen=True)
class Committee:
    members: tuple[bytes, ...]
    colluding: int  # c: how many members may collude with the aggregator

    def __post_init__(self) -> None:
        whole("the number of key holders", len(self.members), 1, MOST_HOLDERS, option="key_holders")
        if len(set(self.members)) != len(self.members):  # [P6]
            raise UsageError(
                "the key holders name an identity twice; each needs its own", option="key_holders"
            )

    @classmethod
    def of(cls, key_holders: object, colluding: int | None = None) -> Self:
        """Make a committee from a user's `key_holders=` and `colluding=`."""
        if not isinstance(key_holders, Iterable) or isinstance(key_holders, bytes | str):
            raise UsageError(
                "a role's key_holders must be a list of public identities", option="key_holders"
            )
        named = (public_identity("key_holders", each, "a key holder") for each in key_holders)
        members = cls(tuple(named), 0).members
        return cls(members, tolerated(len(members), colluding))

    @property
    def smallest_panel(self) -> int:
        """The size at which any two panels share c + 1 members, and so an honest one.

        It counts the whole committee, and not those that made offers, so that this holds for the
        panels of two different rounds too.
        """
        return (len(self.members) + self.colluding) // 2 + 1

    def needed(self, mode: Mode) -> int:
        """Return how many members must be online during a round."""
        return max(self.smallest_panel, fewest_holders(mode, self.colluding))

    def require_distrust(self, aggregator: bytes) -> None:
        """Raise if the aggregator's own share would be a whole key."""
        if aggregator in self.members and not self.colluding:  # [P8]
            raise UsageError(
                "the aggregator is a key holder, so it could read every update",
                option="colluding",
                remedies=["choose other key holders", "count it in {colluding}"],
            )
