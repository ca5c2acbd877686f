"""The aggregator's rounds, as a Flower strategy opens and concludes them."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from logging import WARNING
from typing import Any

from flwr.app import ArrayRecord, Message
from flwr.common import log
from flwr.serverapp import Grid

from secagg._util.files import PathLike
from secagg._util.keywrap import ENVIRONMENT, environment_passphrase
from secagg._util.remedies import keywords
from secagg._util.wording import worded, wording
from secagg.errors import MessageError, SecAggError, UsageError
from secagg.flower import records, stock
from secagg.flower.holders import Holders, public_of
from secagg.flower.records import CONTROL, INVALID_UPDATE
from secagg.roles import Aggregator, Job, Outcome, Settings, jobs, precision
from secagg.weights import Weights
from secagg.wire.identity import Identity

_SPELLING = ENVIRONMENT | keywords(
    "bound",
    "colluding_clients",
    "degrees",
    "key_holders",
    "kinds",
    "max_degree",
    "max_norm",
    "min_clients",
)
_SERIES = count(1)  # a run is one process, and may start strategies several times


def identity_of(value: PathLike | Identity) -> Identity:
    if isinstance(value, Identity):
        return value
    with wording(_SPELLING):
        return Identity.load(value, environment_passphrase())


@dataclass(frozen=True)
class _Open:
    job: Job
    aggregator: Aggregator
    nodes: list[int]  # in the roster's order
    names: list[str]  # of the arrays, in the strategy's order


class Rounds:
    def __init__(
        self,
        identity: Identity,
        holders: Holders,
        settings: Settings,
        degrees: Mapping[Any, int],
        min_clients: int | None,
    ) -> None:
        self._identity, self._holders, self._settings = identity, holders, settings
        self._degrees = {public_of("a key of degrees", key): n for key, n in degrees.items()}
        self._min_clients = min_clients
        self._series = next(_SERIES)
        self._open: _Open | None = None
        self._announced = 0
        self.is_private = settings.privacy is not None
        self.nodes = holders.nodes
        self.nodes.needed = holders.committee.to_open(settings.mode)
        self.stated: dict[int, list[str]] = {}  # the replies' weights, as they came
        self.mean: Weights | None = None  # the last result, until the strategy has made its model

    def __str__(self) -> str:
        holders = ", ".join(member.hex()[:8] for member in self._holders.committee.members)
        return f"{self._settings.rule!r}, with keys at {holders}"

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @contextmanager
    def series(self, timeout: float) -> Iterator[None]:
        self.nodes.timeout, self._series = timeout, next(_SERIES)
        try:
            yield
        except Exception:  # an interrupt does not wait for the nodes
            with suppress(Exception):  # the grid may be what has failed
                self._holders.retire()
            raise
        self._holders.retire()

    def begin(self, grid: Grid) -> None:
        self.nodes.begin(grid)
        self._open = None

    def quorum(self) -> int:
        """The fewest nodes to sample. It depends on whether key holders train, so wait for them."""
        while (roster := self.nodes.roster) is None:
            if not self.nodes.get_node_ids() and self.nodes.roster is None:
                time.sleep(1)
        quorum = self._with_min_clients(list(roster)).quorum
        self.nodes.require_roster(quorum)
        return quorum

    def _with_min_clients(self, roster: list[bytes]) -> Settings:
        least = self._holders.committee.min_clients(self._min_clients, roster, Settings.min_clients)
        return replace(self._settings, min_clients=least)

    def _settings_for(self, roster: list[bytes]) -> Settings:
        settings = self._with_min_clients(roster)
        if not self._degrees:
            return settings
        if unknown := set(roster) - self._degrees.keys():
            cause = f"degrees= lacks the identity {min(unknown).hex()}"
            raise UsageError(cause, option="degrees", party=min(unknown), remedies=["add it"])
        return replace(settings, degrees=tuple(self._degrees[member] for member in roster))

    def announce(
        self, number: int, arrays: ArrayRecord, messages: list[Message], key: str, weighted_by: str
    ) -> bool:
        """Open a round for the nodes that these messages go to, or say why it is skipped."""
        nodes = [message.metadata.dst_node_id for message in messages]
        roster = [self.nodes.identities[node] for node in nodes]
        model, committee = records.weights_of(arrays), self._holders.committee
        label = records.label(self._series, number, self._settings)
        with wording(_SPELLING):
            settings = self._settings_for(roster)
            try:
                job = jobs.make_job(settings, model.layout, len(roster), model)
            except UsageError as error:
                if error.option not in ("degrees", "min_clients"):  # another sample may do
                    raise
                return _skipped(number, error)
            aggregator = Aggregator.for_job(
                self._identity,
                job,
                key_holder=None if committee.size else committee.members[0],
                key_holders=committee.members if committee.size else None,
                roster=roster,
                label=label,
            )
        try:
            self._holders.open(aggregator, roster, model, key, arrays)
        except SecAggError as error:
            return _skipped(number, error)
        self._announced += 1
        self._open = _Open(job, aggregator, nodes, list(arrays))
        control = records.order("train", key)
        control["announcement"], control["weighted-by"] = aggregator.announcement, weighted_by
        for message in messages:
            message.content[CONTROL] = control
        return True

    def conclude(
        self, number: int, valid: list[Message], failed: list[Message]
    ) -> tuple[ArrayRecord | None, list[Message], dict[str, Any]]:
        """The mean, the replies that are in it, and the round's own metrics."""
        assert self._open is not None
        current, self._open = self._open, None
        aggregator = current.aggregator
        rejected = self._receive(aggregator, valid, failed)
        try:
            self._holders.conclude(aggregator)
        except SecAggError as error:
            log(WARNING, "secagg: round %d released nothing: %s", number, worded(error, _SPELLING))
            aggregator.abort()
            with suppress(SecAggError):
                self._holders.abort()
        rejected |= {current.nodes[index]: reason for index, reason in aggregator.rejected.items()}
        for node, reason in rejected.items():
            log(WARNING, "secagg: node %d is rejected: %s", node, reason)
        by_outcome = defaultdict[Outcome, list[int]](list)
        for node, outcome in zip(current.nodes, aggregator.outcomes, strict=True):
            by_outcome[outcome].append(node)
        counted = [r for r in valid if r.metadata.src_node_id in by_outcome["selected"]]
        result = aggregator.result
        metrics: dict[str, Any] = {
            "secagg-released": int(result is not None),
            "secagg-selected": by_outcome["selected"],
            "secagg-rejected": sorted(rejected),
        }
        if privacy := self._settings.privacy:
            metrics["secagg-epsilon"] = privacy.epsilon(self._announced)
        if result is None:
            return None, counted, metrics
        if warning := precision.of_result(current.job, result, _SPELLING):
            log(WARNING, "secagg: in round %d, %s", number, warning)
        metrics["secagg-outvoted"] = sorted(by_outcome["outvoted"])
        metrics["secagg-coefficients"] = result.coefficients[result.selected].tolist()
        metrics["secagg-error-bound"] = result.error_bound
        self.mean = result.weights
        return stock.as_mean(result.weights, current.names), counted, metrics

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
                if (sender := self.nodes.identities.get(node)) is None:
                    raise MessageError("stranger", "the node was never greeted")
                segments = records.carried(reply.content)
                if not any(aggregator.receive(segment, sender=sender) for segment in segments):
                    raise MessageError("missing", "the upload is incomplete")
            except SecAggError as error:
                refused[node] = worded(error, _SPELLING)
        return refused


def _skipped(number: int, error: SecAggError) -> bool:
    log(WARNING, "secagg: round %d is skipped: %s", number, worded(error, _SPELLING))
    return False
