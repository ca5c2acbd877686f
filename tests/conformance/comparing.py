"""For real rounds: our keys and models in the reference's form, and the mean by NumPy."""

import numpy as np
import pytest
from adapters import arrays
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from reference.layout import DTYPES
from support import mean64


def as_model(state):
    names = [dtype.name for dtype in DTYPES]
    names[1] = "bfloat16"
    return {name: (names.index(x.dtype.name), x.tobytes()) for name, x in state.items()}


def private_key(identity):
    return next(v for v in vars(identity).values() if isinstance(v, Ed25519PrivateKey))


def assert_mean(result, updates, reference, robust, degrees=None):
    for name, values in arrays(result).items():
        expected = mean64(updates, name, degrees).ravel()
        if values.dtype.kind == "i":
            most = 0.5 if len(set(degrees or [1])) == 1 else 1  # the rounding, and any blur
            assert values == pytest.approx(
                reference[name].ravel() if robust else expected, abs=most
            )
        elif robust and name.endswith("var"):
            logs = np.log([update[name].astype(float) + 1e-5 for update in updates])
            assert values + 1e-5 == pytest.approx(np.exp(logs.mean(axis=0)), rel=1e-4)
        elif robust and name.endswith("mean"):
            r, unit = reference[name], np.sqrt(reference["bn.running_var"].astype(float) + 1e-5)
            z = np.mean([np.arcsinh((update[name] - r) / unit) for update in updates], axis=0)
            assert values == pytest.approx(r + unit * np.sinh(z), abs=1e-3)
        else:
            np.testing.assert_allclose(values, expected, rtol=1e-6, atol=2e-5)
