"""Write docs/api.md from the docstrings: python docs/make_api.py"""

import importlib
import inspect
import re
from functools import cached_property
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
MODULES = ["", ".rules", ".errors", ".segments", ".describe", ".stats", ".torch", ".flower"]
# Classes that users are handed, and never make.
RETURNED = {
    "secagg": ["net.site.api:Site", "net.site.api:Round"],
    "secagg.stats": ["stats.fit:Fit", "stats.survival:Survival", "stats.scores:Roc"],
    "secagg.torch": ["torch.model:History", "torch.plan.run:Run"],
}
OPAQUE = ("Dimension", "Layout")  # their own methods are internal
UNMADE = ("Cipher", "Identity", "Layout", "Result")  # their constructors are internal
HEAD = """\
# API reference

This page lists every public name. `make api` writes it from the docstrings. For examples, start
with [the tutorial](tutorial.md). The [glossary](how-a-round-works.md#glossary) defines the terms.
"""


def public_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    return [name for name, thing in vars(module).items() if is_class_of(thing, module)]


def is_class_of(thing, module):
    return inspect.isclass(thing) and thing.__module__ == module.__name__


def signature(thing):
    """Return the signature without annotations, whose text varies with Python's version."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def prose(name, docstring):
    """Return a docstring as Markdown, with its "Args:" and "Attributes:" as lists."""
    if not docstring:
        raise ValueError(f"{name} is public, so give it a docstring")
    text = re.sub(r"^(Args|Attributes):\n", "", inspect.cleandoc(docstring), flags=re.MULTILINE)
    text = re.sub(r"^ {4}(\w[\w, ]*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def members(cls):
    """Return a table of the class's own public methods and properties, if it has any."""
    rows = []
    for name, member in vars(cls).items():
        is_property = isinstance(member, property | cached_property)
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        overrides = any(hasattr(base, name) for base in cls.__mro__[1:])
        if name.startswith("_") or overrides or not (is_property or is_method):
            continue
        text = " ".join(prose(f"{cls.__name__}.{name}", member.__doc__).split())
        call = name if is_property else name + signature(getattr(cls, name))
        rows.append(f"| `{call}` | {text} |")
    return ["\n".join(["| Member | Description |", "|---|---|", *rows])] if rows else []


def entry(name, thing, *, made_by_users=True):
    parts = [f"### {name}"]
    if not callable(thing):
        return [*parts, f"`{thing!r}`"]
    is_class = inspect.isclass(thing)
    if made_by_users and not (is_class and issubclass(thing, Exception | str)):
        parts.append(f"`{name}{signature(thing)}`")
    own = thing.__doc__ and not thing.__doc__.startswith(f"{name}(")  # not a dataclass's stand-in
    parts.append(prose(name, thing.__doc__ if own else None))
    return parts + members(thing) if is_class and name not in OPAQUE else parts


def page():
    parts = [HEAD.strip()]
    for module in (importlib.import_module(f"secagg{name}") for name in MODULES):
        parts += [f"## {module.__name__}", prose(module.__name__, module.__doc__)]
        for name in public_names(module):
            thing = getattr(module, name)
            listed_later = module.__name__ == "secagg" and name == "SecAggError"
            if not inspect.ismodule(thing) and not listed_later:
                parts += entry(name, thing, made_by_users=name not in UNMADE)
        for path, name in (each.split(":") for each in RETURNED.get(module.__name__, [])):
            thing = getattr(importlib.import_module(f"secagg.{path}"), name)
            parts += entry(name, thing, made_by_users=False)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
