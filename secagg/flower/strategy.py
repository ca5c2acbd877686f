"""The server's side: `FedAvg`, with its arrays summed under encryption."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from logging import INFO, WARNING
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy import Result as FlowerResult

from secagg._util.files import PathLike
from secagg._util.keywrap import environment_passphrase
from secagg.errors import MessageError, RoundError, SecAggError, UnreachableError, UsageError
from secagg.flower import holders, records
from secagg.flower.mod import INVALID_UPDATE
from secagg.flower.nodes import Nodes
from secagg.flower.records import CONTROL, MESSAGES
from secagg.roles import Aggregator, job
from secagg.rules.base import RuleLike, as_rule
from secagg.wire.envelope import Message as Envelope
from secagg.wire.envelope import Subject
from secagg.wire.identity import Identity, from_hex


def _identity(value: PathLike | Identity) -> Identity:
    if isinstance(value, Identity):
        return value
    return Identity.load(value, environment_passphrase())


def _public(name: str, value: bytes | str) -> bytes:
    return from_hex(name, value.hex() if isinstance(value, bytes) else value)


class SecureFedAvg(FedAvg):
    """`FedAvg` under encryption, with any of `secagg.rules`. Other keywords go to `FedAvg`.

    Args:
        identity: The aggregator's identity, or its key file.
        key_holder: The public identity of the node that holds the key.
        key_holder_service: Or a federation file, to use its HTTP key holder and its sites.
        insecure_key_holder_in_server: Or a key holder's identity, for trials: the server can then
            read every update.
        degrees: Sample counts by public identity. By default, a plain round takes each node's word
            up to `max_degree`, and a robust round weighs all alike.
        rule, bound, max_norm, min_clients, engine: As for `secagg.aggregate`.
    """

    def __init__(
        self,
        *,
        identity: PathLike | Identity,
        key_holder: bytes | str | None = None,
        key_holder_service: PathLike | None = None,
        insecure_key_holder_in_server: PathLike | Identity | None = None,
        rule: RuleLike | None = None,
        degrees: Mapping[Any, int] | None = None,
        max_degree: int = 1_000_000,
        bound: float = 64.0,
        max_norm: float = 256.0,
        min_clients: int = 2,
        engine: str = "seal",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._identity, self._rule = _identity(identity), as_rule(rule)
        if [key_holder, key_holder_service, insecure_key_holder_in_server].count(None) != 2:
            raise UsageError("pass key_holder= for a node, or key_holder_service= for the service")
        if (mode := job.mode_of(self._rule)) == "sum":
            raise UsageError("a sum cannot be the next round's model; choose another rule")
        self._holder: holders.Holder = holders.NodeHolder(self._exchange)
        roster = None
        if key_holder_service is not None:
            from secagg.federation.file import Federation

            federation = Federation.load(key_holder_service)
            self._holder = holders.service_holder(federation, self._identity)
            self._key_holder, roster = federation.key_holder.identity, federation.roster
        elif insecure_key_holder_in_server is not None:
            log(WARNING, "secagg: the key is in the ServerApp, which can read every update")
            own = _identity(insecure_key_holder_in_server)
            self._holder, self._key_holder = holders.InsecureHolder(own), own.public
        else:
            self._key_holder = _public("key_holder", key_holder or "")
        self._nodes = Nodes(self._key_holder, roster, in_grid=key_holder is not None)
        self._degrees = degrees and {_public("a key of degrees", k): n for k, n in degrees.items()}
        self._options: dict[str, Any] = {
            "max_degree": max_degree if mode == "mean" and not degrees else None,
            "bound": bound,
            "max_norm": max_norm,
            "min_clients": min_clients,
            "engine": engine,
        }
        if self.fraction_train:
            self.min_train_nodes = max(self.min_train_nodes, self._rule.needs(min_clients))
        self._arrays = ArrayRecord()
        self._round: tuple[Aggregator, list[int]] | None = None

    def summary(self) -> None:
        log(INFO, "\t├──> secagg: %r, key holder %s", self._rule, self._key_holder.hex()[:8])
        super().summary()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **options: Any,
    ) -> FlowerResult:
        self._nodes.timeout = timeout  # which holds for the key holder's node too
        return super().start(grid, initial_arrays, num_rounds, timeout, *args, **options)

    def _content(self, step: str, **values: Any) -> ConfigRecord:
        return ConfigRecord({"step": step, "arrays": self.arrayrecord_key, **values})

    def _exchange(self, step: str, messages: Iterable[bytes]) -> list[bytes]:
        if (node := self._nodes.key_holder_node()) is None:
            raise UnreachableError("the key holder's node is not connected")
        content = RecordDict(
            {
                CONTROL: self._content(step),
                MESSAGES: records.carrying(messages),
                self.arrayrecord_key: self._arrays,
            }
        )
        request = Message(content, node, MessageType.TRAIN)
        for reply in self._nodes.grid.send_and_receive([request], timeout=self._nodes.timeout):
            if reply.has_error():
                raise RoundError(f"the key holder says: {reply.error.reason}")
            return records.carried(reply.content)
        raise UnreachableError("the key holder's node did not answer in time")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._nodes.begin(grid)
        self._arrays, self._round = arrays, None
        messages = list(
            super().configure_train(server_round, arrays, config, cast(Grid, self._nodes))
        )
        if not messages:
            return []
        nodes, reference = [m.metadata.dst_node_id for m in messages], records.weights_of(arrays)
        roster = [self._nodes.identities[node] for node in nodes]
        if self._degrees and (unknown := set(roster) - self._degrees.keys()):
            raise UsageError(f"degrees= lacks the identity {min(unknown).hex()}")
        aggregator = Aggregator(
            self._identity,
            key_holder=self._key_holder,
            roster=roster,
            degrees=[self._degrees[member] for member in roster] if self._degrees else None,
            reference=reference,
            rule=self._rule,
            label=b"flower round %d" % server_round,
            **self._options,
        )
        try:
            aggregator.open(announcement := self._holder.announce(aggregator.proposal, reference))
        except SecAggError as error:
            log(WARNING, "secagg: round %d is skipped: %s", server_round, error)
            return []
        self._round = aggregator, nodes
        control = self._content(
            "train", announcement=announcement, **{"weighted-by": self.weighted_by_key}
        )
        for message in messages:
            message.content[CONTROL] = control
        return messages

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._nodes.grid = grid
        return super().configure_evaluate(server_round, arrays, config, cast(Grid, self._nodes))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._round is None:
            return None, None
        (aggregator, nodes), self._round = self._round, None
        valid, failed = self._check_and_log_replies(replies, is_train=True, validate=False)
        rejected = {
            r.metadata.src_node_id: r.error.reason for r in failed if r.error.code == INVALID_UPDATE
        }
        for reply in valid:
            try:
                self._receive(aggregator, reply)
            except SecAggError as error:
                rejected[reply.metadata.src_node_id] = str(error)
        try:
            result = aggregator.finish(lambda request: self._holder.answer(aggregator.request))
        except SecAggError as error:
            log(WARNING, "secagg: round %d released nothing: %s", server_round, error)
            aggregator.abort()
            with suppress(SecAggError):
                self._holder.abort()
            result = None
        rejected |= {nodes[index]: reason for index, reason in aggregator._rejected.items()}
        for node, reason in rejected.items():
            log(WARNING, "secagg: node %d is rejected: %s", node, reason)
        selected = [nodes[index] for index in result.selected] if result else []
        metrics = self._metrics(
            self.train_metrics_aggr_fn, [r for r in valid if r.metadata.src_node_id in selected]
        )
        metrics["secagg-released"] = int(result is not None)
        metrics["secagg-selected"], metrics["secagg-rejected"] = selected, sorted(rejected)
        if result is None:
            return None, metrics
        senders = {nodes[index] for index in aggregator.senders}
        metrics["secagg-outvoted"] = sorted(senders - set(selected) - rejected.keys())
        metrics["secagg-coefficients"] = result.coefficients[result.selected].tolist()
        metrics["secagg-error-bound"] = result.error_bound
        return records.record_of(result.weights), metrics

    def _receive(self, aggregator: Aggregator, reply: Message) -> None:
        own = self._nodes.identities.get(reply.metadata.src_node_id)
        for segment in records.carried(reply.content):
            if Envelope.parse(segment, Subject.UPLOAD).sender != own:
                raise MessageError("stranger", "the upload is another node's")
            if aggregator.receive(segment):
                return
        raise MessageError("missing", "the upload is incomplete")

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        valid, _ = self._check_and_log_replies(replies, is_train=False, validate=False)
        return self._metrics(self.evaluate_metrics_aggr_fn, valid) or None

    def _metrics(
        self, combine: Callable[[list[RecordDict], str], MetricRecord], replies: list[Message]
    ) -> MetricRecord:
        """Where `FedAvg` would end the run over one node's nonsense, this leaves that node out."""
        shapes = [_shape(reply.content, self.weighted_by_key) for reply in replies]
        common = Counter(filter(None, shapes)).most_common(1)
        kept = [
            r.content for r, s in zip(replies, shapes, strict=True) if common and s == common[0][0]
        ]
        if len(kept) < len(replies):
            log(
                WARNING,
                "secagg: the metrics of %d nodes are unlike the rest",
                len(replies) - len(kept),
            )
        return combine(kept, self.weighted_by_key) if kept else MetricRecord()


def _shape(content: RecordDict, weight: str) -> frozenset[tuple[str, int]] | None:
    """The names and lengths of a reply's metrics, if they are one record with a positive weight."""
    if len(content.metric_records) != 1:
        return None
    [metrics] = content.metric_records.values()
    if not isinstance(count := metrics.get(weight), int | float) or not 0 < count < math.inf:
        return None
    return frozenset((k, len(v) if isinstance(v, list) else -1) for k, v in metrics.items())
