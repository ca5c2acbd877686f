"""The server's side: a Flower strategy whose arrays are averaged under encryption.

The user's strategy class lies between two of ours in the method resolution order. `_Secured`, above
it, opens each round. `_Averaging`, below it, answers when it asks `FedAvg` for the mean.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from logging import INFO
from typing import Any, Self

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy import Result as FlowerResult

from secagg._util.files import PathLike
from secagg._util.keywrap import environment_passphrase
from secagg._util.remedies import KEYWORDS
from secagg._util.wording import wording
from secagg.errors import LimitWarning, SecAggError, UsageError
from secagg.flower import records, stock
from secagg.flower.rounds import SPELLING, Rounds
from secagg.roles import DEFAULT_MAX_DEGREE, Bound, Committee, Configuration, Privacy, limits
from secagg.rules.base import RuleLike, as_rule
from secagg.wire.identity import Identity, from_hex

_Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


class _Averaging(FedAvg):
    """Concludes the round, and returns the decrypted mean in place of `FedAvg`'s."""

    __slots__ = ("_rounds",)  # kept out of `__dict__`, which a wrapped strategy shares
    _rounds: Rounds

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> _Aggregate:
        if not self._rounds.is_open:
            return None, MetricRecord({"secagg-released": 0}) if self.fraction_train else None
        return self._rounds.conclude(server_round, *self._unchanged(replies, is_train=True))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if not self._rounds.is_open:
            return None
        valid, _ = self._unchanged(replies, is_train=False)
        return self._rounds.conclude_evaluation(valid) or None

    def _unchanged(
        self, replies: Iterable[Message], *, is_train: bool
    ) -> tuple[list[Message], list[Message]]:
        """Return the valid replies and the failures. Raise if the strategy has reweighed them."""
        valid, failed = self._check_and_log_replies(replies, is_train=is_train, validate=False)
        weights = stock.weights_in(valid, self.weighted_by_key)
        if any(self._rounds.stated.get(node) != weight for node, weight in weights.items()):
            raise UsageError(
                f"{type(self).__name__} changes the replies' weights, which are inside the "
                "encryption; have the nodes state them, or pass degrees="
            )
        return valid, failed


