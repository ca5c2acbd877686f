"""Decorators that declare fields and hooks. Each changes only the class that it decorates."""

from collections.abc import Callable
from typing import Any, TypeVar

from secagg.describe.fields import Field, Hook
from secagg.describe.model import Model
from secagg.errors import UsageError

Class = TypeVar("Class", bound=type[Model])


def _require_model(cls: object) -> None:
    if not isinstance(cls, type) or not issubclass(cls, Model) or cls is Model:
        raise UsageError(f"cannot describe {cls!r}; make it a subclass of secagg.describe.Model")


def attributes(**fields: Field) -> Callable[[Class], Class]:
    """Return a class decorator that declares `fields` as if they were in the class body."""
    for name, field in fields.items():
        if not isinstance(field, Field):
            raise UsageError(f"attribute {name!r} must be a Dimension, an array, Input or Output")

    def decorate(cls: Class) -> Class:
        _require_model(cls)
        for name, field in fields.items():
            field.__set_name__(cls, name)
            setattr(cls, name, field)
        return cls

    return decorate


class _Decorator(Hook):
    def __call__(self, cls: Class) -> Class:
        _require_model(cls)
        # The name is unique to this hook, so that it cannot hide a hook of a base class.
        setattr(cls, f"_hook_{id(self)}", self)
        return cls


def on_init(function: Callable[[Any], Any]) -> _Decorator:
    """Run `function(model)` at the end of `Model.__init__`. This decorates a method or a class."""
    return _Decorator("on_init", function)


def on_data(function: Callable[..., Any]) -> _Decorator:
    """Run `function(model, *data)` after each `observe`. This decorates a method or a class."""
    return _Decorator("on_data", function)
