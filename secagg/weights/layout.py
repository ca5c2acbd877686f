"""`Layout`: the names, shapes, dtypes and kinds of a model's tensors."""

import enum
import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from numbers import Integral
from typing import Any, Self, TypeVar

from secagg._util.binary import Reader, pack, text
from secagg._util.checks import shown
from secagg.errors import MismatchError, UsageError
from secagg.weights.dtypes import NAMES, DType, is_float, named
from secagg.weights.labels import Labels
from secagg.weights.names import counterparts, require_no_odd_names, some
from secagg.weights.tree import Tree, by_name

MAX_TENSORS = 2**16
MAX_VALUES = 2**34  # the error bounds' failure probabilities assume at most this many values
_MAX_AXES = 32
CONTAINERS = ("mapping", "list", "array")
T = TypeVar("T")


class Kind(enum.StrEnum):
    """What a tensor holds. This decides its range, and how a robust round treats it."""

    PARAMETER = "parameter"
    RUNNING_MEAN = "running_mean"
    RUNNING_VAR = "running_var"
    INTEGER = "integer"


# Every stored format encodes a kind as its index here, so only append.
_KINDS = (Kind.PARAMETER, Kind.RUNNING_MEAN, Kind.RUNNING_VAR, Kind.INTEGER)


def as_kinds(kinds: object) -> dict[Any, Kind] | None:
    if kinds is None:
        return None
    expected = f"must map a tensor's name, or its index in a list, to one of {', '.join(Kind)}"
    if not isinstance(kinds, Mapping):
        raise UsageError(f"kinds {expected}", option="kinds")
    for name, kind in (kinds := by_name("kinds", kinds.items())).items():
        if not isinstance(kind, str) or kind not in list(Kind):
            cause = f"kinds has {shown(name)}: {shown(kind)}, and {expected}"
            raise UsageError(cause, option="kinds", tensor=str(name))
    return {name: Kind(kind) for name, kind in kinds.items()}


def kind_of(name: str, dtype: DType) -> Kind:
    """Guess a tensor's kind from its dtype, and from torch's names for running statistics."""
    if not is_float(dtype):
        return Kind.INTEGER
    statistics = (Kind.RUNNING_MEAN, Kind.RUNNING_VAR)
    return next((kind for kind in statistics if name.endswith(kind)), Kind.PARAMETER)


def kind_remedies(name: str, layout: "Layout") -> list[str]:
    """Return a remedy if an out-of-range parameter's name suggests that it is a statistic."""
    if layout.container == "array" or not re.search(r"^(arr_)?\d+$|var|mean", name.lower()):
        return []
    return ["mark it as running_mean or running_var with {kinds} if it is such a statistic"]


def unlike(name: str, what: str, aspect: str, found: object, wanted: object) -> MismatchError:
    """Return the error for a tensor of `what` whose shape, dtype, kind or owner is wrong."""
    label = "is tied to" if aspect == "owner" else f"has {aspect}"
    kinds = ["give both the same {kinds}"] if aspect == "kind" else []
    cause = f"tensor {name!r} of {what} {label} {found}, where {wanted} is expected"
    error = MismatchError(cause, tensor=name, remedies=["build both from the same model", *kinds])
    error.aspect = aspect
    return error


@dataclass(frozen=True)
class Tensor:
    """One entry of a layout. Tied tensors share their values, which are stored under `owner`."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    kind: Kind
    owner: str
    labels: Labels = field(default=(), compare=False, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Span:
    """Several tensors laid end to end, and indexed as one vector."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = [tensor for tensor in tensors if tensor.size]
        self._starts = [0, *accumulate(tensor.size for tensor in self.tensors)]
        self.size = self._starts[-1]

    def pieces(self, start: int, stop: int) -> Iterator[tuple[Tensor, slice, slice]]:
        """Yield each tensor that overlaps [start, stop), with the overlap's slice of each."""
        index = bisect_right(self._starts, start) - 1
        while (first := self._starts[index]) < stop:
            low, high = max(first, start), min(self._starts[index + 1], stop)
            inside = slice(low - first, high - first)
            yield self.tensors[index], inside, slice(low - start, high - start)
            index += 1


