"""The flat buffer behind plaintext `Weights`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from secagg._util.binary import Bytes, Reader
from secagg.errors import MismatchError, StorageError, UsageError
from secagg.ring.params import Floats
from secagg.weights import dtypes, labels, tree
from secagg.weights.dtypes import RUN, Array, DType
from secagg.weights.layout import Kind, Layout, Span, Tensor, kind_of
from secagg.weights.names import require_printable
from secagg.weights.tree import Tree


def places_of(layout: Layout, working: bool) -> tuple[dict[str, tuple[slice, DType]], int]:
    """Return each stored tensor's byte range and dtype, and the buffer's size. Wider dtypes come
    first, so that every tensor is aligned without padding."""
    held = [(t, dtypes.working(t.dtype) if working else t.dtype) for t in layout.stored]
    places, end = {}, 0
    for tensor, dtype in sorted(held, key=lambda pair: -pair[1].itemsize):
        start, end = end, end + tensor.size * dtype.itemsize
        places[tensor.name] = slice(start, end), dtype
    return places, end


def byte_size(layout: Layout, working: bool = False) -> int:
    return places_of(layout, working)[1]


def _nested(values: Any) -> tuple[dict[str, Any], str]:
    named: dict[str, Any] = {}
    for name, value in tree.leaves(values):
        if name in named:
            raise UsageError(f"two tensors would have the name {name!r}; rename one", tensor=name)
        named[name] = value
    require_printable(named)
    is_list = not isinstance(values, Mapping) and list(named) == list(map(str, range(len(values))))
    return named, "list" if is_list else "mapping"


def _named(values: Any) -> tuple[dict[str, Any], str]:
    if isinstance(values, Mapping):
        require_printable(values)
        return dict(values), "mapping"
    if isinstance(values, list | tuple) and not any(type(v) in (int, float, bool) for v in values):
        return {str(index): value for index, value in enumerate(values)}, "list"
    if hasattr(values, "state_dict"):
        raise UsageError("pass a module's state_dict(), or secagg.torch.get_weights(module)")
    return {"0": values}, "array"


def _owners(named: dict[str, Any]) -> dict[str, str]:
    """Map each name to its owner. Torch tensors are tied if they view the same memory alike."""
    owners, first = {}, dict[object, str]()
    for name, value in sorted(named.items()):
        view: object = name
        if dtypes.is_tensor(value) and value.numel() and str(value.layout) == "torch.strided":
            view = value.device, value.data_ptr(), value.shape, value.stride(), value.dtype
        owners[name] = first.setdefault(view, name)
    return owners


def described(values: Any) -> tuple[Layout, dict[str, Array]]:
    """Return the layout of what `Flat.of` takes, and its arrays, which are not copies."""
    is_nested = tree.is_nested(values)
    named, container = _nested(values) if is_nested else _named(values)
    arrays = {name: dtypes.as_array(name, value) for name, value in named.items()}
    owners, tensors = _owners(named), []
    for name, array in arrays.items():
        kind, axes = kind_of(owners[name], array.dtype), labels.labels_of(named[name])
        tensors.append(Tensor(name, array.shape, array.dtype, kind, owners[name], axes))
    return Layout(tensors, container, Tree.of(values) if is_nested else None), arrays


class Flat:
    """The values of a layout's tensors, in one buffer.

    A `working` buffer holds the result of arithmetic, with integers as float64 and 16-bit floats as
    float32. So a value is rounded only once, when it is read, just as an encrypted one is.
    """

    # For what a `Cipher` has decrypted: each parameter's error bound, before the cast to its dtype.
    noise: Mapping[str, float] = MappingProxyType({})

    def __init__(self, layout: Layout, working: bool = False, buffer: Array | None = None) -> None:
        self.layout = layout
        self.working = working and any(dtypes.working(t.dtype) != t.dtype for t in layout.stored)
        self._places, size = places_of(layout, self.working)
        try:
            self.buffer = np.empty(size, np.uint8) if buffer is None else buffer
        except MemoryError:
            raise StorageError(f"there is no memory for a model of {size:,} bytes") from None

    @classmethod
    def of(cls, values: Any, kinds: Mapping[Any, str] | None = None) -> Self:
        """Copy one array, or a possibly nested mapping or list of arrays, into a new buffer."""
        layout, arrays = described(values)
        flat = cls(layout.with_kinds(kinds))
        for tensor in flat.layout.stored:
            flat.shaped(tensor.name)[...] = arrays[tensor.name]
        return flat

    @classmethod
    def read(
        cls, reader: Reader, layout: Layout, working: bool = False, into: Bytes | None = None
    ) -> Self:
        """The values are copied `into` the start of this memory, which may be the reader's own."""
        values = np.frombuffer(reader.take(byte_size(layout, working)), np.uint8)
        buffer = None if into is None else np.frombuffer(into, np.uint8)[: len(values)]
        flat = cls(layout, working, buffer)
        flat.buffer[:] = values
        for _, values in flat:
            if values.dtype.kind == "b" and values.view(np.uint8).max(initial=0) > 1:
                raise reader.malformed("a boolean is neither 0 nor 1")
        return flat

    def __getitem__(self, name: str) -> Array:
        """Return a one-dimensional view of a tensor, in the dtype that the buffer holds it in."""
        place, dtype = self._places[self.layout[name].owner]
        return self.buffer[place].view(dtype)

    def __iter__(self) -> Iterator[tuple[Tensor, Array]]:
        return ((tensor, self[tensor.name]) for tensor in self.layout.stored)

    def runs(self, name: str) -> Iterator[Array]:
        """Yield a tensor's values in short views, so that work on each needs little memory."""
        values = self[name]
        return (values[at : at + RUN] for at in range(0, len(values), RUN))

    def offset(self, name: str) -> int:
        """Return where a tensor's bytes begin in the buffer."""
        return self._places[self.layout[name].owner][0].start  # type: ignore[no-any-return]

    def shaped(self, name: str) -> Array:
        return self[name].reshape(self.layout[name].shape)

    def is_like(self, other: Self) -> bool:
        return self.working == other.working and self.layout == other.layout

    def copy(self) -> "Flat":
        flat = Flat(self.layout, self.working, self.buffer.copy())
        flat.noise = self.noise
        return flat

    def recycled(self, layout: Layout) -> "Flat":
        """Return a `Flat` to fill. It has this buffer if `layout` has each tensor in its place."""
        is_alike = places_of(layout, working=False)[0] == self._places
        return Flat(layout, buffer=self.buffer if is_alike else None)

    def under(self, layout: Layout) -> "Flat":
        """Return these values under a layout that differs only in names, kinds or labels."""
        if layout is self.layout:
            return self
        old = dict(zip(layout, self.layout, strict=True))
        is_sorted_alike = [self.layout[old[t.name]].owner for t in layout.stored] == [
            t.name for t in self.layout.stored
        ]
        flat = Flat(layout, self.working, self.buffer if is_sorted_alike else None)
        for tensor, values in () if is_sorted_alike else flat:
            values[:] = self[old[tensor.name]]
        flat.noise = {n: self.noise[was] for n, was in old.items() if was in self.noise}
        return flat

    def aligned(self, layout: Layout, what: str, *, leads: bool = False) -> "Flat":
        """Return these values under the names of `layout`, in the order of its pandas labels.

        With `leads`, a tensor that has no labels in `layout` keeps its own order. The result has no
        labels, and shares this buffer if it can. `what` names these values in errors.
        """
        flat = self.under(self.layout.named_like(layout))._without_spare_ties(layout)
        for name, tensor in layout.items():
            is_bare = tensor.labels and name in flat.layout and not flat.layout[name].labels
            if is_bare and not labels.are_alike((), tensor.labels):
                raise labels.refusal(name, f"that are positions out of order, and none in {what}")
        if not (labelled := [tensor for tensor in flat.layout.stored if tensor.labels]):
            return flat
        flat = flat.under(flat.layout.unlabelled()).copy()
        for tensor in labelled:
            name, values = tensor.name, flat.shaped(tensor.name)
            is_there = name in layout and len(layout[name].shape) == values.ndim
            if is_there and (layout[name].labels or not leads):
                ordered = labels.reordered(name, values, tensor.labels, layout[name].labels, what)
                values[...] = ordered
        return flat

    def _without_spare_ties(self, layout: Layout) -> "Flat":
        """Drop tied names that `layout` lacks. A safetensors file keeps only one name of a tie."""
        ours = self.layout
        if len(ours) <= len(layout):
            return self
        owners = {ours[name].owner: name for name in sorted(ours, reverse=True) if name in layout}
        if any(tensor.owner not in owners for tensor in ours.values()):
            return self
        kept = (replace(t, owner=owners[t.owner]) for name, t in ours.items() if name in layout)
        flat = Flat(Layout(kept), self.working)
        for tensor, values in flat:
            values[:] = self[tensor.name]
        return flat

    def settled(self) -> "Flat":
        """Return these values in the layout's own dtypes, in place of the working ones."""
        if not self.working:
            return self
        flat = Flat(self.layout)
        for tensor, values in flat:
            values[:] = dtypes.cast(tensor.name, self[tensor.name], tensor.dtype)
        flat.noise = self.noise
        return flat

    def conform(self, layout: Layout, what: str, *aspects: str) -> None:
        """Raise unless these values match `layout`, and the tensors that it ties are equal here."""
        layout.require(self.layout, what, *aspects)
        for name in self.broken_ties(layout):
            raise MismatchError(
                f"tensors {name!r} and {layout[name].owner!r} are tied, but differ in {what}; "
                "tie them everywhere, or clone one to untie them",
                tensor=name,
            )

    def broken_ties(self, layout: Layout) -> Iterator[str]:
        """Yield each tensor that `layout` ties to another, but whose values differ here."""
        for name, tensor in layout.items():
            apart = self.layout[name].owner != self.layout[tensor.owner].owner
            if apart and not np.array_equal(self[name], self[tensor.owner], equal_nan=True):
                yield name

    def gather(self, span: Span, start: int = 0, stop: int | None = None) -> Floats:
        """Return a copy of the span's values from `start` to `stop`, as float64."""
        stop = span.size if stop is None else stop
        out = np.empty(stop - start)
        for tensor, inside, place in span.pieces(start, stop):
            values = self[tensor.name][inside]
            dtypes.require_exact(tensor.name, values)
            out[place] = values
        return out

    def scatter(self, span: Span, start: int, values: Floats) -> None:
        """Store part of a round's result. Clamp values that noise has pushed out of their range."""
        for tensor, inside, place in span.pieces(start, start + len(values)):
            target, piece = self[tensor.name], values[place]
            low, high = dtypes.limits(target.dtype)
            if not dtypes.is_float(target.dtype):
                piece = dtypes.nearest(piece)
            target[inside] = np.clip(piece, 0 if tensor.kind is Kind.RUNNING_VAR else low, high)


def shared_ties(first: Layout, second: Layout) -> Layout:
    """Return `first` with only the ties that `second` has too."""
    tensors = [t if second[n].owner == t.owner else replace(t, owner=n) for n, t in first.items()]
    return first if tensors == list(first.values()) else first.with_tensors(tensors)
