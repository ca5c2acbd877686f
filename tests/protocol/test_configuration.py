"""A round's configuration: its checks, and who states the sample counts."""

import dataclasses

import numpy as np
import pytest

from secagg import rules
from secagg.errors import UsageError
from secagg.roles import Configuration, as_degrees


def test_a_configuration_is_frozen_and_holds_pythons_own_numbers():
    configuration = Configuration(
        degrees=as_degrees(np.array([3.0, 4.0])), bound=np.int8(2), min_clients=1.0
    )
    numbers = *configuration.degrees, configuration.bound, configuration.min_clients
    assert list(map(repr, numbers)) == ["3", "4", "2.0", "1"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        configuration.bound = 0


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("bound", 0),
        ("max_norm", float("nan")),
        ("min_clients", True),
        ("degrees", (1, -1)),
        ("max_degree", 2**40 + 1),
        ("engine", "fast"),
    ],
)
def test_a_bad_value_is_refused_with_its_option(option, value):
    with pytest.raises(UsageError) as caught:
        Configuration(**{option: value})
    assert caught.value.option == option


@pytest.mark.parametrize(
    ("rule", "degrees", "max_degree"),
    [
        (rules.Mean(), None, 50),
        (rules.Mean(), (1, 2), None),
        (rules.GeometricMedian(), None, None),
        (rules.GeometricMedian(), (1, 2), None),
    ],
)
def test_sites_state_their_sample_counts_only_for_a_mean_without_fixed_ones(
    rule, degrees, max_degree
):
    configuration = Configuration(rule=rule, degrees=degrees).for_training(50)
    assert (configuration.degrees, configuration.max_degree) == (degrees, max_degree)
