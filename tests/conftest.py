import os
import tempfile

import numpy as np
import pytest

# Before anything imports Flower or torch.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    OMP_NUM_THREADS="1",
)
_flower_home = tempfile.TemporaryDirectory()
os.environ["FLWR_HOME"] = _flower_home.name


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def cipher():
    import secagg

    return secagg.Cipher.generate(engine="native")
