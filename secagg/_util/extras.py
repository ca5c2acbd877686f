"""Work with optional dependencies without importing them."""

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
    """Test `isinstance` without importing `module`, which may be absent or half imported."""
    found = sys.modules.get(module)
    return any(isinstance(value, getattr(found, name, ())) for name in classes)
