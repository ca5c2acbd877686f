"""A model's digest, and its lineage: how it follows from the run's first model.

The server states a lineage with each model. A node believes it only on its witnesses' endorsements.
"""

import json
from dataclasses import astuple, dataclass, replace
from typing import Self

from blake3 import blake3
from flwr.app import ArrayRecord

from secagg import roles
from secagg._util.binary import Bytes, Reader, pack
from secagg.errors import UsageError
from secagg.flower import records
from secagg.roles import Endorsement, Parameters
from secagg.weights import Weights

_FIELDS = "32sQ32sB"
OPTIMISER_REMEDY = (
    "if the strategy changes the mean, as a server optimiser does, set "
    "secagg-server-optimiser=true on every node, which then takes the server's word for each model"
)


def digest_of(model: Weights) -> bytes:
    """Hash the values, and also the arrays' shapes and order, on which a handler may rely."""
    shapes = json.dumps([(name, tensor.shape) for name, tensor in model.layout.items()])
    data = roles.model_digest(model) + shapes.encode()
    return blake3(data, derive_key_context="secagg flower model 1").digest()


def model_digest(arrays: ArrayRecord) -> str:
    """Return the nodes' `secagg-model-digest` for the `initial_arrays` of a strategy's `start`."""
    if not isinstance(arrays, ArrayRecord):
        raise UsageError("pass the ArrayRecord that the strategy's start gets as initial_arrays")
    return digest_of(records.weights_of(records.widened(arrays))).hex()


def shows_values(parameters: Parameters) -> bool:
    """Return whether a round's release lets a node check the values of the result."""
    return roles.verifiable(parameters) != "participants"


@dataclass(frozen=True)
class Lineage:
    first: bytes  # the digest of the run's first model
    number: int  # of results since then. A round that releases nothing does not count
    model: bytes  # the digest of the last of those results, or of the first model
    has_gap: bool = False  # whether any value on the way rests on the server's word

    @classmethod
    def of_first(cls, digest: bytes) -> Self:
        return cls(digest, 0, digest)

    def stepped_to(self, digest: bytes) -> Self:
        """Return the lineage of the model that the server has handed out for this one."""
        return self if digest == self.model else replace(self, model=digest, has_gap=True)

    def followed_by(self, result: Weights, parameters: Parameters) -> Self:
        """Return the lineage of the result of a round that starts from this model."""
        has_gap = self.has_gap or not shows_values(parameters)
        return replace(self, number=self.number + 1, model=digest_of(result), has_gap=has_gap)

    def context(self, run: int) -> bytes:
        """Return what binds an endorsement to its run, and to how much its signer has checked."""
        data = json.dumps([run, self.has_gap]).encode()
        return blake3(data, derive_key_context="secagg flower context 1").digest()

    def endorsement(self, signer: bytes, run: int) -> Endorsement:
        return Endorsement(signer, self.first, self.number, self.model, self.context(run))

    def to_bytes(self) -> bytes:
        return pack(_FIELDS, *astuple(self))

    @classmethod
    def from_bytes(cls, data: Bytes) -> Self:
        first, number, model, has_gap = (reader := Reader(data, "the lineage")).unpack(_FIELDS)
        reader.end()
        return cls(first, number, model, bool(has_gap))
