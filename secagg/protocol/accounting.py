"""Converts rounds of Gaussian noise to ε and back, with `dp-accounting`.

A round with the multiplier z has the *cost* 1/z². Costs add up exactly, because rounds with any
multipliers compose into one Gaussian mechanism.
"""

import math
from collections.abc import Iterable
from decimal import ROUND_CEILING, Context
from functools import lru_cache
from typing import Any

import numpy as np

from secagg._util import extras

_ROOTS = 1 + 1e-9  # so that a budget of exactly the ε of n rounds allows n


def _accountant() -> Any:
    extras.require("privacy", "dp_accounting")
    import dp_accounting  # imported late, because that takes a second

    return dp_accounting


def cost_of(multipliers: Iterable[float]) -> float:
    return math.fsum(multiplier**-2 for multiplier in multipliers)


@lru_cache(maxsize=256)
def epsilon_of(cost: float, delta: float) -> float:
    with np.errstate(divide="ignore"):  # its search may meet a δ of 0
        return float(_accountant().get_epsilon_gaussian(cost**-0.5, delta)) if cost else 0.0


@lru_cache(maxsize=256)
def most_cost(epsilon: float, delta: float) -> float:
    with np.errstate(divide="ignore"):
        return _ROOTS * float(_accountant().get_sigma_gaussian(epsilon, delta)) ** -2


def rounded_up(number: float, digits: int) -> float:
    return float(Context(digits, ROUND_CEILING).create_decimal(repr(number)))


def shown(epsilon: float) -> str:
    """Format an ε for people to read. It is rounded up, so that it never looks smaller."""
    return f"{rounded_up(epsilon, 3):g}"
