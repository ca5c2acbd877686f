"""The register of targets, and the parties and the model that they share."""

import numpy as np

import secagg
from secagg.errors import SecAggError

HEAD = 400  # the bytes of a long input that vary
TARGETS = {}


def target(*seeds):
    def register(function):
        def guarded(data):
            """Returns whether the input was accepted."""
            try:
                function(bytes(data))
            except SecAggError:
                return False
            return True

        TARGETS[function.__name__] = guarded, [bytes(seed) for seed in seeds]
        return function

    return register


MODEL = {"é": np.ones((2, 2), np.float16), "bn.running_var": np.ones(2), "n": np.array([True])}
SERVER, HOLDER, *SITES = (secagg.Identity.generate() for _ in range(5))
ROSTER = [site.public for site in SITES]


def named(name, *seeds):
    """As `target`, for a function that serves several."""

    def register(function):
        function.__name__ = name
        return target(*seeds)(function)

    return register