class Layout(Mapping[str, Tensor]):
    """The name, shape, dtype and kind of each tensor of a model. Get one from `Weights.layout`.

    It maps names to entries in the user's order. That order never affects a result, because values
    are stored and sent sorted by name.
    """

    def __init__(
        self, tensors: Iterable[Tensor], container: str = "mapping", tree: Tree | None = None
    ) -> None:
        self._tensors = {tensor.name: tensor for tensor in tensors}
        self.container = container
        self.tree = tree  # how a nested model was nested; a round's messages leave it out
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
        if tree is not None and len(tree) != len(self):
            raise UsageError("the nesting and the layout have different numbers of tensors")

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
                f"tensor {tensor.name!r} is tied to {tensor.owner!r}, whose entry does not match",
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
        return type(self), (list(self.values()), self.container, self.tree)

    def with_tensors(self, tensors: Iterable[Tensor]) -> Self:
        """Return a layout with the same container and nesting, and these tensors."""
        return type(self)(tensors, self.container, self.tree)

    def owners(self, given: Mapping[Any, T], option: str) -> dict[str, T]:
        """Resolve an option that is given by tensor name or list index to the tensors' owners.

        The index 3 means the name "3", not a position in this layout. The aggregator chooses the
        layout's order, and could otherwise make a client mark the wrong tensor.
        """

        def spelt(key: Any) -> str:
            return str(int(key) + len(self) * (int(key) < 0) if isinstance(key, Integral) else key)

        names, by_owner = counterparts(set(map(spelt, given)), self), dict[str, T]()
        for key, value in given.items():
            if (name := names.get(spelt(key))) is None:
                raise UsageError(
                    f"{option} has {shown(key)}, and the model has no such tensor; it has "
                    f"{some(self)}",
                    option=option,
                    tensor=str(key),
                )
            if by_owner.setdefault(self[name].owner, value) != value:
                cause = f"{option} has two values for tensor {name!r}, or one that it is tied to"
                raise UsageError(cause, option=option, tensor=name)
        return by_owner

    def with_kinds(self, kinds: Mapping[Any, str] | None) -> Self:
        if not (checked := as_kinds(kinds)):
            return self
        given = self.owners(checked, "kinds")
        return self.with_tensors(replace(t, kind=given.get(t.owner, t.kind)) for t in self.values())

    @property
    def marked(self) -> dict[str, Kind]:
        """The kinds that differ from what the tensors' names and dtypes suggest."""
        return {t.name: t.kind for t in self.stored if t.kind != kind_of(t.name, t.dtype)}

    def unmarked(self) -> Self:
        return self.with_kinds({name: kind_of(name, self[name].dtype) for name in self.marked})

    def named_like(self, other: "Layout") -> Self:
        """Return this layout with the names that `other` has for the same tensors."""
        if other is self or self.keys() == other.keys():
            return self
        new = counterparts(self, other)
        if not new or len({new.get(name, name) for name in self}) < len(self):
            return self
        owners: dict[str, str] = {}  # among tied tensors, the first in sorted order is the owner
        for name, old in sorted((new.get(name, name), name) for name in self):
            owners.setdefault(self[old].owner, name)
        return self.with_tensors(
            replace(t, name=new.get(t.name, t.name), owner=owners[t.owner]) for t in self.values()
        )

    def unlabelled(self) -> Self:
        if not any(tensor.labels for tensor in self.values()):
            return self
        return self.with_tensors(replace(tensor, labels=()) for tensor in self.values())

    def like(self, own: "Layout") -> Self:
        """Return this layout with the nesting and labels of `own`, which messages do not carry."""
        own = own.named_like(self)
        if own.keys() != self.keys() or not (own.tree or any(t.labels for t in own.values())):
            return self
        model = self if own.tree is None else own
        tensors = (replace(self[n], labels=own[n].labels or self[n].labels) for n in model)
        return type(self)(tensors, model.container, model.tree)

    def arranged_as(self, own: "Layout") -> Self:
        """Return this layout `like` a party's own, and in its order.

        A peer chooses a message's order, and could otherwise make a position mean another tensor.
        """
        layout, own = self.like(own), own.named_like(self)
        if layout.tree or own.keys() != self.keys():
            return layout
        return type(self)((layout[name] for name in own), own.container)

    def span(self, *kinds: Kind) -> Span:
        return Span(tensor for tensor in self.stored if tensor.kind in kinds)

    @cached_property
    def parameters(self) -> Span:
        return self.span(Kind.PARAMETER)

    @cached_property
    def buffers(self) -> Span:
        """The running statistics and the integers, which need a wider range than parameters."""
        return self.span(Kind.RUNNING_MEAN, Kind.RUNNING_VAR, Kind.INTEGER)

    def require(self, other: "Layout", what: str, *aspects: str) -> None:
        """Raise unless `other` has the same names, shapes and `aspects`. `what` names it."""
        if other is self:
            return
        require_no_odd_names(self.keys() - other.keys(), other.keys() - self.keys(), what)
        for name, tensor in self.items():
            for aspect in ("shape", *aspects):
                ours, theirs = getattr(tensor, aspect), getattr(other[name], aspect)
                if ours != theirs:
                    raise unlike(name, what, aspect, theirs, ours)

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
            raise reader.malformed("a name is repeated, or a tie names no tensor")
        with reader.checking():
            return cls((Tensor(*entry[:4], names[entry[4]]) for entry in entries), container)
