"""Every error that secagg raises on purpose. The class says whose fault it is."""

from collections.abc import Iterable

from secagg._util.remedies import KEYWORDS, advice


class SecAggError(Exception):
    """The base of all of secagg's errors. A field is None where it does not apply.

    Attributes:
        option: The keyword whose value is at fault, or sets the limit that was passed.
        tensor: The name of the tensor at fault.
        party: The client at fault, by its place in the roster or among the updates; or the public
            identity of a party that has no such place.
    """

    option: str | None = None
    tensor: str | None = None
    party: int | bytes | None = None
    # The message's parts, in order, from which a front end words it anew; see _util/wording.py.
    place = ""
    cause = ""
    remedies: tuple[str, ...] = ()
    details = ""

    def __init__(
        self,
        *args: object,
        option: str | None = None,
        tensor: str | None = None,
        party: int | bytes | None = None,
        remedies: Iterable[str] = (),
        details: str = "",
    ) -> None:
        self.option, self.tensor, self.party = option, tensor, party
        self.remedies, self.details = tuple(remedies), details
        self.cause = str(args[-1]) if args else ""
        if self.remedies or details:
            args = (*args[:-1], self.cause + advice(self.remedies, KEYWORDS) + details)
        super().__init__(*args)


class UsageError(SecAggError, ValueError):
    """The caller asked for something that cannot be done. Nothing has changed."""


class MismatchError(UsageError):
    """Names, shapes, dtypes or keys differ where they must agree."""

    aspect: str | None = None  # "shape", "dtype", "kind" or "owner", if one tensor differs in that


class RangeError(UsageError):
    """A value does not fit: it is not finite, or beyond its bound, or the modulus is spent."""


class MessageError(SecAggError):
    """Bytes from a peer or a file were refused. Nothing has changed.

    `code` is a stable word for the cause; docs/reference/library.md lists them.
    """

    def __init__(
        self,
        code: str,
        message: str,
        *,
        option: str | None = None,
        party: int | bytes | None = None,
        remedies: Iterable[str] = (),
    ) -> None:
        super().__init__(code, message, option=option, party=party, remedies=remedies)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class RoundError(SecAggError):
    """The round cannot take this step: it is in another phase, or too few clients are left."""


class BudgetError(SecAggError):
    """A site keeps out of a round that its privacy budget does not allow. Nothing is sent."""


class StorageError(SecAggError):
    """A file could not be read or written, or there is no room."""


class UnreachableError(SecAggError):
    """A service did not answer in time, or could not prove who it is."""


class PrecisionWarning(UserWarning):
    """The error bound is large against the updates or a tensor, or whole weights are too coarse."""


class LimitWarning(UserWarning):
    """`clip` has cut an update, or a limit was set that the round does not go by."""
