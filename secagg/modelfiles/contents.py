"""What the formats share: a file's contents as a reader finds them, and a tensor to be written.

Values pass between a file and the model's buffer in small pieces, so no copy of a tensor is made.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from secagg.weights import dtypes
from secagg.weights.dtypes import Array, DType
from secagg.weights.layout import Tensor, kind_of
from secagg.weights.names import require_printable

_PIECE = 2**18  # values


@dataclass(frozen=True)
class Contents:
    """The tensors of one file. `copy_into` reads their values into arrays by name, only once."""

    tensors: Mapping[str, Tensor]
    copy_into: Callable[[Mapping[str, Array]], None]


@dataclass(frozen=True, eq=False)
class Entry:
    """A tensor's values, and the dtype to write them in. Tied names share one entry."""

    values: Array
    dtype: DType

    @property
    def nbytes(self) -> int:
        return self.values.size * self.dtype.itemsize

    def pieces(self, name: str) -> Iterator[Array]:
        """Yield the values in order and in `dtype`. `name` is for the error if one does not fit."""
        values = self.values.reshape(-1)
        for place in slices(values.size):
            yield dtypes.cast(name, values[place], self.dtype)


def described(name: str, shape: tuple[int, ...], dtype: DType, owner: str | None = None) -> Tensor:
    require_printable([name])
    owner = name if owner is None else owner
    return Tensor(name, shape, dtype, kind_of(owner, dtype), owner)


def slices(size: int) -> Iterator[slice]:
    return (slice(start, min(start + _PIECE, size)) for start in range(0, size, _PIECE))
