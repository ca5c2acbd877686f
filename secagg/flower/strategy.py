"""The server's side: a Flower strategy, with its arrays summed under encryption."""

import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from logging import INFO
from typing import Any, Self, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy import Result as FlowerResult

from secagg._util.files import PathLike
from secagg._util.remedies import KEYWORDS
from secagg.errors import LimitWarning, SecAggError, UsageError
from secagg.flower import holders, stock
from secagg.flower.metrics import combined
from secagg.flower.rounds import Rounds, identity_of
from secagg.roles import DEFAULT_MAX_DEGREE, Bound, Privacy, Settings, limits
from secagg.rules.base import RuleLike, as_rule
from secagg.wire.identity import Identity

_Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


class _Averaging(FedAvg):
    """The layer beneath a strategy's own. Where that asks `FedAvg` for the mean, it gets ours."""

    __slots__ = ("_rounds",)  # as a wrapped strategy shares its other attributes
    _rounds: Rounds

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> _Aggregate:
        if not self._rounds.is_open:
            return None, MetricRecord({"secagg-released": 0}) if self.fraction_train else None
        valid, failed = self._check_and_log_replies(replies, is_train=True, validate=False)
        stated = self._rounds.stated
        if any(
            stated.get(n) != w for n, w in stock.weights_in(valid, self.weighted_by_key).items()
        ):
            raise UsageError(
                f"{type(self).__name__} changes the replies' weights, which are inside the "
                "encryption; have the nodes state them, or pass degrees="
            )
        arrays, counted, own = self._rounds.conclude(server_round, valid, failed)
        counted = [] if self._rounds.is_private else counted  # such replies have no metrics
        metrics = combined(counted, self.train_metrics_aggr_fn, self.weighted_by_key)
        metrics.update(own)
        return arrays, metrics

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        valid, _ = self._check_and_log_replies(replies, is_train=False, validate=False)
        return combined(valid, self.evaluate_metrics_aggr_fn, self.weighted_by_key) or None


class _Secured(FedAvg):
    """The layer above a strategy's own. It shows that only the nodes that may take part, and
    announces a round to those that it samples."""

    _rounds: Rounds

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
        bound: Bound = Settings.bound,
        max_norm: float = Settings.max_norm,
        min_clients: int | None = None,
        engine: str = Settings.engine,
        key_holders: Iterable[bytes | str] | str | None = None,
        colluding: int | None = None,
        kinds: Mapping[Any, str] | None = None,
        privacy: Privacy | None = None,
        **options: Any,
    ) -> None:
        self._take(options)
        if not isinstance(degrees, Mapping | None):
            raise UsageError(
                "degrees must map each node's public identity to its sample count, as nodes come "
                "in no fixed order",
                option="degrees",
            )
        own = identity_of(identity)
        in_server = insecure_key_holder_in_server
        in_server = None if in_server is None else identity_of(in_server)
        keys = holders.chosen(
            own, key_holders, colluding, key_holder, key_holder_service, in_server
        )
        counts = tuple((degrees or {}).values()) if privacy else ()  # which must then be equal
        settings = Settings(
            rule=as_rule(rule),
            degrees=counts if degrees else None,  # each round has those of its own roster
            max_degree=max_degree if privacy and max_degree != DEFAULT_MAX_DEGREE else None,
            privacy=privacy,
            bound=bound,
            max_norm=max_norm,
            min_clients=Settings.min_clients if min_clients is None else min_clients,
            engine=engine,
            key_holders=keys.committee.size,
            colluding=keys.committee.colluding,
            kinds=kinds,
        ).for_training(max_degree)
        if warning := limits.unused(settings, False, KEYWORDS):
            warnings.warn(warning, LimitWarning, stacklevel=2)
        self._rounds = Rounds(own, keys, settings, degrees or {}, min_clients)

    def _take(self, options: dict[str, Any]) -> None:
        super().__init__(**options)

    def summary(self) -> None:
        log(INFO, "\t├──> secagg: %s", self._rounds)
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
        """As `FedAvg.start`. If no round releases, the result has the first model."""
        with self._rounds.series(timeout):
            result = super().start(grid, initial_arrays, num_rounds, timeout, *args, **options)
        result.arrays = result.arrays or initial_arrays
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        rounds = self._rounds
        rounds.begin(grid)
        if self.fraction_train:
            self.min_train_nodes = max(self.min_train_nodes, rounds.quorum())
        shown = cast(Grid, rounds.nodes.sampling(grid))
        messages = list(super().configure_train(server_round, arrays, config, shown))
        keys = self.arrayrecord_key, self.weighted_by_key
        is_open = messages and rounds.announce(server_round, arrays, messages, *keys)
        return rounds.nodes.sending(messages if is_open else [])

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._rounds.is_private:  # the nodes would refuse
            return []
        nodes = self._rounds.nodes
        shown = cast(Grid, nodes.sampling(grid))
        return nodes.sending(list(super().configure_evaluate(server_round, arrays, config, shown)))

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> _Aggregate:
        rounds = self._rounds
        replies = rounds.nodes.traced(replies)
        rounds.stated = stock.weights_in(replies, self.weighted_by_key)
        try:
            arrays, metrics = super().aggregate_train(server_round, replies)
        except (LookupError, TypeError, ValueError) as error:  # as from reading a reply's arrays
            if rounds.is_open and not isinstance(error, SecAggError):
                raise stock.needs_updates(type(self)) from error
            raise
        if rounds.is_open:
            raise stock.needs_updates(type(self))
        mean, rounds.mean = rounds.mean, None
        return arrays if arrays is None or mean is None else stock.as_model(arrays, mean), metrics

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return super().aggregate_evaluate(server_round, self._rounds.nodes.traced(replies))