class _Secured(FedAvg):
    """Lets the strategy sample only nodes that may take part, and announces a round to them."""

    _rounds: Rounds

    def __init__(
        self,
        *,
        identity: PathLike | Identity,
        key_holders: Iterable[bytes | str] | str,
        colluding: int | None = None,
        rule: RuleLike | None = None,
        degrees: Mapping[Any, int] | None = None,
        max_degree: int = DEFAULT_MAX_DEGREE,
        bound: Bound | None = None,
        max_norm: float | None = None,
        bits: int | None = None,
        min_clients: int | None = None,
        engine: str = Configuration.engine,
        kinds: Mapping[Any, str] | None = None,
        privacy: Privacy | None = None,
        allow_dominance: bool = False,
        may_reveal: Iterable[bytes | str] | str = (),
        **options: Any,
    ) -> None:
        self._take(options)
        if not isinstance(degrees, Mapping | None):
            raise UsageError(
                "degrees must map each node's public identity to its sample count, as nodes come "
                "in no fixed order",
                option="degrees",
            )
        if not isinstance(identity, Identity):
            with wording(SPELLING):
                identity = Identity.load(identity, environment_passphrase())
        committee = Committee.of(_identities("key_holders", key_holders), colluding)
        committee.require_distrust(identity.public)
        counts = {_public("a key of degrees", key): n for key, n in (degrees or {}).items()}
        # Each round gets its own roster's counts. Privacy needs them equal, which is checked here.
        fixed = tuple(counts.values()) if privacy else ()
        configuration = Configuration.for_committee(
            committee,
            roster=(),
            rule=as_rule(rule),
            degrees=fixed if counts else None,
            max_degree=max_degree if privacy and max_degree != DEFAULT_MAX_DEGREE else None,
            privacy=privacy,
            bound=bound,
            max_norm=max_norm,
            bits=bits,
            min_clients=min_clients,
            engine=engine,
            kinds=kinds,
            allow_dominance=allow_dominance,
            may_reveal=_identities("may_reveal", may_reveal),
        ).for_training(max_degree)
        if warning := limits.unused(configuration, False, KEYWORDS):
            warnings.warn(warning, LimitWarning, stacklevel=2)
        self._rounds = Rounds(identity, committee, configuration, counts, min_clients)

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
        """Run as `FedAvg.start` does, but keep 16-bit floats as float32.

        If no round releases, the result has the first model.
        """
        initial_arrays = records.widened(initial_arrays)
        with self._rounds.series(timeout):
            result = super().start(grid, initial_arrays, num_rounds, timeout, *args, **options)
        if result.arrays:  # a subclass may have changed it after `aggregate_train` below
            self._rounds.endorsements.handing_out(records.weights_of(result.arrays))
        result.arrays = result.arrays or initial_arrays
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        rounds = self._rounds
        if not rounds.is_private:
            stock.require_means(self)
        rounds.begin(grid)
        rounds.endorsements.begin(grid.run.run_id, arrays)
        if self.fraction_train:
            self.min_train_nodes = max(self.min_train_nodes, rounds.quorum(MessageType.TRAIN))
        shown = rounds.nodes.sampling(grid)
        messages = list(super().configure_train(server_round, arrays, config, shown))
        return self._announced(server_round, MessageType.TRAIN, arrays, messages)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        rounds, step = self._rounds, MessageType.EVALUATE
        if rounds.is_private:  # the nodes would refuse
            return []
        rounds.nodes.grid = grid
        rounds.endorsements.begin(grid.run.run_id, arrays)
        if self.fraction_evaluate:
            self.min_evaluate_nodes = max(self.min_evaluate_nodes, rounds.quorum(step))
        shown = rounds.nodes.sampling(grid)
        messages = list(super().configure_evaluate(server_round, arrays, config, shown))
        return self._announced(server_round, step, arrays, messages)

    def _announced(
        self, number: int, step: str, arrays: ArrayRecord, messages: list[Message]
    ) -> list[Message]:
        rounds = self._rounds
        is_open = messages and rounds.announce(number, step, arrays, messages, self.weighted_by_key)
        return rounds.nodes.sending(messages if is_open else [])

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> _Aggregate:
        rounds = self._rounds
        with self._concluding(replies) as traced:
            arrays, metrics = super().aggregate_train(server_round, traced)
        mean, rounds.mean = rounds.mean, None
        if arrays is not None and mean is not None:
            arrays = stock.as_model(arrays, mean)
            rounds.endorsements.handing_out(records.weights_of(arrays))
        return arrays, metrics

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        with self._concluding(replies) as traced:
            return super().aggregate_evaluate(server_round, traced)

    @contextmanager
    def _concluding(self, replies: Iterable[Message]) -> Iterator[list[Message]]:
        """Enclose the strategy's aggregation, and raise unless it asks `FedAvg` for the means."""
        rounds = self._rounds
        replies = rounds.nodes.traced(replies)
        rounds.stated = stock.weights_in(replies, self.weighted_by_key)
        try:
            yield replies
        except (LookupError, TypeError, ValueError) as error:  # it may have read a reply's values
            if rounds.is_open and not isinstance(error, SecAggError):
                raise stock.needs_replies(type(self)) from error
            raise
        if rounds.is_open:
            raise stock.needs_replies(type(self))


class SecureFedAvg(_Secured, _Averaging):
    """`FedAvg` under encryption, with any of `secagg.rules`. Other keywords go to `FedAvg`.

    Args:
        identity: The aggregator's identity, or the path of its key file.
        key_holders: The public identities of the nodes that are key holders, as a list or as one
            string with commas between them. These nodes may train too.
        degrees: Sample counts by public identity. By default, each node states its own in a linear
            round, up to `max_degree`, and a robust round weighs all nodes alike.
        privacy: As for `aggregate`. The nodes then send no metrics, and do not evaluate.
        allow_dominance, may_reveal: As for `Aggregator`. Write `may_reveal` like `key_holders`.
        rule, bound, max_norm, bits, min_clients, colluding, engine, kinds: As for `Aggregator`.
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
    """Wrap a Flower strategy that needs only the mean, so that the mean is taken under encryption.

    `strategy` is an instance of `FedAvg`, `FedProx`, `FedAvgM`, `FedAdam`, `FedYogi`, `FedAdagrad`
    or your own subclass of one. The keywords are those that `SecureFedAvg` adds to `FedAvg`. The
    result is also an instance of the strategy's class, and shares the strategy's attributes.

    Nodes cannot verify a strategy that changes the mean, as the last four do. They accept its
    models only if their configuration has `secagg-server-optimiser=true`.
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


def _identities(option: str, value: Iterable[bytes | str] | str) -> list[bytes]:
    named = records.listed(value) if isinstance(value, str) else value
    if isinstance(named, bytes) or not isinstance(named, Iterable):
        raise UsageError(f"{option} must be a list of public identities", option=option)
    return [_public(f"an entry of {option}", each) for each in named]


def _public(name: str, value: bytes | str) -> bytes:
    return from_hex(name, value.hex() if isinstance(value, bytes) else value)
