"""Trace a function into a plan's document, with torch's `make_fx`."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from secagg.errors import SecAggError, UsageError
from secagg.torch.plan import operations, values
from secagg.torch.plan.faithful import require_faithful, works_for
from secagg.torch.plan.program import BATCH, Document, Program
from secagg.torch.plan.step import Step

_DATA_DEPENDENT = (
    symbolic_shapes.GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
_NO_BRANCHES = (
    "the function's control flow or shapes depend on the values in a tensor, as with `if`, item() "
    "or a boolean mask, and a plan is one fixed list of actions; use torch.where, or decide "
    "outside the plan"
)
# Uninitialised memory could carry a site's data into its update, so `empty` becomes `zeros`.
_STAND_INS = {
    "aten.empty.memory_format": "aten.zeros.default",
    "aten.empty_like.default": "aten.zeros_like.default",
    "aten.new_empty.default": "aten.new_zeros.default",
    "aten.lift_fresh_copy.default": "aten.clone.default",
    "sym_float": "float",
}


def trace(step: Step, args: tuple[Any, ...], fixed: bool) -> tuple[Document, dict[int, Tensor]]:
    """Return the document and its tensors. The first axis of the first tensor is the batch."""
    examples: list[Tensor] = []

    def number(value: Any) -> int | None:
        if not values.is_array(value):
            return None
        examples.append(values.as_tensor("an example argument", value))
        return len(examples) - 1

    tree = values.encode(list(args), number)
    size = next((len(tensor) for tensor in examples if tensor.ndim), 0)
    batched = [bool(size) and not fixed and t.shape[:1] == (size,) for t in examples]
    if any(batched):
        # torch treats an axis of size 1 as fixed, so the trace needs two rows.
        program, guards = _trace(step, tree, _rows(examples, batched, max(size, 2)), batched)
        if all(_holds(guard, n) for guard in guards for n in range(2, max(size, 2) + 1)):
            require_faithful(step, program, _rows(examples, batched, max(size, 2)))
            single = works_for(step, program, _rows(examples, batched, 1))
            if single or size > 1:
                program.document["batch"] = [1 if single else 2, size, size if guards else None]
                return program.document, program.tensors
        warnings.warn(
            f"the plan takes only batches of {size}, since the function depends on that size; "
            "write x.shape[0] for len(x) and do not branch on it, or pass fixed_shapes=True",
            stacklevel=3,
        )
    program, _ = _trace(step, tree, examples, [False] * len(examples))
    require_faithful(step, program, examples)
    return program.document, program.tensors


def _rows(examples: list[Tensor], batched: list[bool], count: int) -> list[Tensor]:
    pairs = zip(examples, batched, strict=True)
    return [t[torch.arange(count) % len(t)] if varies else t for t, varies in pairs]


def _holds(guard: Any, batch: int) -> bool:
    return bool(guard.subs(dict.fromkeys(guard.free_symbols, batch)))


def _trace(
    step: Step, tree: Any, examples: list[Tensor], batched: list[bool]
) -> tuple[Program, list[Any]]:
    """Return a program, and the assumptions (guards) that torch made about the batch size."""
    shapes = symbolic_shapes.ShapeEnv(
        allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
    )
    mode = fake_tensor.FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)

    def fake(tensor: Tensor, varies: bool = False) -> Tensor:
        axes = [symbolic_shapes.DimDynamic.STATIC] * tensor.ndim
        if varies:
            axes[0] = symbolic_shapes.DimDynamic.DUCK  # axes of equal size share one symbol
        context: Any = symbolic_shapes.StatelessSymbolicContext(dynamic_sizes=axes)
        return mode.from_tensor(tensor, symbolic_context=context)

    outputs: list[Any] = []
    results = []

    def number(value: Any) -> int | None:
        if not isinstance(value, Tensor | torch.SymInt | torch.SymFloat):
            return None
        outputs.append(value)
        return len(outputs) - 1

    def flat(arguments: list[Tensor], state: list[Tensor], moments: list[Tensor]) -> list[Any]:
        result = step(values.decode(tree, arguments.__getitem__), state, moments)
        results.append(values.encode(result, number))
        return outputs

    fakes = (
        list(map(fake, examples, batched)),
        [fake(tensor) for tensor in step.state.values()],
        [fake(tensor) for tensor in step.moments.values()],
    )
    # Disable the convolution backends that torch picks by batch size, which would fix that size.
    # Attention is traced as matrix products, not as one device's fused kernel.
    backends: Any = torch.backends
    try:
        with backends.nnpack.flags(enabled=False), _without_mkldnn(), sdpa_kernel(SDPBackend.MATH):
            module = make_fx(flat, tracing_mode="symbolic")(*fakes)
    except _DATA_DEPENDENT as error:
        raise UsageError(_NO_BRANCHES) from error
    except SecAggError:
        raise
    except Exception as error:
        hint = "" if step.autograd else "; for a backward pass, pass trace_autograd=True"
        raise UsageError(
            f"tracing the function raised {type(error).__name__}: {error}{hint}"
        ) from error
    _require_untrained(module)
    paths = list(_paths(tree, "args"))
    inputs = [
        *(_entry("argument", *entry) for entry in zip(paths, examples, batched, strict=True)),
        *(_entry("state", name, tensor) for name, tensor in step.state.items()),
        *(_entry("moment", ":".join(key), tensor) for key, tensor in step.moments.items()),
    ]
    tensors = dict(enumerate(step.state.values(), len(examples)))
    actions, result = _convert(module, results[0], inputs, tensors)
    state = [
        {"name": name, "kind": str(tensor.kind), "owner": tensor.owner}
        for name, tensor in (step.layout or {}).items()
    ]
    document = {"batch": [1, 1, 1], "inputs": inputs, "state": state, "arguments": tree}
    document |= {"actions": actions, "result": result}
    return Program(document, tensors, math.inf), [guard.expr for guard in shapes.guards]


def _require_untrained(module: fx.GraphModule) -> None:
    constants = [getattr(module, n.target) for n in module.graph.nodes if n.op == "get_attr"]
    trained = [c for c in constants if getattr(c, "is_leaf", False) and fake_tensor.is_fake(c.grad)]
    for constant in trained:
        constant.grad = None  # tracing left a fake gradient on the user's tensor
    if trained:
        raise UsageError("the function trains a tensor outside its state; add it to state=")


@contextmanager
def _without_mkldnn() -> Iterator[None]:
    backend: Any = torch.backends.mkldnn
    before, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = before


def _paths(tree: Any, path: str) -> Iterator[str]:
    match tree:
        case {"ref": _}:
            yield path
        case list(items) | {"tuple": items}:
            for place, item in enumerate(items):
                yield from _paths(item, f"{path}[{place}]")
        case {"dict": pairs}:
            for key, item in pairs:
                yield from _paths(item, f"{path}[{key!r}]")


def _entry(role: str, name: str, tensor: Tensor, varies: bool = False) -> dict[str, Any]:
    shape = [BATCH, *tensor.shape[1:]] if varies else list(tensor.shape)
    return {"role": role, "name": name, "dtype": values.short(tensor.dtype), "shape": shape}


def _convert(
    module: fx.GraphModule, result: Any, inputs: list[dict[str, Any]], tensors: dict[int, Tensor]
) -> tuple[list[dict[str, Any]], Any]:
    """Return the graph's actions and result, and add its constants to `inputs` and `tensors`."""
    nodes = list(module.graph.nodes)
    numbers = {node: n for n, node in enumerate(n for n in nodes if n.op == "placeholder")}
    constants: dict[str, int] = {}
    for node in (node for node in nodes if node.op == "get_attr"):
        if node.target not in constants:
            constant = getattr(module, node.target)
            name = f"constant {len(constants)}"
            constants[node.target] = len(inputs)
            tensors[len(inputs)] = values.as_tensor(name, constant)
            inputs.append(_entry("constant", name, constant))
        numbers[node] = constants[node.target]

    def encoded(value: Any) -> Any:
        return values.encode(value, lambda v: numbers[v] if isinstance(v, fx.Node) else None)

    actions: list[dict[str, Any]] = []
    for node in (node for node in nodes if node.op == "call_function"):
        is_aten = isinstance(node.target, torch._ops.OpOverload)
        traced = str(node.target) if is_aten else node.target.__name__
        if traced.startswith("profiler."):  # an optimiser labels its step for the profiler
            continue
        if (name := _STAND_INS.get(traced, traced)) not in operations.allowed():
            raise UsageError(
                f"the function uses {name}, which is not among a plan's allowed operations; "
                "write the step without it"
            )
        known = set(operations.parameters(name)) - operations.PLACEMENT
        options = {key: encoded(value) for key, value in node.kwargs.items() if key in known}
        numbers[node] = len(inputs) + len(actions)
        actions.append({"op": name, "args": encoded(list(node.args)), "kwargs": options})
    return actions, encoded(values.decode(result, nodes[-1].args[0].__getitem__))
