"""`Weights`, and the `Payload` that carries them between parties."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from secagg import segments as segment_layer
from secagg._util.binary import Bytes
from secagg._util.checks import flag, whole
from secagg.ckks.stock import StockVector
from secagg.errors import UsageError
from secagg.weights import dtypes, formats, labels, sealed
from secagg.weights.dtypes import Array
from secagg.weights.flat import Flat, shared_ties
from secagg.weights.formats import Store
from secagg.weights.layout import Kind, Layout, Tensor, kind_of
from secagg.weights.sealed import AnyCipher


def _scalar(value: Any) -> float:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, Real) or not math.isfinite(value):
        found = value if isinstance(value, Real) else type(value).__name__
        raise UsageError(
            f"Weights are scaled by a finite number, not by {found}; see binary_op for the rest"
        )
    return float(value)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


class Weights(Mapping[str, Array]):
    """Named tensors in one flat buffer, either plaintext or encrypted.

    `values` is one array or tensor, or a mapping or list of them, which may be nested. It is
    copied. Each tensor's `Kind` is guessed from its name and dtype. `kinds` overrides that guess,
    by the tensor's name or by its index in a list.
    """

    __array_ufunc__ = None  # makes NumPy leave `scalar * weights` to __rmul__
    # Digests of the frozen tensors that a module's other ones were trained on. No format has them.
    _fingerprints: Mapping[str, str] = MappingProxyType({})

    def __init__(self, values: Any, *, kinds: Mapping[Any, str] | None = None) -> None:
        self._store: Store
        if isinstance(values, Weights):
            flat = values._flat() if kinds is None else values._flat().settled()
            self._store = flat.copy().under(values.layout.with_kinds(kinds))
        else:
            self._store = Flat.of(values, kinds)
        self._layout = self._store.layout

    @classmethod
    def _over(cls, layout: Layout, store: Store) -> Self:
        weights = cls.__new__(cls)
        weights._layout, weights._store = layout, store
        return weights

    def _flat(self) -> Flat:
        if not isinstance(self._store, Flat):
            raise UsageError("these Weights are encrypted; call decrypted(cipher) first")
        return self._store

    def _result(self, layout: Layout, store: Store, inplace: bool) -> Self:
        """Return or store a finished result. An earlier error has left the operand unchanged."""
        if not flag("inplace", inplace):
            return self._over(layout, store)
        ours = self._store
        if isinstance(ours, Flat) and isinstance(store, Flat) and ours.is_like(store):
            ours.buffer[:], ours.noise = store.buffer, store.noise
        else:
            self._layout, self._store = layout, store
        return self

    @property
    def layout(self) -> Layout:
        """The tensors' names, shapes, dtypes and kinds."""
        return self._layout

    @property
    def is_encrypted(self) -> bool:
        """Whether the tensors are encrypted. They can then be added and scaled, but not read."""
        return not isinstance(self._store, Flat)

    def __getitem__(self, name: str | int) -> Array:
        """Return a view of the tensor, or a read-only copy if it must be rounded to be read."""
        if isinstance(name, int) and self._layout.container != "mapping":
            name = list(self._layout)[name]
        tensor = self._layout[str(name)]
        held = self._flat().shaped(tensor.name)
        if held.dtype == tensor.dtype:
            return held
        return _read_only(dtypes.cast(tensor.name, held, tensor.dtype))

    def __contains__(self, name: object) -> bool:
        return name in self._layout

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout)

    def __len__(self) -> int:
        return len(self._layout)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Weights):
            return NotImplemented
        if self.keys() != other.keys() or self.is_encrypted != other.is_encrypted:
            return False
        if not isinstance(self._store, Flat) and not isinstance(other._store, Flat):
            return self._layout == other._layout and self._store.chunks() == other._store.chunks()
        return all(
            self[name].dtype == other[name].dtype and np.array_equal(self[name], other[name])
            for name in self
        )

    def __repr__(self) -> str:
        state = "plain" if isinstance(self._store, Flat) else f"key {self._store.key_id.hex()[:8]}"
        return f"<Weights: {len(self):,} tensors, {self._layout.size:,} values, {state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._store, StockVector):
            raise UsageError("TenSEAL's vectors cannot be pickled; use for_remote()")
        cipher = None if isinstance(self._store, Flat) else self._store.cipher
        axes = {name: tensor.labels for name, tensor in self._layout.items() if tensor.labels}
        return _restore, (b"".join(formats.to_chunks(self._layout, self._store, 1)), cipher, axes)

    def __deepcopy__(self, memo: object = None) -> Self:
        store = self._store  # encrypted vectors never change, so they are shared
        return self._over(self._layout, store.copy() if isinstance(store, Flat) else store)

    __copy__ = __deepcopy__

    def unboxed(self) -> Any:
        """Return copies of the arrays, in the dicts or lists that they were given in."""
        arrays = {name: np.array(values) for name, values in self.items()}
        if self._layout.tree is not None:
            return self._layout.tree.filled(iter(arrays.values()))
        if self._layout.container == "mapping":
            return arrays
        listed = list(arrays.values())
        return listed if self._layout.container == "list" else listed[0]

    def map_values(self, function: Callable[[Array], Any], *, inplace: bool = False) -> Self:
        """Return `function` applied to a copy of each tensor. It may change shapes and dtypes."""
        return self._mapped(self._layout, lambda name: function(self[name].copy()), inplace)

    def binary_op(
        self, other: Any, function: Callable[[Array, Array], Any], *, inplace: bool = False
    ) -> Self:
        """Return `function` applied to copies of each pair of tensors that share a name."""
        other = weights_over(as_weights(other)._flat().aligned(self._layout, "the other operand"))
        self._layout.require(other.layout, "the other operand")
        layout = shared_ties(self._layout, other.layout)
        return self._mapped(
            layout, lambda name: function(self[name].copy(), other[name].copy()), inplace
        )

    def _mapped(self, layout: Layout, compute: Callable[[str], Any], inplace: bool) -> Self:
        arrays = {t.name: dtypes.as_array(t.name, compute(t.name)) for t in layout.stored}

        def changed(tensor: Tensor) -> Tensor:
            array = arrays[tensor.owner]
            kept = dtypes.is_float(array.dtype) and tensor.kind is not Kind.INTEGER
            kind = tensor.kind if kept else kind_of(tensor.owner, array.dtype)
            axes = tensor.labels if array.shape == tensor.shape else ()
            return replace(tensor, shape=array.shape, dtype=array.dtype, kind=kind, labels=axes)

        flat = Flat(layout.with_tensors(map(changed, layout.values())))
        for name, array in arrays.items():
            flat.shaped(name)[...] = array
        return self._result(flat.layout, flat, inplace)

    def _linear(self, layout: Layout, function: Callable[..., Array], *others: Flat) -> Flat:
        out = Flat(layout, working=True)
        for tensor, target in out:
            operands = [flat[tensor.name] for flat in (self._flat(), *others)]
            for operand in operands:
                dtypes.require_exact(tensor.name, operand)
            target[:] = function(*(x.astype(target.dtype, copy=False) for x in operands))
        return out

    def axpy(self, a: float, x: Any, *, inplace: bool = False) -> Self:
        """Return self + a·x. If either operand is encrypted, so is the result."""
        if isinstance(x, Real):
            raise UsageError("Weights are added to Weights; to add a number, use map_values")
        a, x = _scalar(a), as_weights(x)
        ours, theirs = self._store, x._store
        if isinstance(ours, Flat) and isinstance(theirs, Flat):
            theirs = theirs.aligned(self._layout, "the other operand")
            self._layout.require(theirs.layout, "the other operand", "dtype")
            layout = shared_ties(self._layout, theirs.layout)
            total = self._linear(layout, lambda u, v: u + a * v, theirs)
            return self._result(layout, total, inplace)
        layout = self._layout
        if isinstance(ours, Flat):
            assert not isinstance(theirs, Flat)
            layout, ours = x.layout, sealed.addend(ours, x.layout, theirs)
        elif isinstance(theirs, Flat):
            theirs = sealed.addend(theirs, layout, ours)
        else:
            sealed.require_addable(layout, x.layout)
            sealed.require_key(theirs, ours.key_id)
        return self._result(layout, ours.plus(theirs.scaled(a)), inplace)

    def _scaled(self, scalar: Any, *, divide: bool = False, inplace: bool = False) -> Self:
        c = _scalar(scalar)
        if divide and c == 0:
            raise UsageError("Weights cannot be divided by zero")
        store: Store
        if isinstance(self._store, Flat):
            store = self._linear(self._layout, lambda u: u / c if divide else u * c)
        else:
            store = self._store.scaled(1 / c if divide else c)
        return self._result(self._layout, store, inplace)

    def __add__(self, other: Any) -> Self:
        return self.axpy(1, other)

    def __radd__(self, other: Any) -> Self:
        return self.__copy__() if isinstance(other, int) and other == 0 else self + other  # sum()

    def __iadd__(self, other: Any) -> Self:
        return self.axpy(1, other, inplace=True)

    def __sub__(self, other: Any) -> Self:
        return self.axpy(-1, other)

    def __isub__(self, other: Any) -> Self:
        return self.axpy(-1, other, inplace=True)

    def __neg__(self) -> Self:
        return self._scaled(-1)

    def __mul__(self, scalar: float) -> Self:
        return self._scaled(scalar)

    __rmul__ = __mul__

    def __imul__(self, scalar: float) -> Self:
        return self._scaled(scalar, inplace=True)

    def __truediv__(self, scalar: float) -> Self:
        return self._scaled(scalar, divide=True)

    def __itruediv__(self, scalar: float) -> Self:
        return self._scaled(scalar, divide=True, inplace=True)

    def encrypted(self, cipher: AnyCipher, *, inplace: bool = False) -> Self:
        """Return these values encrypted under the cipher's key."""
        if not isinstance(self._store, Flat):
            raise UsageError("these Weights are encrypted already")
        return self._result(self._layout, sealed.encrypt(self._store, cipher), inplace)

    def decrypted(self, cipher: AnyCipher, *, inplace: bool = False) -> Self:
        """Return these values decrypted. The cipher must hold their secret key."""
        if isinstance(self._store, Flat):
            raise UsageError("these Weights are not encrypted")
        flat = sealed.decrypt(self._store, self._layout, cipher)
        return self._result(self._layout, flat, inplace)

    def for_remote(self) -> "Payload":
        """Return a snapshot to send, as a `Payload`. It is encrypted only if these Weights are."""
        return Payload(self.__copy__())


