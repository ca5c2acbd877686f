"""The server's part in verification: it has the nodes verify each result, and passes on their word.

Nothing here protects a node. It only gathers what an honest server needs to convince one.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from logging import ERROR, INFO, WARNING

from flwr.app import ArrayRecord, MetricRecord
from flwr.common import log

from secagg.errors import MessageError
from secagg.flower import records
from secagg.flower.lineage import OPTIMISER_REMEDY, Lineage, digest_of, shows_values
from secagg.flower.nodes import Nodes
from secagg.roles import AggregatorRole, Committee, Endorsement, Witnesses, verifiable
from secagg.weights import Weights


@dataclass(frozen=True)
class Endorsed:
    lineage: Lineage
    signed: dict[bytes, bytes] = field(default_factory=dict)  # the endorsements, by signer


# A run's models by their digests, oldest first, for each aggregator and run id. A later strategy
# may start from any of them.
_RUNS: dict[tuple[bytes, int], dict[bytes, Endorsed]] = {}


class Endorsements:
    """The endorsements in one series of rounds."""

    def __init__(self, aggregator: bytes, committee: Committee, nodes: Nodes) -> None:
        self._aggregator, self._committee, self._nodes = aggregator, committee, nodes
        self._run: int | None = None
        self._models: dict[bytes, Endorsed] = {}
        self.last = Endorsed(Lineage.of_first(b""))  # the model that the nodes expect next
        self._metrics = MetricRecord()  # of the round that has left it
        self._release: list[bytes] = []  # that round's, for as long as too few have verified it
        self._uploaders: list[bytes] = []
        self._needed = 0
        self._has_warned = False

    def begin(self, run: int, arrays: ArrayRecord) -> None:
        """Take up the model that the series starts from, unless the series has begun."""
        if self._run == run:
            return
        self._run, digest = run, digest_of(records.weights_of(arrays))
        self._models = models = _RUNS.setdefault((self._aggregator, run), {})
        if not models:
            models[digest] = Endorsed(Lineage.of_first(digest))
            log(INFO, 'secagg: the first model has secagg-model-digest="%s"', digest.hex())
        self.last = models.get(digest) or next(reversed(models.values()))
        self._nodes.first_model = self.last.lineage.first
        if digest not in models:
            log(
                ERROR,
                "secagg: this strategy starts from neither the run's first model nor one of its "
                "results, so the nodes cannot verify it; give each first model a run of its own",
            )
            self._has_warned = True

    def handing_out(self, model: Weights) -> Lineage:
        """Return a model's lineage. If the strategy has changed the last result, say so."""
        lineage = self.last.lineage.stepped_to(digest_of(model))
        if lineage != self.last.lineage:
            self._metrics["secagg-verified-model"] = 0
            if self._nodes.strict and not self._has_warned:
                cause = "the strategy's model is not the verified result, so nodes will refuse it"
                log(ERROR, "secagg: %s; %s", cause, OPTIMISER_REMEDY)
                self._has_warned = True
        return lineage

    def stated(self) -> list[bytes]:
        """Return the last result's lineage and endorsements, for key holders to countersign."""
        signed = self.last.signed
        return [self.last.lineage.to_bytes(), *signed.values()] if signed else []

    def take(self, signer: bytes, messages: list[bytes]) -> bool:
        """Keep a node's endorsement, and return True, if it is of the last result."""
        assert self._run is not None
        expected = self.last.lineage.endorsement(signer, self._run)
        for data in messages[:1]:
            with suppress(MessageError):
                if Endorsement.verified(data, self._aggregator) == expected:
                    self.last.signed[signer] = data
                    return True
        return False

    def collect(
        self,
        aggregator: AggregatorRole,
        start: Lineage,
        result: Weights,
        uploaders: list[bytes],
        metrics: MetricRecord,
    ) -> None:
        """Have a round's nodes verify its result, and say in its metrics what they have checked."""
        parameters, colluding = aggregator.parameters, self._committee.colluding
        self.last = Endorsed(lineage := start.followed_by(result, parameters))
        self._models.pop(lineage.model, None)
        self._models[lineage.model] = self.last
        self._release = [aggregator.announcement, *aggregator.release()]
        self._needed = Witnesses(b"", uploaders, colluding, parameters.min_clients).needed
        self._uploaders, self._metrics = uploaders, metrics
        is_verified = self.settle()
        nodes = self._nodes.identities.items()
        metrics["secagg-verified"] = sorted(node for node, who in nodes if who in self.last.signed)
        metrics["secagg-verified-sum"] = int(is_verified and shows_values(parameters))
        metrics["secagg-verified-weights"] = int(is_verified and verifiable(parameters) == "result")
        metrics["secagg-verified-model"] = int(is_verified and not lineage.has_gap)

    def settle(self) -> bool:
        """Return whether enough nodes have verified the last result. If not, ask the rest again."""
        if self._release:
            asked = [node for node in self._uploaders if node not in self.last.signed]
            answers, faults = self._nodes.ask("verify", asked, lambda _: self._release)
            for node in asked:
                if not self.take(node, answers.get(node, [])):
                    why = faults.get(node, "it has endorsed another model")
                    log(WARNING, "secagg: %s has not verified the result: %s", node.hex()[:8], why)
            if len(self.last.signed) >= self._needed:
                self._release = []
        return not self._release
