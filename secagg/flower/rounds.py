"""The aggregator's rounds, as a Flower strategy opens and concludes them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from logging import WARNING

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid

from secagg._util.keywrap import ENVIRONMENT
from secagg._util.remedies import keywords
from secagg._util.wording import worded, wording
from secagg.errors import MessageError, RoundError, SecAggError, UsageError
from secagg.federation.label import EVALUATION, Label
from secagg.flower import plan, records, stock
from secagg.flower.endorsements import Endorsements
from secagg.flower.lineage import Lineage
from secagg.flower.metrics import averaged
from secagg.flower.nodes import Nodes
from secagg.flower.records import CONTROL, INVALID_UPDATE
from secagg.roles import (
    AggregatorRole,
    Committee,
    Configuration,
    MetricsCollector,
    Outcome,
    Phase,
    hand_in,
    precision,
    scheme_for,
)
from secagg.weights import Weights
from secagg.wire.identity import Identity

# How the server's errors and warnings spell the library's options.
SPELLING = ENVIRONMENT | keywords(
    "allow_dominance",
    "bits",
    "bound",
    "colluding_clients",
    "degrees",
    "key_holders",
    "kinds",
    "max_degree",
    "max_norm",
    "may_reveal",
    "min_clients",
)
_SERIES = count(1)  # numbers the strategies that a run starts, so that its labels never repeat


@dataclass(frozen=True)
class _OpenRound:
    aggregator: AggregatorRole
    collector: MetricsCollector
    nodes: list[int]  # in the roster's order
    names: list[str]  # the arrays' names, in the strategy's order
    lineage: Lineage  # of the round's model


class Rounds:
    def __init__(
        self,
        identity: Identity,
        committee: Committee,
        configuration: Configuration,
        degrees: dict[bytes, int],
        min_clients: int | None,
    ) -> None:
        """The sample counts and the default `min_clients` depend on a round's roster."""
        self._identity, self._committee, self._configuration = identity, committee, configuration
        self._degrees, self._min_clients = degrees, min_clients
        self._series = next(_SERIES)
        self._open: _OpenRound | None = None
        self._announced = 0
        self._keeping: set[bytes] = set()  # the identities that may hold a key or a round's files
        self.is_private = configuration.privacy is not None
        self.nodes = Nodes(committee, configuration.mode)
        self.endorsements = Endorsements(identity.public, committee, self.nodes)
        self.stated: dict[int, list[str]] = {}  # the replies' weights, before the strategy has them
        self.mean: Weights | None = None  # the last result, until the strategy has made its model

    def __str__(self) -> str:
        holders = ", ".join(member.hex()[:8] for member in self._committee.members)
        return f"{self._configuration.rule!r}, with keys at {holders}"

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @contextmanager
    def series(self, timeout: float) -> Iterator[None]:
        """Enclose one `start` of the strategy, and have the nodes delete their secrets after it.

        Until then, each round's key or update overwrites the last one, which saves an exchange.
        """
        self.nodes.timeout, self._series = timeout, next(_SERIES)
        self.endorsements = Endorsements(self._identity.public, self._committee, self.nodes)
        try:
            yield
        except Exception:  # an interrupt does not wait for the nodes
            with suppress(Exception):  # the grid may be what has failed
                self._delete_secrets()
            raise
        self._delete_secrets()

    def begin(self, grid: Grid) -> None:
        self.nodes.begin(grid)
        self._open = None

    def quorum(self, step: str) -> int:
        """Return the fewest nodes to sample. This waits for the key holders' rosters."""
        while (roster := self.nodes.roster) is None:
            if not self.nodes.get_node_ids() and self.nodes.roster is None:
                time.sleep(1)
        # The default min_clients grows with the sample, and is largest if key holders are in it.
        worst, quorum = sorted(roster, key=self._committee.members.__contains__, reverse=True), 1
        while (needed := self._with_min_clients(worst[:quorum], step).quorum) > quorum:
            quorum = needed
        self.nodes.require_roster(quorum)
        return quorum

    def _with_min_clients(self, roster: list[bytes], step: str) -> Configuration:
        own = self._configuration
        made = partial(
            Configuration.for_committee, self._committee, roster, min_clients=self._min_clients
        )
        if step == MessageType.EVALUATE:  # it takes no arrays, so it has no rule and no limits
            return made(allow_dominance=own.allow_dominance, may_reveal=own.may_reveal)
        return replace(own, min_clients=made(rule=own.rule).min_clients)

    def _configuration_for(self, roster: list[bytes], step: str) -> Configuration:
        configuration = self._with_min_clients(roster, step)
        if not self._degrees or step == MessageType.EVALUATE:
            return configuration
        if unknown := set(roster) - self._degrees.keys():
            cause = f"degrees= lacks the identity {min(unknown).hex()}"
            raise UsageError(cause, option="degrees", party=min(unknown), remedies=["add it"])
        return replace(configuration, degrees=tuple(self._degrees[member] for member in roster))

    def announce(
        self, number: int, step: str, arrays: ArrayRecord, messages: list[Message], weighted_by: str
    ) -> bool:
        """Open a round for these messages' nodes, and add its announcement to the messages.

        `step` is "train" or "evaluate", and `arrays` are the model that the messages have. If the
        round cannot open, this logs the reason and returns False.
        """
        nodes = [message.metadata.dst_node_id for message in messages]
        roster = [self.nodes.identities[node] for node in nodes]
        model, committee = records.weights_of(arrays), self._committee
        rule, name = records.name_of(self._configuration.rule), f"round {number}"
        if step == MessageType.EVALUATE:
            rule, name = EVALUATION, f"the evaluation of {name}"
        lineage = (endorsements := self.endorsements).handing_out(model)
        if not endorsements.settle():  # the others would refuse the model
            return _skipped(name, RoundError("too few nodes have verified the last result"), nodes)
        label = Label(number, rule, series=self._series).to_bytes()
        pinned = plan.plan_of(messages, self.nodes.usual_context(nodes))
        with wording(SPELLING):
            configuration = self._configuration_for(roster, step)
            try:
                scheme = scheme_for(configuration, model.layout, len(roster), model)
            except UsageError as error:
                if error.option not in ("degrees", "min_clients"):  # another sample may mend these
                    raise
                return _skipped(name, error, nodes)
            aggregator = AggregatorRole(
                self._identity, configuration, scheme, committee, roster, plan=pinned, label=label
            )

        def take_offers(answers: Mapping[bytes, list[bytes]]) -> None:
            if not answers:
                raise RoundError("no key holder has made a key")
            aggregator.open(offer for offer, *_ in answers.values())
            for holder, (_, *countersigned) in answers.items():
                endorsements.take(holder, countersigned)

        self._keeping.update(committee.members)
        request = [aggregator.proposal, *endorsements.stated()]
        try:
            self._poll("announce", committee.members, lambda _: request, take_offers)
        except SecAggError as error:
            return _skipped(name, error, nodes)
        self._announced += 1
        if step == MessageType.TRAIN:
            self._keeping.update(roster)
        collector = aggregator.metrics_collector()
        self._open = _OpenRound(aggregator, collector, nodes, list(arrays), lineage)
        control = ConfigRecord({"step": step, "weighted-by": weighted_by})
        control["announcement"] = aggregator.announcement
        control["lineage"] = endorsements.last.lineage.to_bytes()
        control["endorsements"] = list(endorsements.last.signed.values())
        for message in messages:
            message.content[CONTROL] = control
        return True

    def conclude(
        self, number: int, valid: list[Message], failed: list[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        """Return the mean if there is one, and the round's metrics."""
        assert self._open is not None
        current, self._open = self._open, None
        aggregator = current.aggregator
        rejected = self._receive(aggregator, valid, failed)
        try:
            if aggregator.phase is Phase.STATING:
                rejected |= self._receive(aggregator, *self._uploads(current))
            aggregator.close()
            while aggregator.result is None:
                self._poll("answer", aggregator.panel, aggregator.request, aggregator.accept)
        except SecAggError as error:
            log(
                WARNING,
                "secagg: round %d released nothing: %s",
                number,
                _told(error, current.nodes),
            )
            aggregator.abort()
            with suppress(SecAggError):
                self._delete_secrets()
        rejected |= {current.nodes[index]: reason for index, reason in aggregator.rejected.items()}
        for node, reason in rejected.items():
            log(WARNING, "secagg: node %d is rejected: %s", node, reason)
        _log_without(aggregator.excluded)
        by_outcome = defaultdict[Outcome, list[int]](list)
        for node, outcome in zip(current.nodes, aggregator.outcomes, strict=True):
            by_outcome[outcome].append(node)
        counted = [r for r in valid if r.metadata.src_node_id in by_outcome["selected"]]
        result, metrics = aggregator.result, self._means(current, counted, MessageType.TRAIN)
        metrics["secagg-released"] = int(result is not None)
        metrics["secagg-selected"] = by_outcome["selected"]
        metrics["secagg-rejected"] = sorted(rejected)
        if privacy := self._configuration.privacy:
            metrics["secagg-epsilon"] = privacy.epsilon(self._announced)
        if result is None:
            return None, metrics
        if warning := precision.of_noise(aggregator.parameters, len(result.selected), SPELLING):
            log(WARNING, "secagg: in round %d, %s", number, warning)
        metrics["secagg-outvoted"] = sorted(by_outcome["outvoted"])
        metrics["secagg-coefficients"] = result.coefficients[result.selected].tolist()
        metrics["secagg-error-bound"] = result.error_bound
        self.mean = Weights({name: result.weights[name] for name in current.names})
        uploaders = [
            self.nodes.identities[n] for n in by_outcome["selected"] + by_outcome["outvoted"]
        ]
        self.endorsements.collect(aggregator, current.lineage, self.mean, uploaders, metrics)
        self._keeping -= self.endorsements.last.signed.keys() - self._committee.members
        return stock.as_mean(result.weights, current.names), metrics

    def conclude_evaluation(self, valid: list[Message]) -> MetricRecord:
        assert self._open is not None
        current, self._open = self._open, None
        return self._means(current, valid, MessageType.EVALUATE)

    def _means(self, current: _OpenRound, replies: list[Message], step: str) -> MetricRecord:
        holders = self._committee.members
        return averaged(current.collector, self.nodes, holders, replies, step, SPELLING)

    def _uploads(self, current: _OpenRound) -> tuple[list[Message], list[Message]]:
        """Set the ranges, and send them to the nodes that count. Return the uploads and errors."""
        aggregator = current.aggregator
        aggregator.close()
        while aggregator.phase is Phase.RANGING:
            self._poll("answer", aggregator.panel, aggregator.request, aggregator.accept)
        control = ConfigRecord({"step": "upload", "ranges": aggregator.ranges})
        control["announcement"] = aggregator.announcement
        asked = [current.nodes[index] for index in aggregator.awaited]
        replies = {reply.metadata.src_node_id: reply for reply in self.nodes.tell(asked, control)}
        for node in asked:
            if node not in replies or replies[node].has_error():
                why = replies[node].error.reason if node in replies else "it did not answer in time"
                log(WARNING, "secagg: node %d has trained, and has not uploaded: %s", node, why)
        failed = [reply for reply in replies.values() if reply.has_error()]
        return [reply for reply in replies.values() if not reply.has_error()], failed

    def _receive(
        self, aggregator: AggregatorRole, valid: list[Message], failed: list[Message]
    ) -> dict[int, str]:
        """Give statements or uploads to the aggregator. Return the refused nodes, with reasons."""
        refused = {}
        for reply in failed:
            if reply.error.code == INVALID_UPDATE:
                refused[reply.metadata.src_node_id] = str(reply.error.reason)
        for reply in valid:
            node = reply.metadata.src_node_id
            try:
                if (sender := self.nodes.identities.get(node)) is None:
                    raise MessageError("stranger", "the node was never greeted")
                segments = records.carried(reply.content)
                if not any(aggregator.receive(segment, sender=sender) for segment in segments):
                    raise MessageError("missing", "the reply is incomplete")
            except SecAggError as error:
                refused[node] = worded(error, SPELLING)
        return refused

    def _poll(
        self,
        step: str,
        holders: Iterable[bytes],
        request: Callable[[bytes], Iterable[bytes]],
        accept: Callable[[Mapping[bytes, list[bytes]]], None],
    ) -> None:
        """Run one exchange with these key holders, and do without those that fail if possible."""
        answers, faults = self.nodes.ask(step, holders, request)
        hand_in(answers, faults, accept)
        _log_without(faults)

    def _delete_secrets(self) -> None:
        if keeping := sorted(self._keeping):
            self._keeping.clear()
            self.nodes.ask("abort", keeping, lambda _: [b"abort"])


def _log_without(holders: Mapping[bytes, object]) -> None:
    for holder, reason in holders.items():
        log(WARNING, "secagg: the round does without key holder %s: %s", holder.hex()[:8], reason)


def _told(error: SecAggError, nodes: list[int]) -> str:
    """Word an error. The roles name a client by its index, which means nothing to Flower's user."""
    told, client = worded(error, SPELLING), error.party
    return f"{told}. Client {client} is node {nodes[client]}" if isinstance(client, int) else told


def _skipped(name: str, error: SecAggError, nodes: list[int]) -> bool:
    log(WARNING, "secagg: %s is skipped: %s", name, _told(error, nodes))
    return False