def _restore(data: bytes, cipher: Any = None, axes: Mapping[str, Any] | None = None) -> Weights:
    layout, store, _ = formats.from_bytes(data, cipher)
    if axes:
        layout = layout.with_tensors(replace(t, labels=axes.get(n, ())) for n, t in layout.items())
        store = store.under(layout) if isinstance(store, Flat) else store
    return Weights._over(layout, store)


def as_weights(values: Any) -> Weights:
    return values if isinstance(values, Weights) else Weights(values)


def flat_of(values: Any, what: str) -> Flat:
    """Return plaintext values in their own dtypes, without copying `Weights` if possible."""
    weights = as_weights(values)
    if weights.is_encrypted:
        raise UsageError(f"{what} is encrypted; pass it decrypted, as a round has a key of its own")
    return weights._flat().settled()


def conformed(values: Any, layout: Layout, what: str, *aspects: str, leads: bool = False) -> Flat:
    """Return `flat_of(values)` aligned with `layout`. Raise if the two do not match."""
    flat = flat_of(values, what).aligned(layout, what, leads=leads)
    flat.conform(layout, what, *aspects)
    return flat


def fingerprints_of(values: Any) -> Mapping[str, str]:
    return values._fingerprints if isinstance(values, Weights) else {}


def weights_over(flat: Flat) -> Weights:
    """Return `Weights` that share this buffer."""
    return Weights._over(flat.layout, flat)


