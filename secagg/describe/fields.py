"""The fields that a model's class declares. Their values are stored in each model instance."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from secagg._util.checks import whole
from secagg.errors import MismatchError, UsageError
from secagg.weights import dtypes
from secagg.weights.dtypes import Array, DType

if TYPE_CHECKING:
    from secagg.describe.model import Model

Shape = Sequence[int | str] | Callable[[Any], Sequence[int] | int]


class Field:
    def __init__(self, description: str) -> None:
        if not isinstance(description, str):
            raise UsageError(f"the first argument of {type(self).__name__} is its description")
        self.description, self.name = description, ""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = self.name or name  # Model refuses a field that is used under a second name


class Dimension(Field):
    """A named size. Assign it, give it a `default`, or let the first observed data set it.

    `infer` is a function that takes the arguments of `Model.observe` and returns the size.
    """

    def __init__(
        self,
        description: str,
        default: int | None = None,
        *,
        infer: Callable[..., int] | None = None,
    ) -> None:
        super().__init__(description)
        self.default = None if default is None else whole("a dimension's default", default, 1)
        self.infer = infer

    def peek(self, model: "Model") -> int | None:
        return model._sizes.get(self.name, self.default)

    def __get__(self, model: "Model | None", owner: type | None = None) -> Any:
        if model is None:
            return self
        if (size := self.peek(model)) is None:
            raise UsageError(
                f"dimension {self.name!r} ({self.description}) is not set; assign it, or pass "
                "some data to observe()"
            )
        return size

    def __set__(self, model: "Model", value: int) -> None:
        size, old = whole(f"dimension {self.name!r}", value, 1), self.peek(model)
        if model._flat is not None and old not in (None, size):
            raise MismatchError(
                f"dimension {self.name!r} is {old} and the arrays are allocated, so it cannot "
                f"become {size}; make a new model"
            )
        model._sizes[self.name] = size


class Stored(Field):
    """An array in the model's buffer. Reading it gives a view, and assigning writes in place."""

    def form(self, model: "Model") -> tuple[tuple[int, ...], DType]:
        raise NotImplementedError

    def __get__(self, model: "Model | None", owner: type | None = None) -> Any:
        return self if model is None else model._allocated().shaped(self.name)

    def __set__(self, model: "Model", value: Any) -> None:
        target = model._allocated().shaped(self.name)
        target[...] = fitted(self.name, value, target, number=True)


def fitted(name: str, value: Any, target: Array, *, number: bool = False) -> Array:
    """Return `value` in the dtype of `target`. It needs the same shape or, with `number`, none."""
    array = dtypes.as_array(name, value)
    if array.shape != target.shape and not (number and array.ndim == 0):
        raise MismatchError(
            f"array {name!r} has shape {target.shape}, and was given shape {array.shape}; "
            "check the dimensions"
        )
    return dtypes.cast(name, array, target.dtype)


class Shaped(Stored):
    def __init__(
        self, description: str, shape: Shape, init: Any = 0, *, dtype: DTypeLike = "float64"
    ) -> None:
        super().__init__(description)
        if not callable(shape) and not isinstance(shape, list | tuple):
            raise UsageError(
                f"the shape of {description!r} must be a tuple of sizes and dimensions' names, or "
                "a function of the model"
            )
        try:
            self.dtype = np.dtype(dtype)
        except TypeError:
            self.dtype = np.dtype(object)
        if self.dtype.name not in dtypes.NAMES or not self.dtype.isnative:
            raise UsageError(f"{description!r} cannot have the dtype {dtype!r}; use a numeric one")
        self.shape, self.init = shape, init

    def form(self, model: "Model") -> tuple[tuple[int, ...], DType]:
        axes = self.shape(model) if callable(self.shape) else self.shape
        sizes = (
            model._dimension(axis, self.name).__get__(model) if isinstance(axis, str) else axis
            for axis in (axes if isinstance(axes, list | tuple) else [axes])
        )
        return tuple(whole(f"each size of array {self.name!r}", n, 0) for n in sizes), self.dtype


class Synapses(Shaped):
    """An array of weights. `shape` lists sizes and dimensions' names, or is a function of the
    model. `init` is a number, an array, or a function that takes the shape and returns one."""


class Biases(Shaped):
    """An array of biases, declared like `Synapses`. It counts among the model's weights."""


class Moment(Shaped):
    """An array of optimiser state, declared like `Synapses`. `get_weights` omits it by default."""


class Gradient(Stored):
    """The gradient of the array named `of`, with its shape and dtype. It starts at zero."""

    def __init__(self, of: str, description: str | None = None) -> None:
        super().__init__(f"Gradient of {of}" if description is None else description)
        self.of = of

    def form(self, model: "Model") -> tuple[tuple[int, ...], DType]:
        paired = getattr(type(model), str(self.of), None)
        if not isinstance(paired, Synapses | Biases):
            raise UsageError(
                f"gradient {self.name!r} is paired with {self.of!r}, which is not one of the "
                "model's Synapses or Biases; correct the name"
            )
        return paired.form(model)


class Data(Field):
    def __init__(self, description: str, shape: Sequence[int | str | None]) -> None:
        super().__init__(description)
        if not isinstance(shape, list | tuple):
            raise UsageError(f"the shape of {description!r} must be a tuple, such as (None, 'n')")
        self.shape = tuple(shape)

    def __get__(self, model: "Model | None", owner: type | None = None) -> Any:
        if model is None:
            return self
        return tuple(
            model._dimension(axis, self.name).__get__(model) if isinstance(axis, str) else axis
            for axis in self.shape
        )

    def match(self, model: "Model", data: Any) -> None:
        """Check the shape of `data`, and set the dimensions that are still unset."""
        found = dtypes.as_array(self.name, data).shape
        fault = f"{self.name!r} ({self.description}) has shape {found}, where"
        if len(found) != len(self.shape):
            raise MismatchError(f"{fault} {self.shape} is declared; reshape the data")
        for axis, size in zip(self.shape, found, strict=True):
            if isinstance(axis, str):
                dimension = model._dimension(axis, self.name)
                if (known := dimension.peek(model)) is None:
                    dimension.__set__(model, size)
                elif known != size:
                    raise MismatchError(f"{fault} dimension {axis!r} is {known}; check the data")
            elif axis not in (None, size):
                raise MismatchError(f"{fault} {self.shape} is declared; check the data")


class Input(Data):
    """The shape of an input. Each axis is a size, a dimension's name, or None for any size, as for
    a batch. On an instance, the field reads as that shape with the dimensions filled in."""


class Output(Data):
    """The shape of an output or of a target, declared like an `Input`."""


class Hook:
    """A function to run at an event. It is a method in a class body, or decorates a class."""

    def __init__(self, event: str, function: Callable[..., Any]) -> None:
        if not callable(function) or isinstance(function, type):
            raise UsageError(f"{event} takes a function: write @{event}(function) above a class")
        self.event, self.function = event, function

    def __get__(self, model: "Model | None", owner: type | None = None) -> Any:
        return self if model is None else lambda *args: self.function(model, *args)
