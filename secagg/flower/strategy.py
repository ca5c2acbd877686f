"""The server's side: `FedAvg`, with its arrays summed under encryption."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from logging import INFO, WARNING
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy import Result as FlowerResult

from secagg._util.files import PathLike
from secagg._util.keywrap import ENVIRONMENT, environment_passphrase
from secagg._util.remedies import keywords
from secagg._util.wording import worded, wording
from secagg.errors import MessageError, SecAggError, UsageError
from secagg.flower import records
from secagg.flower.link import NodeLink
from secagg.flower.metrics import combined
from secagg.flower.mod import INVALID_UPDATE
from secagg.flower.nodes import Nodes
from secagg.flower.records import CONTROL
from secagg.roles import (
    DEFAULT_MAX_DEGREE,
    Aggregator,
    KeyHolderLink,
    LocalLink,
    Outcome,
    Settings,
    conclude,
    jobs,
)
from secagg.rules.base import RuleLike, as_rule
from secagg.wire.identity import Identity, from_hex

_SPELLING = ENVIRONMENT | keywords("bound", "degrees", "max_degree", "max_norm", "min_clients")
_PATIENCE = 60  # seconds, for the key holder's service


@dataclass(frozen=True)
class _OpenRound:
    aggregator: Aggregator
    key_holder: KeyHolderLink
    nodes: list[int]  # in the roster's order


def _identity(value: PathLike | Identity) -> Identity:
    if isinstance(value, Identity):
        return value
    with wording(_SPELLING):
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
        max_degree: int = DEFAULT_MAX_DEGREE,
        bound: float = Settings.bound,
        max_norm: float = Settings.max_norm,
        min_clients: int = Settings.min_clients,
        engine: str = Settings.engine,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._identity = _identity(identity)
        places = [key_holder, key_holder_service, insecure_key_holder_in_server]
        if sum(place is not None for place in places) != 1:
            raise UsageError("pass key_holder= for a node, or key_holder_service= for the service")
        self._degrees = {_public("a key of degrees", k): n for k, n in (degrees or {}).items()}
        self._settings = Settings(
            rule=as_rule(rule),
            degrees=() if self._degrees else None,  # each round has those of its own roster
            bound=bound,
            max_norm=max_norm,
            min_clients=min_clients,
            engine=engine,
        ).for_training(max_degree)
        self._service: KeyHolderLink | None = None
        self._own_key_holder: Identity | None = None
        roster = None
        if key_holder_service is not None:
            from secagg.federation.file import Federation
            from secagg.net.remote_key_holder import RemoteKeyHolder  # this needs the net extra

            federation = Federation.load(key_holder_service)
            self._service = RemoteKeyHolder(federation, self._identity, _PATIENCE)
            self._key_holder, roster = federation.key_holder_service().identity, federation.roster
        elif insecure_key_holder_in_server is not None:
            log(WARNING, "secagg: the key is in the ServerApp, which can read every update")
            self._own_key_holder = _identity(insecure_key_holder_in_server)
            self._key_holder = self._own_key_holder.public
        else:
            self._key_holder = _public("key_holder", key_holder or "")
        self._nodes = Nodes(self._key_holder, roster, in_grid=key_holder is not None)
        if self.fraction_train:
            self.min_train_nodes = max(self.min_train_nodes, self._settings.quorum)
        self._round: _OpenRound | None = None

    def summary(self) -> None:
        rule, key_holder = self._settings.rule, self._key_holder.hex()[:8]
        log(INFO, "\t├──> secagg: %r, key holder %s", rule, key_holder)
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
        """As `FedAvg.start`."""
        self._nodes.timeout = timeout  # which holds for the key holder's node too
        return super().start(grid, initial_arrays, num_rounds, timeout, *args, **options)

    def _link(self, roster: list[bytes], arrays: ArrayRecord) -> KeyHolderLink:
        if self._own_key_holder is not None:
            return LocalLink(self._own_key_holder, self._identity.public, roster, None)
        return self._service or NodeLink(self._nodes, self.arrayrecord_key, arrays)

    def _settings_for(self, roster: list[bytes]) -> Settings:
        if not self._degrees:
            return self._settings
        if unknown := set(roster) - self._degrees.keys():
            cause = f"degrees= lacks the identity {min(unknown).hex()}"
            raise UsageError(cause, option="degrees", party=min(unknown), remedies=["add it"])
        return replace(self._settings, degrees=tuple(self._degrees[member] for member in roster))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._nodes.begin(grid)
        self._round = None
        sampled = super().configure_train(server_round, arrays, config, cast(Grid, self._nodes))
        if not (messages := list(sampled)):
            return []
        nodes = [message.metadata.dst_node_id for message in messages]
        roster = [self._nodes.identities[node] for node in nodes]
        model, link = records.weights_of(arrays), self._link(roster, arrays)
        with wording(_SPELLING):
            aggregator = Aggregator.for_job(
                self._identity,
                jobs.make_job(self._settings_for(roster), model.layout, len(roster), model),
                key_holder=self._key_holder,
                roster=roster,
                label=b"flower round %d" % server_round,
            )
        try:
            aggregator.open(link.announce(aggregator.proposal, model))
        except SecAggError as error:
            log(WARNING, "secagg: round %d is skipped: %s", server_round, worded(error, _SPELLING))
            return []
        self._round = _OpenRound(aggregator, link, nodes)
        control = records.order("train", self.arrayrecord_key)
        control["announcement"] = aggregator.announcement
        control["weighted-by"] = self.weighted_by_key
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
        current, self._round = self._round, None
        aggregator = current.aggregator
        valid, failed = self._check_and_log_replies(replies, is_train=True, validate=False)
        rejected = self._receive(aggregator, valid, failed)
        try:
            conclude(aggregator, current.key_holder)
        except SecAggError as error:
            cause = worded(error, _SPELLING)
            log(WARNING, "secagg: round %d released nothing: %s", server_round, cause)
            aggregator.abort()
            with suppress(SecAggError):
                current.key_holder.abort()
        rejected |= {current.nodes[index]: reason for index, reason in aggregator.rejected.items()}
        for node, reason in rejected.items():
            log(WARNING, "secagg: node %d is rejected: %s", node, reason)
        by_outcome = defaultdict[Outcome, list[int]](list)
        for node, outcome in zip(current.nodes, aggregator.outcomes, strict=True):
            by_outcome[outcome].append(node)
        counted = [r for r in valid if r.metadata.src_node_id in by_outcome["selected"]]
        metrics = combined(counted, self.train_metrics_aggr_fn, self.weighted_by_key)
        result = aggregator.result
        metrics["secagg-released"] = int(result is not None)
        metrics["secagg-selected"] = by_outcome["selected"]
        metrics["secagg-rejected"] = sorted(rejected)
        if result is None:
            return None, metrics
        metrics["secagg-outvoted"] = sorted(by_outcome["outvoted"])
        metrics["secagg-coefficients"] = result.coefficients[result.selected].tolist()
        metrics["secagg-error-bound"] = result.error_bound
        return records.record_of(result.weights), metrics

    def _receive(
        self, aggregator: Aggregator, valid: list[Message], failed: list[Message]
    ) -> dict[int, str]:
        """Hand over the uploads. Return the nodes whose updates never got that far, and why."""
        refused = {}
        for reply in failed:
            if reply.error.code == INVALID_UPDATE:
                refused[reply.metadata.src_node_id] = str(reply.error.reason)
        for reply in valid:
            node = reply.metadata.src_node_id
            try:
                if (sender := self._nodes.identities.get(node)) is None:
                    raise MessageError("stranger", "the node was never greeted")
                segments = records.carried(reply.content)
                if not any(aggregator.receive(segment, sender=sender) for segment in segments):
                    raise MessageError("missing", "the upload is incomplete")
            except SecAggError as error:
                refused[node] = worded(error, _SPELLING)
        return refused

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        valid, _ = self._check_and_log_replies(replies, is_train=False, validate=False)
        return combined(valid, self.evaluate_metrics_aggr_fn, self.weighted_by_key) or None
