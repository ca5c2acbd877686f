"""The scheme of each mode."""

from collections.abc import Callable

from secagg.encoding.base import Encoding
from secagg.protocol.modes import PLAIN, ROBUST, Mode
from secagg.protocol.terms import Terms
from secagg.protocol.v1.plain import PlainScheme
from secagg.protocol.v1.robust.scheme import RobustScheme
from secagg.protocol.v1.scheme import Scheme

_SCHEMES: dict[Mode, Callable[[Terms, Encoding], Scheme]] = {
    PLAIN: PlainScheme,
    ROBUST: RobustScheme,
}


def scheme_of(terms: Terms, encoding: Encoding) -> Scheme:
    return _SCHEMES[terms.mode](terms, encoding)
