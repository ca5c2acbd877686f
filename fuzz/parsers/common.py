"""The register of targets, and the parties and the model that they share."""

import numpy as np

import secagg
from secagg.errors import SecAggError

HEAD = 400  # the bytes of a long input that vary
TARGETS = {}


def target(*seeds):
    """Register a function of bytes under its own name, with valid inputs to start from."""

    def register(function):
        def guarded(data):
            """Return whether the input was accepted."""
            try:
                function(bytes(data))
            except SecAggError:
                return False
            return True

        TARGETS[function.__name__] = guarded, [bytes(seed) for seed in seeds]
        return function

    return register


MODEL = {"é": np.ones((2, 2), np.float16), "bn.running_var": np.ones(2), "n": np.array([True])}
SERVER, *SITES = (secagg.Identity.generate() for _ in range(4))
ROSTER = [site.public for site in SITES]


def named(name, *seeds):
    """Register a function as `target` does, but under this name."""

    def register(function):
        function.__name__ = name
        return target(*seeds)(function)

    return register
