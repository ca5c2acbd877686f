"""`Step`: the user's function, state and optimiser, wrapped as a function of tensors alone."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from secagg.errors import UsageError
from secagg.torch.adapters import get_weights
from secagg.torch.plan import values
from secagg.weights.dtypes import is_float
from secagg.weights.layout import Kind, Layout
from secagg.weights.weights import as_weights

OptimizerFactory = Callable[[list[Tensor]], Optimizer]


class _Caller(nn.Module):
    """A wrapper that lets `functional_call` swap tensors for all of `fn`, backward included."""

    def __init__(self, module: nn.Module, fn: Callable[..., Any]) -> None:
        super().__init__()
        self.module = module
        self.call: Callable[[Any], Any] = lambda args: fn(module, *args)

    def forward(self, args: Any) -> Any:
        return self.call(args)


class Step:
    def __init__(
        self, fn: Callable[..., Any], state: Any, optimizer: OptimizerFactory | None, autograd: bool
    ) -> None:
        self.fn, self.optimizer, self.autograd = fn, optimizer, autograd
        self.module = state if isinstance(state, nn.Module) else None
        self.layout: Layout | None = None
        self.state: dict[str, Tensor] = {}
        self.trainable: list[str] = []
        if state is not None:
            weights = as_weights(state) if self.module is None else get_weights(state)
            self.layout = weights.layout
            owners = [t for t in self.layout.values() if t.owner == t.name]
            self.state = {t.name: values.as_tensor(t.name, weights[t.name]) for t in owners}
            names = {t.name for t in owners if t.kind is Kind.PARAMETER and is_float(t.dtype)}
            if self.module is not None:
                parameters = self.module.named_parameters(remove_duplicate=False)
                names = {name for name, parameter in parameters if parameter.requires_grad}
            self.trainable = [name for name in self.state if name in names and autograd]
        if optimizer is not None and not self.trainable:
            raise UsageError("an optimizer needs trace_autograd=True, and a state with parameters")
        self.moments = {} if optimizer is None else self._find_moments(optimizer)

    def _find_moments(self, factory: OptimizerFactory) -> dict[tuple[str, str], Tensor]:
        """Return the optimiser's state as zeros. An optimiser creates its state in its first step,
        but a plan's steps are all alike, so raise unless starting from zeros gives the same."""

        def fresh() -> dict[str, Tensor]:
            return {name: torch.ones_like(self.state[name]) for name in self.trainable}

        theirs, ours, gradients = fresh(), fresh(), fresh()
        optimizer = factory(list(theirs.values()))
        if not isinstance(optimizer, Optimizer):
            raise UsageError("optimizer= must be a function from parameters to a torch optimizer")
        for name, parameter in theirs.items():
            parameter.grad = gradients[name].clone()
        optimizer.step()
        moments = {
            # A float32 step count would leave Adam's bias correction only four correct digits.
            (name, key): torch.zeros_like(held, dtype=torch.float64 if key == "step" else None)
            for name, parameter in theirs.items()
            for key, held in optimizer.state[parameter].items()
            if isinstance(held, Tensor)
        }
        self._update(factory, ours, gradients, {key: m.clone() for key, m in moments.items()})
        for name, parameter in ours.items():
            if not torch.allclose(parameter, theirs[name], 4 * torch.finfo(parameter.dtype).eps):
                raise UsageError(
                    f"this {type(optimizer).__name__} has a first step unlike its others, which a "
                    "plan cannot follow; use SGD without dampening, Adam, AdamW or RMSprop"
                )
        return moments

    @staticmethod
    def _update(
        factory: OptimizerFactory,
        parameters: dict[str, Tensor],
        gradients: Mapping[str, Tensor | None],
        moments: Mapping[tuple[str, str], Tensor],
    ) -> None:
        optimizer = factory(list(parameters.values()))
        for group in (optimizer.defaults, *optimizer.param_groups):
            # In this mode an optimiser keeps to tensor operations, and never calls item().
            group.update(differentiable=True, foreach=False, fused=False)
        for (name, key), moment in moments.items():
            optimizer.state[parameters[name]][key] = moment
        for name, parameter in parameters.items():
            parameter.grad = gradients[name]
        optimizer.step()
        for (name, key), moment in moments.items():
            if (new := optimizer.state[parameters[name]][key]) is not moment:
                moment.copy_(new)

    def __call__(self, args: Any, state: list[Tensor], moments: list[Tensor]) -> Any:
        """Run one step, which changes `state` and `moments` in place."""
        held = dict(zip(self.state, state, strict=True))
        for name in self.trainable:
            held[name].requires_grad_()
        with torch.set_grad_enabled(self.autograd), _only_optimising(state):
            result, changed = self._forward(args, held)
            if self.optimizer is not None:
                torch.autograd.backward(_loss(result))
        with torch.no_grad():
            # Clone them all first, because the function may have swapped two tensors.
            for name, new in {name: new.clone() for name, new in changed.items()}.items():
                held[name].copy_(new)
        if self.optimizer is not None:
            parameters = {name: held[name].detach() for name in self.trainable}
            gradients = {name: held[name].grad for name in self.trainable}
            named = dict(zip(self.moments, moments, strict=True))
            self._update(self.optimizer, parameters, gradients, named)
        return result

    def _forward(self, args: Any, held: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        """Return the function's result, and the tensors of the state that it replaced."""
        if self.layout is None:
            return self.fn(*args), {}
        prefix = "" if self.module is None else "module."
        given = {prefix + name: held[tensor.owner] for name, tensor in self.layout.items()}
        if self.module is None:
            result = self.fn(given, *args)
        else:
            caller = _Caller(self.module, self.fn)
            result = torch.func.functional_call(caller, given, (args,), tie_weights=False)
        changed = {}
        for name, tensor in self.layout.items():
            old, new = held[tensor.owner], given.get(prefix + name)
            if not isinstance(new, Tensor) or new.shape != old.shape:
                raise UsageError(f"the function must not remove or reshape {name!r} of its state")
            if new is not old:
                changed[tensor.owner] = new
        return result, changed


def _loss(result: Any) -> Tensor:
    if isinstance(result, Mapping):
        result = result.get("loss")
    elif isinstance(result, list | tuple) and result:
        result = result[0]
    if not isinstance(result, Tensor) or result.ndim or not result.requires_grad:
        raise UsageError(
            "with optimizer=, the function must return a scalar loss that depends on the state: "
            "alone, first in a tuple, or in a dict under 'loss'"
        )
    return result


@contextmanager
def _only_optimising(state: list[Tensor]) -> Iterator[None]:
    """Raise if the function steps an optimiser that was made outside it. That one holds the real
    parameters, which get no gradients in a trace, so the plan would silently not learn."""
    thread, ours = threading.get_ident(), set(map(id, state))

    def check(optimizer: Optimizer, *_: Any) -> None:
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if threading.get_ident() == thread and not held & ours:
            raise UsageError(
                "the function steps an optimizer that was made outside it; return the loss, and "
                "pass optimizer=lambda parameters: ... to Plan"
            )

    with register_optimizer_step_pre_hook(check):
        yield