class Payload:
    """Weights or gradients to send, with the number of samples behind them (their *degree*)."""

    def __init__(self, weights: Weights, degree: int = 1) -> None:
        self.weights = weights
        self._degree = whole("a degree", degree, 1, 2**64 - 1, option="degree")

    def with_degree(self, degree: int) -> Self:
        """Return a payload of the same Weights with this sample count."""
        return type(self)(self.weights, degree)

    def get_degree(self) -> int:
        """Return the sample count."""
        return self._degree

    def to_bytes(self) -> bytes:
        """Return the whole payload as one byte string."""
        return b"".join(self._chunks())

    def _chunks(self) -> list[Bytes]:
        for name, tensor in self.weights.layout.items():
            if not labels.are_alike(tensor.labels, ()):
                raise labels.refusal(name, "that a payload does not carry")
        return formats.to_chunks(self.weights.layout, self.weights._store, self._degree)

    @classmethod
    def from_bytes(cls, data: bytes, *, cipher: AnyCipher | None = None) -> Self:
        """Read a payload. With `cipher`, raise unless it is encrypted under that key."""
        layout, store, degree = formats.from_bytes(data, cipher)
        return cls(Weights._over(layout, store), degree)

    def to_segments(self, max_size: int = segment_layer.DEFAULT_SIZE) -> list[bytes]:
        """Return the payload as byte strings of at most `max_size` bytes each."""
        return list(segment_layer.split_joined(self._chunks(), max_size))

    @classmethod
    def from_segments(cls, segments: Iterable[Bytes], *, cipher: AnyCipher | None = None) -> Self:
        """Read a payload from its segments, which may come in any order and more than once."""
        return cls.from_bytes(segment_layer.join(segments), cipher=cipher)

    def __repr__(self) -> str:
        return f"<Payload of degree {self._degree}: {self.weights!r}>"


def segments_of(weights: Weights) -> Iterator[bytes]:
    """Return a payload's segments one at a time. The weights must not change meanwhile."""
    return segment_layer.split_joined(Payload(weights)._chunks())


def from_segments(segments: Iterable[Bytes]) -> Weights:
    """Read what `segments_of` has made, in no more memory than the values take."""
    layout, store, _ = formats.from_bytes(segment_layer.join_in_order(segments), None, reuses=True)
    return Weights._over(layout, store)
