"""Optional dependencies: a clear error for one that is not installed, and its classes."""

import sys
from importlib.util import find_spec

from secagg.errors import SecAggError


class MissingExtraError(SecAggError, ModuleNotFoundError):
    pass


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise MissingExtraError(
                f"this needs {module}; install secagg's '{extra}' extra: pip install \".[{extra}]\""
            )


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Nobody holds one unless its module is imported, which another thread may be amid."""
    found = sys.modules.get(module)
    return any(isinstance(value, getattr(found, name, ())) for name in classes)
