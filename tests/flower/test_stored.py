"""What a node has stored or been configured with must stay valid. Never edit the fixture."""

import numpy as np
import pytest
from flower_grid import arrays
from flwr.app import ConfigRecord, Context, RecordDict
from support import refused, unpacked

from secagg.errors import StorageError
from secagg.federation.label import Label
from secagg.flower import model_digest, records, trust
from secagg.flower.config import NodeConfig
from secagg.flower.lineage import Lineage
from secagg.flower.updates import Reference

FIRST = {"w": np.float32([[1, 2]]), "b": np.float32([[3, 4]])}
DIGEST = "2d8492755b354f72b439817b11b2163a8e2259278800d784dc3d414cf4cbde6c"


def test_a_models_digest_lasts():
    assert model_digest(arrays(FIRST)) == DIGEST


def test_the_files_of_a_node_that_has_verified_one_round_and_trained_for_the_next(tmp_path):
    folder = unpacked("flower-node-v1", tmp_path)
    server = (folder / "aggregator.public").read_bytes().hex()
    keys = {"identity": str(folder / "site-1.key"), "aggregator": server, "key-holders": "1" * 64}
    own = {f"secagg-{key}": value for key, value in keys.items()}
    config = NodeConfig(Context(1, 1, own, RecordDict(), {}))
    assert trust.first_model(config, bytes(32)).hex() == DIGEST
    kept = Reference.kept(config, (folder / "announcement").read_bytes())
    assert list(kept.model) == ["w", "b"]
    assert kept.model["b"] == pytest.approx(FIRST["b"] + 0.14 / 6)

    def accepted(lineage, model):
        control = ConfigRecord({"lineage": lineage.to_bytes()})
        return trust.accepted(config, control, model, Label(2, "mean", series=1))

    assert accepted(kept.lineage, kept.model).number == 1  # on the node's own word
    with refused("false-result", "already verified a later"):
        accepted(Lineage.of_first(bytes.fromhex(DIGEST)), records.weights_of(arrays(FIRST)))
    (config.folder / "reached" / "1").write_bytes(b"")
    with pytest.raises(StorageError, match="is damaged; delete it"):
        accepted(kept.lineage, kept.model)
