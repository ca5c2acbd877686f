"""`TorchModel`: a training recipe, and a federated training loop that runs in this process."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from secagg._util.checks import flag, whole
from secagg._util.remedies import keywords
from secagg._util.wording import wording
from secagg.errors import UsageError
from secagg.local import aggregate
from secagg.roles import Configuration, Result, as_degrees
from secagg.rules import optimisers
from secagg.rules.base import as_rule
from secagg.torch.adapters import get_weights, set_weights
from secagg.torch.fixed import Fixed
from secagg.torch.sharding import is_under_fsdp
from secagg.torch.widening import widened
from secagg.weights import Weights
from secagg.weights.names import counterparts

Loader = Iterable[Sequence[Any]]
_SPELLING = keywords(  # the options that a remedy may name; `fit` sets `reference` itself
    "bits",
    "bound",
    "clip",
    "colluding",
    "colluding_clients",
    "degrees",
    "engine",
    "key_holders",
    "kinds",
    "max_norm",
    "min_clients",
    "privacy",
    "rule",
)


@dataclass
class History:
    """The result of `TorchModel.fit`: the trained `model`, and a row of figures for each round."""

    model: nn.Module
    rounds: list[dict[str, Any]] = field(default_factory=list)

    def __getitem__(self, key: str | int) -> Any:
        """Return one round's row by its index, or one figure of every round by its name."""
        return [row[key] for row in self.rounds] if isinstance(key, str) else self.rounds[key]

    def __len__(self) -> int:
        return len(self.rounds)


def _batches(model: nn.Module, loader: Loader) -> Iterator[tuple[Any, Any]]:
    """Yield the model's outputs and the targets, for each batch of (*inputs, targets)."""
    device = next(model.parameters()).device
    for batch in loader:
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise UsageError("a loader must give batches of (inputs, targets)")
        *inputs, targets = (x.to(device) if isinstance(x, torch.Tensor) else x for x in batch)
        yield model(*inputs), targets


def _sample_count(loader: Any) -> int:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    if hasattr(sampler, "__len__"):
        return len(sampler)  # type: ignore[arg-type]
    return sum(len(batch[-1]) for batch in loader)