class SecureFedAvg(_Secured, _Averaging):
    """`FedAvg` under encryption, with any of `secagg.rules`. Other keywords go to `FedAvg`.

    Args:
        identity: The aggregator's identity, or its key file.
        key_holders: The public identities of the nodes that hold the keys, for protocol 2: a list,
            or one string with commas between. They may train too.
        key_holder: Or that of protocol 1's one key holder, which does not train.
        key_holder_service: Or a protocol 1 federation file, for its key holder and its sites.
        insecure_key_holder_in_server: Or a key holder's identity, for trials: the server can then
            read every update.
        degrees: Sample counts by public identity. By default, a plain round takes each node's word
            up to `max_degree`, and a robust round weighs all alike.
        privacy: As for `aggregate`. Nodes then send no metrics, and do not evaluate.
        rule, bound, max_norm, min_clients, colluding, engine, kinds: As for `Aggregator`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        stock.require_averaging(cls)
        order = cls.__mro__
        for hidden in order[order.index(_Averaging) + 1 : order.index(FedAvg)]:
            if vars(hidden).keys() & {"aggregate_train", "aggregate_evaluate"}:
                raise UsageError(
                    f"{cls.__name__} would aggregate as SecureFedAvg, and never as "
                    f"{hidden.__name__}; write Secure({hidden.__name__}(...), identity=...)"
                )


class Secure(_Secured):
    """A Flower strategy that needs only the average, under encryption.

    `strategy` is a `FedAvg`, `FedProx`, `FedAvgM`, `FedAdam`, `FedYogi` or `FedAdagrad`, or of your
    own subclass of one. The keywords are `SecureFedAvg`'s own. The result is an instance of the
    strategy's class too, and shares its attributes.
    """

    def __new__(cls, strategy: FedAvg, **keywords: Any) -> Self:
        if isinstance(strategy, type):
            raise UsageError(
                f"pass a strategy and not its class: Secure({strategy.__name__}(), ...)"
            )
        if isinstance(strategy, _Secured):
            raise UsageError("this strategy is secure already; use it as it is")
        stock.require_averaging(type(strategy))
        secured: Self = object.__new__(_layered(cls, type(strategy)))
        secured.__dict__ = strategy.__dict__
        return secured

    def __init__(self, strategy: FedAvg, **keywords: Any) -> None:
        super().__init__(**keywords)

    def _take(self, options: dict[str, Any]) -> None:
        if options:
            raise UsageError(f"Secure has no keyword {min(options)}; pass it to the strategy")


@cache
def _layered(top: type, kind: type) -> type[Any]:
    return type(kind.__name__, (top, *([] if kind is FedAvg else [kind]), _Averaging), {})
