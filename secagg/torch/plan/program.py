"""`Program`: the interpreter for a plan's checked document and tensors."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secagg.errors import MismatchError, UsageError
from secagg.torch.plan import operations, values
from secagg.weights import layout

Document = dict[str, Any]
BATCH = "batch"  # in a shape, the axis whose size may vary
_MAX_PIECES = 4096  # in one split; each piece costs a Python object, however small it is


class TooLargeError(UsageError):
    pass


def shape_of(entry: Mapping[str, Any], batch: int) -> tuple[int, ...]:
    return tuple(batch if size == BATCH else size for size in entry["shape"])


class Program:
    """A runnable plan. Its values are numbered: first the inputs, then each action's result."""

    def __init__(self, document: Document, tensors: dict[int, Tensor], max_memory: float) -> None:
        self.document, self.tensors, self.max_memory = document, tensors, max_memory
        self.inputs: list[dict[str, Any]] = document["inputs"]
        self.state = {self.inputs[n]["name"]: n for n in self.numbers("state")}
        self.layout = self._layout() if document["state"] else None
        self._rehearsed: set[int] = set()
        last: dict[int, int] = {}
        for place, action in enumerate(document["actions"], len(self.inputs)):
            used = values.references([action["args"], *action["kwargs"].values()], -1)
            last |= dict.fromkeys([place, *used], place)
        kept = set(values.references(document["result"]))
        self._spent = defaultdict(list)  # the values that can be freed after each action
        for number in last.keys() - kept:
            self._spent[last[number]].append(number)

    def numbers(self, *roles: str) -> list[int]:
        return [number for number, entry in enumerate(self.inputs) if entry["role"] in roles]

    def _layout(self) -> layout.Layout:
        tensors = []
        for entry in self.document["state"]:
            held = self.inputs[self.state[entry["owner"]]]
            form = tuple(held["shape"]), np.dtype(held["dtype"]), layout.Kind(entry["kind"])
            tensors.append(layout.Tensor(entry["name"], *form, entry["owner"]))
        return layout.Layout(tensors)

    def blank(self, number: int, batch: int = 0, device: str = "cpu") -> Tensor:
        entry = self.inputs[number]
        dtype = values.DTYPES[entry["dtype"]]
        return torch.zeros(shape_of(entry, batch), dtype=dtype, device=device)

    def bind(self, arguments: tuple[Any, ...]) -> tuple[dict[int, Tensor], int]:
        """Check a call's arguments. Return copies of its tensors, and its batch size."""
        bound: dict[int, Tensor] = {}
        self._match(self.document["arguments"], arguments, "args", bound)
        low, example, high = self.document["batch"]
        batch = None
        for number, tensor in bound.items():
            entry = self.inputs[number]
            if batch is None and entry["shape"][:1] == [BATCH] and tensor.ndim:
                batch = len(tensor)
            shape = shape_of(entry, example if batch is None else batch)
            if (values.short(tensor.dtype), tensor.shape) != (entry["dtype"], shape):
                raise MismatchError(
                    f"{entry['name']} is {values.short(tensor.dtype)} {tuple(tensor.shape)}, where "
                    f"the plan takes {entry['dtype']} {shape}; convert it, or build again"
                )
        if batch is not None and not low <= batch <= (high or batch):
            raise MismatchError(
                f"the plan takes batches of {low} {f'to {high}' if high else 'or more'}, not of "
                f"{batch}; change the batch size, or leave out this batch"
            )
        return bound, example if batch is None else batch

    def _match(self, tree: Any, given: Any, path: str, bound: dict[int, Tensor]) -> None:
        match tree:
            case {"ref": number}:
                if values.is_array(given):
                    bound[number] = values.as_tensor(path, given)
                    return
                expected = "a tensor"
            case list(items) | {"tuple": items}:
                if isinstance(given, list | tuple) and len(given) == len(items):
                    for place, item in enumerate(items):
                        self._match(item, given[place], f"{path}[{place}]", bound)
                    return
                expected = f"a list or tuple of {len(items)}"
            case {"dict": pairs}:
                if isinstance(given, Mapping) and given.keys() == {key for key, _ in pairs}:
                    for key, item in pairs:
                        self._match(item, given[key], f"{path}[{key!r}]", bound)
                    return
                expected = f"a dict with the keys {[key for key, _ in pairs]}"
            case _:
                if not values.is_array(given) and values.encode(given, lambda _: None) == tree:
                    return
                expected = f"{tree!r}, since only tensors can vary"
        raise MismatchError(f"{path} must be {expected}; pass what the plan was built with")

    def rehearse(self, batch: int) -> None:
        """Raise if a step would exceed `max_memory`. This runs on meta tensors, without memory."""
        if batch in self._rehearsed:
            return
        total = 0

        def count(size: int, new: bool = True) -> None:
            nonlocal total
            total += size * new
            if max(total, size) > self.max_memory:
                raise TooLargeError(
                    f"a step on a batch of {batch} allocates over {self.max_memory:,} bytes; use "
                    "a smaller batch, or raise max_memory= if you trust the plan"
                )

        def measure(name: str, result: Any) -> None:
            if name not in operations.ARITHMETIC:
                new = not any(r.alias_info for r in operations.allowed()[name]._schema.returns)
                for item in result if isinstance(result, list | tuple) else [result]:
                    if isinstance(item, Tensor):
                        # An action on numbers alone gives a real tensor, which would allocate.
                        if not item.is_meta:
                            raise UsageError(f"{name} is given no tensor; get a valid plan")
                        count(item.numel() * item.element_size(), new)

        for entry in self.inputs:
            count(math.prod(shape_of(entry, batch)) * values.DTYPES[entry["dtype"]].itemsize)
        self.run({n: self.blank(n, batch, "meta") for n in range(len(self.inputs))}, measure)
        self._rehearsed.add(batch)

    def run(self, inputs: dict[int, Tensor], measure: Any = None) -> Any:
        """Run the actions, which may change `inputs` in place. `measure` makes it a dry run."""
        held: dict[int, Any] = dict(inputs)
        device, fetch = "meta" if measure else "cpu", held.__getitem__
        with torch.no_grad():
            for place, action in enumerate(self.document["actions"], len(self.inputs)):
                name, args = action["op"], values.decode(action["args"], fetch)
                options = {key: values.decode(v, fetch) for key, v in action["kwargs"].items()}
                try:
                    held[place] = _apply(name, args, options | operations.placed(name, device))
                except Exception as error:  # torch's checks raise many kinds
                    reason = str(error).partition("\n")[0][:300] or type(error).__name__
                    raise UsageError(
                        f"action v{place} of the plan, {name}, failed: {reason}; check the data, "
                        "and the plan's listing"
                    ) from error
                if measure:
                    measure(name, held[place])
                for number in self._spent[place]:
                    del held[number]
        return values.decode(self.document["result"], fetch)


