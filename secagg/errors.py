"""Every error that secagg raises on purpose. The class says whose fault it is."""


class SecAggError(Exception):
    """The base of all of secagg's errors."""


class UsageError(SecAggError, ValueError):
    """The caller asked for something that cannot be done. Nothing has changed."""


class MismatchError(UsageError):
    """Names, shapes, dtypes or keys differ where they must agree."""


class RangeError(UsageError):
    """A value does not fit: it is not finite, or beyond its bound, or the modulus is spent."""


class MessageError(SecAggError):
    """Bytes from a peer or a file were refused. Nothing has changed.

    `code` is a stable word for the cause; docs/roles.md lists them.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class RoundError(SecAggError):
    """The round cannot take this step: it is in another phase, or too few clients are left."""


class StorageError(SecAggError):
    """A file could not be read or written, or there is no room."""


class UnreachableError(SecAggError):
    """A service did not answer in time, or could not prove who it is."""


class PrecisionWarning(UserWarning):
    """The error bound is large against the size of the updates."""
