"""Server optimisers (Reddi et al. 2021), which treat a round's change as a negative gradient.

They follow Flower's FedAvgM, FedAdam and FedYogi, and move only the parameters. Every site takes
the step for itself, so it uses only arithmetic that gives the same bits on every processor.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass, fields
from itertools import product
from typing import ClassVar

import numpy as np

from secagg._util import calls
from secagg._util.checks import positive, shown
from secagg._util.portable import power
from secagg.errors import UsageError
from secagg.weights import Layout, Weights, dtypes
from secagg.weights.dtypes import RUN, Array
from secagg.weights.flat import Flat
from secagg.weights.layout import Tensor, kind_of
from secagg.weights.weights import flat_of, weights_over

_STEPS, _KIND = "steps", "kind"  # a state's keys, beside the moments "0/<tensor>" and "1/<tensor>"


@dataclass(frozen=True)
class Optimiser(ABC):
    moments: ClassVar[int]

    def __post_init__(self) -> None:
        for option in fields(self):
            name, value = f"{self.name}'s {option.name}", getattr(self, option.name)
            if not option.name.startswith("beta"):
                positive(name, value, 1e-12, 1e6)
            elif not 0 <= value < 1:
                raise UsageError(f"{name} must be at least 0 and below 1, not {shown(value)}")

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def __str__(self) -> str:
        return calls.canonical(self, OPTIMISERS)

    @abstractmethod
    def _move(self, change: Array, moments: list[Array], step: int) -> Array:
        """Return the model's move, and update `moments` in place. The first `step` is 1."""

    def step(
        self,
        reference: Weights,
        result: Weights,
        state: Weights | None,
        buffers: Container[str] = (),
        *,
        in_place: bool = False,
    ) -> tuple[Weights, Weights]:
        """Return the next model and the next state. A state from another optimiser is ignored.

        `buffers` names tensors that are sent as parameters but are not trained, so are not stepped.
        A step `in_place` may overwrite `result` and `state`.
        """
        model = flat_of(result if in_place else Weights(result), "the result")
        start = flat_of(reference, "the reference").aligned(model.layout, "the reference")
        tensors = [t for t in model.layout.parameters.tensors if t.name not in buffers]
        following = self._following(tensors, state, in_place)
        following[_STEPS][:] += 1
        runs = ((t.name, slice(at, at + RUN)) for t in tensors for at in range(0, t.size, RUN))
        for name, run in runs:
            new, old = model[name][run], start[name][run].astype(np.float64)
            change = np.zeros(len(old))  # the same infinity in both is no change
            np.subtract(new, old, out=change, where=new != old)
            stored = [following[f"{i}/{name}"][run] for i in range(self.moments)]
            moments = [moment.astype(np.float64) for moment in stored]
            moved = old + self._move(change, moments, int(following[_STEPS][0]))
            for target, values in zip([new, *stored], [moved, *moments], strict=True):
                target[:] = dtypes.cast(name, values, target.dtype)
        return weights_over(model), weights_over(following)

    def _following(self, tensors: list[Tensor], state: Weights | None, in_place: bool) -> Flat:
        """Return a state to update, which has the moments so far, or zeros."""
        kind = np.frombuffer(self.name.encode(), np.uint8)
        earlier = state if state is not None and np.array_equal(state[_KIND], kind) else None
        shapes: dict[str, tuple[tuple[int, ...], dtypes.DType]]
        shapes = {_KIND: (kind.shape, kind.dtype), _STEPS: ((), np.dtype("i8"))}
        for tensor, index in product(tensors, range(self.moments)):
            shapes[f"{index}/{tensor.name}"] = (tensor.size,), dtypes.working(tensor.dtype)
        layout = Layout(Tensor(n, s, d, kind_of(n, d), n) for n, (s, d) in shapes.items())
        if in_place and earlier is not None and earlier.layout == layout:
            return flat_of(earlier, "the state")
        following = Flat(layout)
        for tensor, values in following:
            values[:] = 0 if earlier is None else earlier.get(tensor.name, 0)
        following[_KIND][:] = kind
        return following


@dataclass(frozen=True)
class Momentum(Optimiser):
    moments = 1
    lr: float = 1.0
    beta: float = 0.9

    def _move(self, change: Array, moments: list[Array], step: int) -> Array:
        [velocity] = moments
        velocity[:] = self.beta * velocity + change
        return self.lr * velocity


@dataclass(frozen=True)
class Adam(Optimiser):
    moments = 2
    lr: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.99
    tau: float = 1e-3

    def _move(self, change: Array, moments: list[Array], step: int) -> Array:
        mean, square = moments
        mean[:] = self.beta_1 * mean + (1 - self.beta_1) * change
        square += (1 - self.beta_2) * self._gain(square, change * change)
        move: Array = self._rate(step) * mean / (np.sqrt(square) + self.tau)
        return move

    def _gain(self, square: Array, latest: Array) -> Array:
        return latest - square

    def _rate(self, step: int) -> float:
        """Return the rate with Flower's bias correction, one step ahead. The paper has none."""
        first, second = (1 - power(beta, step + 1) for beta in (self.beta_1, self.beta_2))
        return self.lr * (math.sqrt(second) / first)


@dataclass(frozen=True)
class Yogi(Adam):
    lr: float = 0.01

    def _gain(self, square: Array, latest: Array) -> Array:
        gain: Array = latest * np.sign(latest - square)
        return gain

    def _rate(self, step: int) -> float:
        return self.lr


OPTIMISERS = {"momentum": Momentum, "adam": Adam, "yogi": Yogi}


def parse(text: object) -> Optimiser:
    if not isinstance(text, str):
        cause = f'server_optimiser must be text such as "adam(lr=0.01)", not {shown(text)}'
        raise UsageError(cause, option="server_optimiser")
    name, options = calls.parse("server optimiser", text, OPTIMISERS, "adam(lr=0.01)")
    optimiser: Optimiser = OPTIMISERS[name](**options)
    return optimiser
