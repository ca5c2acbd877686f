"""Differential privacy: what a user asks for, and what a round's proposal states of it."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from secagg._util.binary import Reader, pack
from secagg._util.checks import positive, shown, whole
from secagg.errors import UsageError
from secagg.protocol import accounting
from secagg.protocol.committee import Committee

_LEAST, _MOST = 0.01, 1e4  # the noise multipliers for which the encoding is fine enough
_MOST_ROUNDS = 10**9


def _delta(delta: object) -> float:
    return positive("delta", delta, 1e-30, 0.1)


def checked_epsilon(name: str, epsilon: object) -> float:
    return positive(name, epsilon, 1e-4, 1e6)


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """Differential privacy for each site's whole update, under the mean or the sum.

    Each site clips its update and adds a share of the noise. The shares of `min_clients` sites add
    up to the whole noise.

    Attributes:
        clip_norm: The longest that an update may be, as one vector of differences from the
            reference. A longer one is scaled down.
        noise_multiplier: The deviation of the sum's noise, in units of `clip_norm`.
        delta: The δ at which ε is stated.
        colluding_clients: How many sites may pool what they know with the aggregator. Their noise
            does not count. It is at least 1, since each site knows its own.
    """

    clip_norm: float
    noise_multiplier: float
    delta: float = 1e-5
    colluding_clients: int = 1

    def __post_init__(self) -> None:
        if self.colluding_clients == 0:
            raise UsageError(
                "colluding_clients must be at least 1: a site knows its own noise, and can take it "
                "out of the result",
                option="colluding_clients",
            )
        checked = {
            "clip_norm": positive("clip_norm", self.clip_norm),
            "noise_multiplier": positive("noise_multiplier", self.noise_multiplier, _LEAST, _MOST),
            "delta": _delta(self.delta),
            "colluding_clients": whole("colluding_clients", self.colluding_clients, 1, 2**32 - 1),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def epsilon(self, rounds: int = 1) -> float:
        """Return the ε that a site spends by sending to this many rounds, failed ones included."""
        each = accounting.cost_of([self.noise_multiplier])
        return accounting.epsilon_of(whole("rounds", rounds, 0, _MOST_ROUNDS) * each, self.delta)


def multiplier_for(epsilon: float, *, rounds: int, delta: float = 1e-5) -> float:
    """Return the least `noise_multiplier`, to four digits, that keeps these rounds within ε."""
    most = accounting.most_cost(checked_epsilon("epsilon", epsilon), _delta(delta))
    exact = math.sqrt(whole("rounds", rounds, 1, _MOST_ROUNDS) / most)
    if (least := accounting.rounded_up(exact * (1 + 1e-9), 4)) > _MOST:
        raise UsageError(
            f"that takes a noise_multiplier of {least:g}, and {_MOST:,.0f} is the most; raise "
            "epsilon, or run fewer rounds"
        )
    return max(least, _LEAST)


def as_privacy(privacy: object) -> Privacy | None:
    if not isinstance(privacy, Privacy | None):
        raise UsageError(
            "privacy must be a secagg.Privacy(clip_norm=..., noise_multiplier=...), not "
            + shown(privacy),
            option="privacy",
        )
    return privacy


def no_metrics() -> UsageError:
    return UsageError(
        "a private round takes no metrics, which would have no noise; nothing is sent. Leave them "
        "out, and evaluate the model on public data"
    )


@dataclass(frozen=True)
class Noise:
    """What a proposal states of a `Privacy`. Each party chooses its own δ."""

    clip_norm: float
    noise_multiplier: float
    colluding_clients: int

    def __post_init__(self) -> None:
        Privacy(**vars(self))  # a peer's numbers go through the same checks as our own

    def __str__(self) -> str:
        return ", ".join(f"{name} {value!r}" for name, value in vars(self).items())

    @classmethod
    def of(cls, privacy: Privacy) -> Self:
        return cls(privacy.clip_norm, privacy.noise_multiplier, privacy.colluding_clients)

    def to_bytes(self) -> bytes:
        """Encode the proposal's extension. The clipping norm travels as the round's limit."""
        return pack("dI", self.noise_multiplier, self.colluding_clients)

    @classmethod
    def read(cls, reader: Reader, limit: float | None) -> Self:
        multiplier, colluding = reader.unpack("dI")
        reader.end()
        with reader.checking():
            return cls(limit or 0.0, multiplier, colluding)

    def honest(self, min_clients: int) -> int:
        """Return how many clients' shares must add up to the whole noise."""
        if min_clients <= self.colluding_clients:
            raise UsageError(
                f"with min_clients={min_clients} and colluding_clients={self.colluding_clients}, "
                "a result could have no noise but what the colluding sites know",
                option="min_clients",
                remedies=["raise {min_clients} to the sites that will surely send"],
            )
        return min_clients - self.colluding_clients

    def require_counted(
        self, roster: Collection[bytes], aggregator: bytes, committee: Committee
    ) -> None:
        """Check [P14]: servers that are also sites know their own noise, so they must count."""
        holders = committee.members
        insiders = min(committee.colluding, sum(holder in roster for holder in holders))
        insiders += aggregator in roster and aggregator not in holders
        if self.colluding_clients < insiders:
            raise UsageError(
                f"the aggregator and the key holders that may collude with it can be {insiders} of "
                f"the sites, and would know more noise than colluding_clients="
                f"{self.colluding_clients} allows for",
                option="colluding_clients",
                remedies=[f"raise {{colluding_clients}} to {insiders}"],
            )
