"""The errors and warnings that secagg raises. An error's class says whose fault it is."""

from collections.abc import Iterable

from secagg._util.remedies import KEYWORDS, advice


class SecAggError(Exception):
    """The base class of secagg's errors. An attribute is None where it does not apply.

    Attributes:
        option: The keyword whose value is at fault, or which sets the limit that was exceeded.
        tensor: The name of the tensor at fault.
        party: The index of the client at fault, in the roster or among the updates. For a party
            that has no index, its public identity.
    """

    option: str | None = None
    tensor: str | None = None
    party: int | bytes | None = None
    # The message's parts, in order. _util/wording.py rebuilds it from them for each front end.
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
    """A value is not finite or exceeds its bound, or encrypted arithmetic would overflow."""


class MessageError(SecAggError):
    """Bytes from a peer or a file were refused. Nothing has changed.

    `code` is a short, stable name for the cause, such as "truncated". The manual lists the codes.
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
    """The round cannot take this step, because it is in another phase or too few parties remain."""


class BudgetError(SecAggError):
    """The round would exceed the site's privacy budget, so the site has sent nothing."""


class StorageError(SecAggError):
    """A file could not be read or written, or there is not enough memory or disk space."""


class UnreachableError(SecAggError):
    """A service did not answer in time, or could not prove who it is."""


class PrecisionWarning(UserWarning):
    """Rounding distorts a rule's weights, or a private result has more noise than it needs."""


class LimitWarning(UserWarning):
    """`clip` has cut an update, or the user has set a limit that the round ignores."""
