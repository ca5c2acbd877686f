"""`Model`: the base class for a model whose state is declared in fields."""

from collections.abc import Mapping
from typing import Any, Self, TypeVar

from secagg._util.checks import flag
from secagg.describe.fields import (
    Biases,
    Data,
    Dimension,
    Field,
    Gradient,
    Hook,
    Input,
    Moment,
    Output,
    Shaped,
    Stored,
    Synapses,
    fitted,
)
from secagg.errors import UsageError
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout, Tensor, kind_of
from secagg.weights.names import matched
from secagg.weights.weights import Weights

T = TypeVar("T")


class Model:
    """Subclass this and declare the state as class attributes. Keywords set dimensions.

    The first use of any array allocates all of them in one buffer, and fixes the dimensions.
    """

    _sizes: dict[str, int]
    _flat: Flat | None = None

    def __new__(cls, *args: Any, **options: Any) -> Self:
        model = super().__new__(cls)
        model._sizes = {}  # not in __init__, so that a subclass may set dimensions before that
        return model

    def __init__(self, **dimensions: int) -> None:
        for name, size in dimensions.items():
            self._dimension(name, type(self).__name__).__set__(self, size)
        self._run("on_init")

    @classmethod
    def _declared(cls, kind: type[T]) -> dict[str, T]:
        """Return the members of this type, base classes' first. A subclass overrides by name."""
        members = {name: item for base in cls.__mro__[::-1] for name, item in vars(base).items()}
        for name, item in members.items():
            if isinstance(item, Field) and (item.name != name or hasattr(Model, name)):
                raise UsageError(
                    f"{cls.__name__} cannot declare {name!r}: give each field one name of its "
                    "own, in the class body or with attributes()"
                )
        return {name: item for name, item in members.items() if isinstance(item, kind)}

    def _dimension(self, name: str, user: str) -> Dimension:
        found = getattr(type(self), name, None)
        if not isinstance(found, Dimension):
            known = ", ".join(self._declared(Dimension)) or "none"
            raise UsageError(
                f"{user!r} is given {name!r}, which is not a dimension; the dimensions are: {known}"
            )
        return found

    def _run(self, event: str, *data: Any) -> None:
        for hook in self._declared(Hook).values():
            if hook.event == event:
                hook.function(self, *data)

    def _allocated(self) -> Flat:
        if self._flat is None:
            fields, tensors = self._declared(Stored), []
            for name, field in fields.items():
                shape, dtype = field.form(self)
                tensors.append(Tensor(name, shape, dtype, kind_of(name, dtype), name))
            flat = Flat(Layout(tensors))
            flat.buffer[:] = 0
            for name, field in self._declared(Shaped).items():
                target = flat.shaped(name)
                value = field.init(target.shape) if callable(field.init) else field.init
                target[...] = fitted(name, value, target, number=True)
            self._flat = flat
        return self._flat

    def observe(self, *data: Any) -> None:
        """Check the shapes of `data` against the inputs and then the outputs, in declared order.

        Dimensions that are still unset take their sizes from the data. Then `on_data` hooks run.
        """
        shapes: list[Data] = [*self._declared(Input).values(), *self._declared(Output).values()]
        if shapes and len(data) > len(shapes):
            names = ", ".join(shape.name for shape in shapes)
            raise UsageError(f"got {len(data)} arrays for {names}; declare an Input or an Output")
        before = dict(self._sizes)
        try:
            for shape, array in zip(shapes, data, strict=False):
                shape.match(self, array)
            for dimension in self._declared(Dimension).values():
                if dimension.infer is not None and dimension.peek(self) is None:
                    dimension.__set__(self, dimension.infer(*data))
        except Exception:
            self._sizes = before
            raise
        self._run("on_data", *data)

    def _weights(self, moments: bool) -> dict[str, str]:
        kinds = (Synapses, Biases, Moment) if moments else (Synapses, Biases)
        return {name: name for name, f in self._declared(Shaped).items() if isinstance(f, kinds)}

    def _gradients(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for name, field in self._declared(Gradient).items():
            if names.setdefault(field.of, name) != name:
                raise UsageError(f"{names[field.of]!r} and {name!r} share {field.of!r}; keep one")
        if not names:
            raise UsageError(f"{type(self).__name__} has no gradients; declare a Gradient")
        return names

    def _read(self, names: dict[str, str]) -> Weights:
        flat = self._allocated()
        return Weights({outer: flat.shaped(own) for outer, own in names.items()})

    def _write(self, names: dict[str, str], values: Any, what: str) -> None:
        if not isinstance(values, Mapping):
            raise UsageError(f"pass {what} as Weights or a mapping, such as a Result's .weights")
        theirs = matched(names, values, what)
        flat = self._allocated()
        arrays = {
            own: fitted(n, values[theirs[n]], flat.shaped(own)).copy() for n, own in names.items()
        }
        for own, array in arrays.items():
            flat.shaped(own)[...] = array

    def get_weights(self, *, moments: bool = False) -> Weights:
        """Return a copy of the synapses and biases and, with `moments`, of the moments too."""
        return self._read(self._weights(flag("moments", moments)))

    def set_weights(self, weights: Any, *, moments: bool = False) -> None:
        """Copy in weights like those of `get_weights`. If any check fails, nothing is written."""
        self._write(self._weights(flag("moments", moments)), weights, "the weights")

    def get_gradients(self) -> Weights:
        """Return a copy of the gradients, each under the name of the array that it belongs to."""
        return self._read(self._gradients())

    def set_gradients(self, gradients: Any) -> None:
        """Copy in gradients like those of `get_gradients`."""
        self._write(self._gradients(), gradients, "the gradients")

    @classmethod
    def descriptions(cls) -> dict[str, str]:
        """Return each declared field's description, by name."""
        return {name: field.description for name, field in cls._declared(Field).items()}
