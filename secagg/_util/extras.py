"""A clear error for an optional dependency that is not installed."""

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