def _degrees(loaders: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """Return each site's sample count. An empty loader counts 0, whatever `degrees=` says."""
    if "degrees" not in options:
        degrees = [_sample_count(loader) for loader in loaders]
    elif (given := as_degrees(options["degrees"])) is None:
        degrees = [1] * len(loaders)
    else:
        degrees = list(given)
    for site, loader in enumerate(loaders[: len(degrees)]):
        with suppress(TypeError):  # the loader has no length
            degrees[site] = degrees[site] if len(loader) else 0
    return degrees


def _copy(model: nn.Module) -> nn.Module:
    """Return a deep copy, even if hooks such as `weight_norm` have left non-leaf tensors in it."""
    held = (x for m in model.modules() for x in (*vars(m).values(), *m.buffers(recurse=False)))
    computed = [x for x in held if isinstance(x, torch.Tensor) and not x.is_leaf]
    return copy.deepcopy(model, {id(x): x.detach().clone() for x in computed})


@dataclass
class TorchModel:
    """A training recipe: factories for a model, its loss, its optimiser and its metrics.

    `optim_fn` takes the parameters. A metric's factory returns either a function of outputs and
    targets, or an object with `update(outputs, targets)` and `compute()`, as in torchmetrics.
    """

    model_fn: Callable[[], nn.Module]
    loss_fn: Callable[[], Callable[[Any, Any], torch.Tensor]]
    optim_fn: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    metrics: Mapping[str, Callable[[], Any]] | Sequence[Callable[[], Any]] = ()

    def __post_init__(self) -> None:
        for name in ("model_fn", "loss_fn", "optim_fn"):
            if isinstance(getattr(self, name), nn.Module) or not callable(getattr(self, name)):
                raise UsageError(f"{name} must make a new object; pass a class or a lambda")

    def fit(
        self,
        loaders: Sequence[Loader],
        *,
        rounds: int = 1,
        epochs: int = 1,
        validation: Loader | None = None,
        trainable_only: bool = False,
        progress: bool = False,
        server_optimiser: str | None = None,
        **options: Any,
    ) -> History:
        """Train one site on each loader, and aggregate the sites under encryption every round.

        Each site starts each round with a new optimiser. A site with an empty loader is left out.
        `server_optimiser` is written as in a federation file: "momentum", or "adam(lr=0.01)". Other
        options, such as `rule` or `bits`, go to `secagg.aggregate`. With `privacy`, every site
        sends an update with the same weight, and each row of the history has the `epsilon` spent so
        far in place of the `train_loss`. Between rounds, 16-bit floats are kept as float32.
        """
        rounds, epochs = whole("rounds", rounds, 1), whole("epochs", epochs, 1)
        if not isinstance(loaders, Sequence) or any(isinstance(x, Iterator) for x in loaders):
            raise UsageError("pass a list of data loaders that can be read once for every epoch")
        Configuration(rule=as_rule(options.get("rule"))).for_training(1)
        progress, privacy = flag("progress", progress), options.get("privacy")
        if privacy is None:
            options["degrees"] = _degrees(loaders, options)
        elif options.get("degrees") is None:
            options["degrees"] = [1] * len(loaders)
        if "server_optimizer" in options:
            raise UsageError("the keyword is spelt server_optimiser")
        optimiser = None if server_optimiser is None else optimisers.parse(server_optimiser)
        history, state, weights = History(self.model_fn()), None, None
        if isinstance(history.model, nn.Module) and is_under_fsdp(history.model):
            raise UsageError(
                "fit copies the model for each site, which FSDP does not allow; have model_fn "
                "return the module without FSDP"
            )
        for number in tqdm(range(1, rounds + 1), "training", unit="round", disable=not progress):
            losses: list[float] = []
            reference = widened(get_weights(history.model, trainable_only=trainable_only), weights)
            trained = (
                self._train(history.model, x, epochs, trainable_only, losses) for x in loaders
            )
            updates: Iterator[Weights] = map(partial(widened, loaded_from=reference), trained)
            if fixed := privacy and Fixed(history.model, reference, options.get("kinds")):
                updates, reference = map(fixed.taken_from, updates), fixed.taken_from(reference)
            with wording(_SPELLING):
                result = aggregate(updates, reference=reference, **options)
            weights = result.weights
            if optimiser is not None:
                buffers = dict(history.model.named_buffers(remove_duplicate=False))
                names = set(counterparts(buffers, weights).values())
                weights, state = optimiser.step(reference, weights, state, names)
            row = {"round": number, **_summary(result, losses)}
            if privacy and fixed:
                weights = fixed.added_to(weights)
                row["epsilon"] = privacy.epsilon(number)
            set_weights(history.model, weights, trainable_only=trainable_only)
            if validation is not None:
                row |= self.evaluate(history.model, validation)
            history.rounds.append(row)
        return history

    def _train(
        self,
        model: nn.Module,
        loader: Loader,
        epochs: int,
        trainable_only: bool,
        losses: list[float],
    ) -> Weights:
        model, criterion = _copy(model).train(), self.loss_fn()
        optimiser = self.optim_fn([p for p in model.parameters() if p.requires_grad])
        total = count = 0.0
        for _ in range(epochs):
            for outputs, targets in _batches(model, loader):
                optimiser.zero_grad()
                loss = criterion(outputs, targets)
                torch.autograd.backward(loss)
                optimiser.step()
                total, count = total + loss.item() * len(targets), count + len(targets)
        losses.append(total / max(count, 1))
        return get_weights(model, trainable_only=trainable_only)

    def evaluate(self, model: nn.Module, loader: Loader) -> dict[str, Any]:
        """Return the loss and each metric over all of `loader`, by name."""
        metrics, device = {"loss": self.loss_fn()}, next(model.parameters()).device
        if isinstance(self.metrics, Mapping):
            metrics |= {name: factory() for name, factory in self.metrics.items()}
        else:
            for metric in (factory() for factory in self.metrics):
                name = getattr(metric, "__name__", type(metric).__name__)
                metrics[f"{name}_{len(metrics)}" if name in metrics else name] = metric
        running: dict[str, Any] = {
            name: metric.to(device) if isinstance(metric, nn.Module) else metric
            for name, metric in metrics.items()
            if hasattr(metric, "compute")
        }
        totals, count, modes = dict.fromkeys(metrics, 0.0), 0, [m.training for m in model.modules()]
        try:
            with torch.no_grad():
                for outputs, targets in _batches(model.eval(), loader):
                    count += len(targets)
                    for name, metric in metrics.items():
                        if name in running:
                            running[name].update(outputs, targets)
                        else:
                            totals[name] += float(metric(outputs, targets)) * len(targets)
        finally:
            for module, training in zip(model.modules(), modes, strict=True):
                module.training = training
        if not count:
            raise UsageError("the loader to evaluate on is empty")
        computed = {name: metric.compute() for name, metric in running.items()}
        return {name: total / count for name, total in totals.items()} | {
            name: value.tolist() if isinstance(value, torch.Tensor) else value
            for name, value in computed.items()
        }


def _summary(result: Result, losses: list[float]) -> dict[str, Any]:
    shares = result.coefficients / result.coefficients.sum()
    loss = float(sum(shares[site] * losses[site] for site in result.selected))
    return {
        **({"train_loss": loss} if result.epsilon is None else {}),  # the loss is not private
        "selected": result.selected,
        "rejected": result.rejected,
        "error_bound": result.error_bound,
        "upload_bytes": result.upload_bytes,
    }
