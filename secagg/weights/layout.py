"""`Layout`: the names, shapes, dtypes and kinds of a model's tensors."""

import enum
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

from secagg._util.binary import Reader, pack, text
from secagg.errors import MismatchError, UsageError
from secagg.weights.dtypes import NAMES, DType, is_float, named

MAX_TENSORS = 2**16
MAX_VALUES = 2**34  # the error bounds' failure probabilities are summed over this many
_MAX_AXES = 32
CONTAINERS = ("mapping", "list", "array")


class Kind(enum.StrEnum):
    """What a tensor is. Its range and its treatment in a robust round follow from this."""

    PARAMETER = "parameter"
    RUNNING_MEAN = "running_mean"
    RUNNING_VAR = "running_var"
    INTEGER = "integer"


# A kind's place here is its code in every stored format, so append only.
_KINDS = (Kind.PARAMETER, Kind.RUNNING_MEAN, Kind.RUNNING_VAR, Kind.INTEGER)


def kind_of(name: str, dtype: DType) -> Kind:
    """Guess from the dtype, and from torch's names for a normalisation layer's buffers."""
    if not is_float(dtype):
        return Kind.INTEGER
    statistics = (Kind.RUNNING_MEAN, Kind.RUNNING_VAR)
    return next((kind for kind in statistics if name.endswith(kind)), Kind.PARAMETER)


@dataclass(frozen=True)
class Tensor:
    """One entry of a layout. `owner` names the tensor with its values: itself, unless tied."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    kind: Kind
    owner: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Span:
    """Tensors laid end to end, as one vector."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = [tensor for tensor in tensors if tensor.size]
        self._starts = [0, *accumulate(tensor.size for tensor in self.tensors)]
        self.size = self._starts[-1]

    def pieces(self, start: int, stop: int) -> Iterator[tuple[Tensor, slice, slice]]:
        """Each tensor that meets [start, stop), with the overlap's place in it and in the range."""
        index = bisect_right(self._starts, start) - 1
        while (first := self._starts[index]) < stop:
            low, high = max(first, start), min(self._starts[index + 1], stop)
            inside = slice(low - first, high - first)
            yield self.tensors[index], inside, slice(low - start, high - start)
            index += 1


def _some(names: Iterable[str]) -> str:
    shown = [repr(name) for name in sorted(names)]
    return ", ".join(shown[:5]) + (f" and {len(shown) - 5} more" if len(shown) > 5 else "")


def require_names(expected: Set[str], found: Set[str], what: str) -> None:
    missing, extra = expected - found, found - expected
    if missing or extra:
        faults = []
        if missing:
            faults.append(f"{_some(missing)} missing from")
        if extra:
            faults.append(f"{_some(extra)} not expected in")
        raise MismatchError(
            f"tensors match by name: {', and '.join(faults)} {what}", tensor=min(missing or extra)
        )


class Layout(Mapping[str, Tensor]):
    """A mapping of name to `Tensor`, in the user's order. Get one from `Weights.layout`.

    Values are stored and sent in the order of their names, so the user's order never matters.
    """

    def __init__(self, tensors: Iterable[Tensor], container: str = "mapping") -> None:
        self._tensors = {tensor.name: tensor for tensor in tensors}
        self.container = container
        for tensor in self.values():
            self._check(tensor)
        self.stored = [t for name, t in sorted(self._tensors.items()) if t.owner == name]
        self.size = sum(tensor.size for tensor in self.stored)
        if not self._tensors:
            raise UsageError("there are no tensors; pass at least one")
        if len(self) > MAX_TENSORS or self.size > MAX_VALUES:
            raise UsageError(
                f"{len(self):,} tensors with {self.size:,} values exceed the limits of "
                f"{MAX_TENSORS:,} and {MAX_VALUES:,}; split the model over several rounds"
            )
        if container == "array" and len(self) != 1:
            raise UsageError("a single array has one tensor")

    def _check(self, tensor: Tensor) -> None:
        if (tensor.kind is Kind.INTEGER) == is_float(tensor.dtype):
            raise UsageError(
                f"tensor {tensor.name!r} is {tensor.dtype} and cannot be of kind '{tensor.kind}'; "
                "convert it first",
                tensor=tensor.name,
            )
        if len(tensor.shape) > _MAX_AXES or math.prod(filter(None, tensor.shape)) > MAX_VALUES:
            raise UsageError(
                f"tensor {tensor.name!r} has too many axes or values", tensor=tensor.name
            )
        owner = self._tensors.get(tensor.owner)
        expected = Tensor(tensor.owner, tensor.shape, tensor.dtype, tensor.kind, tensor.owner)
        if owner != expected:
            raise UsageError(
                f"tensor {tensor.name!r} is tied to {tensor.owner!r} but unlike it",
                tensor=tensor.name,
            )

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<Layout of {len(self):,} tensors, {self.size:,} values>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self.values()), self.container)

    def span(self, *kinds: Kind) -> Span:
        return Span(tensor for tensor in self.stored if tensor.kind in kinds)

    @cached_property
    def parameters(self) -> Span:
        return self.span(Kind.PARAMETER)

    @cached_property
    def buffers(self) -> Span:
        """Running statistics and integers, which need a wide range."""
        return self.span(Kind.RUNNING_MEAN, Kind.RUNNING_VAR, Kind.INTEGER)

    def require(self, other: "Layout", what: str, *aspects: str) -> None:
        """Raise unless `other`, called `what`, has these names and shapes, and these aspects."""
        if other is self:
            return
        require_names(self.keys(), other.keys(), what)
        for name, tensor in self.items():
            for aspect in ("shape", *aspects):
                ours, theirs = getattr(tensor, aspect), getattr(other[name], aspect)
                if ours != theirs:
                    label = "is tied to" if aspect == "owner" else f"has {aspect}"
                    raise MismatchError(
                        f"tensor {name!r} of {what} {label} {theirs}, where {ours} is expected; "
                        "build both from the same model",
                        tensor=name,
                    )

    def to_bytes(self) -> bytes:
        places = {name: place for place, name in enumerate(self)}
        entries = (
            text(t.name)
            + pack("BBI", NAMES.index(t.dtype.name), _KINDS.index(t.kind), places[t.owner])
            + pack(f"B{len(t.shape)}Q", len(t.shape), *t.shape)
            for t in self.values()
        )
        return pack("BI", CONTAINERS.index(self.container), len(self)) + b"".join(entries)

    @classmethod
    def read(cls, reader: Reader) -> Self:
        container, count = reader.choice(CONTAINERS), reader.one("I")
        if count > MAX_TENSORS:
            raise reader.malformed("it has too many tensors")
        entries = []
        for _ in range(count):
            name = reader.text()
            dtype = named(reader.choice(NAMES))
            kind = reader.choice(_KINDS)
            owner, axes = reader.unpack("IB")
            entries.append((name, reader.unpack(f"{axes}Q"), dtype, kind, owner))
        names = [entry[0] for entry in entries]
        if len(set(names)) != count or any(entry[4] >= count for entry in entries):
            raise reader.malformed("a name is repeated, or a tie leads nowhere")
        with reader.checking():
            return cls((Tensor(*entry[:4], names[entry[4]]) for entry in entries), container)
