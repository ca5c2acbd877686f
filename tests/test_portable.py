"""The functions that give the same bits on every processor, against exact arithmetic."""

import math
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest

from secagg._util import portable


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (portable.expm1, lambda x: x.exp() - 1),
        (portable.sinh, lambda x: (x.exp() - (-x).exp()) / 2),
    ],
    ids=["expm1", "sinh"],
)
def test_an_exponential_is_right_to_a_few_last_places(rng, function, exact):
    seams = (np.array([0, 1, 2, 52, 53, 1000]) + 0.5) * math.log(2)  # where the power of 2 changes
    sizes = np.geomspace(1e-30, 700, 100), rng.uniform(0, 3, 300), rng.uniform(0, 700, 50)
    x = np.concatenate([[0], seams * (1 - 1e-9), seams * (1 + 1e-9), *sizes])
    x = np.concatenate([x, -x])
    with localcontext(prec=70):
        expected = np.array([float(exact(Decimal(each))) for each in x])
    np.testing.assert_array_max_ulp(function(x), expected, 3)


def test_an_exponential_keeps_the_smallest_numbers():
    x = np.array([5e-324, -5e-324, 1e-300, -1e-300])
    assert portable.expm1(x).tolist() == portable.sinh(x).tolist() == x.tolist()


@pytest.mark.parametrize("base", [0.0, 0.5, 0.9, 0.99, 0.999, 1.0])
def test_a_power_loses_one_rounding_for_each_factor_at_most(base):
    for exponent in (0, 1, 2, 3, 7, 8, 100, 1001):
        exact = Fraction(base) ** exponent
        assert abs(Fraction(portable.power(base, exponent)) - exact) <= exact * exponent / 2**53
