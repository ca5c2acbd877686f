"""Model files in each format."""

import ml_dtypes
import numpy as np
import pytest
import torch

from secagg import Weights
from secagg.errors import UsageError
from secagg.modelfiles import modelfile


def test_bfloat16_ties_and_awkward_names_survive_their_formats(tmp_path):
    weights = Weights({"b": np.array([1.5], ml_dtypes.bfloat16), "file": np.array(True)})
    for name in ("x.safetensors", "x.pt"):
        modelfile.write(tmp_path / name, weights)
        assert modelfile.read(tmp_path / name) == weights
    modelfile.write(tmp_path / "x.npz", Weights({"file": [1.0]}))
    assert np.load(tmp_path / "x.npz")["file"] == [1]
    shared = torch.ones(3)
    modelfile.write(tmp_path / "tied.pt", Weights({"a": shared, "b": shared}))
    assert modelfile.read(tmp_path / "tied.pt").layout.size == 3


def test_npz_cannot_hold_bfloat16(tmp_path):
    with pytest.raises(UsageError, match="cannot hold bfloat16"):
        modelfile.write(tmp_path / "x.npz", Weights(np.ones(1, ml_dtypes.bfloat16)))