def _apply(name: str, args: list[Any], options: dict[str, Any]) -> Any:
    function = operations.allowed()[name]
    if name == "getitem":
        if not isinstance(args[0], list | tuple) or type(args[1]) is not int:
            raise ValueError("it picks from a list of results")
    elif name in operations.ARITHMETIC:
        # Python would also multiply lists, strings and integers of unlimited size.
        if not all(type(x) is float or (type(x) is int and abs(x) < 2**63) for x in args):
            raise ValueError("it takes numbers within 64 bits")
    else:
        _require_safe(name, dict(zip(operations.parameters(name), args, strict=False)) | options)
    return function(*args, **options)


def _require_safe(name: str, given: dict[str, Any]) -> None:
    """Make the checks that torch omits because its own callers never get these wrong."""
    if name in ("aten.unbind.int", "aten.split.Tensor", "aten.unsafe_split.Tensor"):
        length = given["self"].shape[given.get("dim", 0)]
        if length > _MAX_PIECES * given.get("split_size", 1):
            raise ValueError(f"it makes more than {_MAX_PIECES} pieces")
    elif name == "aten.max_pool2d_with_indices_backward.default":
        _require_indices(given["indices"], math.prod(given["self"].shape[-2:]))
    elif name == "aten.embedding_dense_backward.default":
        _require_indices(given["indices"], given["num_weights"])


def _require_indices(indices: Tensor, size: int) -> None:
    if not indices.is_meta and bool(((indices < 0) | (indices >= size)).any()):
        raise ValueError("an index is out of range")
