"""The scheme of each mode."""

from secagg.encoding.base import Encoding
from secagg.protocol.modes import ROBUST
from secagg.protocol.terms import Terms
from secagg.protocol.v2.plain import PlainScheme
from secagg.protocol.v2.robust import RobustScheme


def scheme_of(terms: Terms, encoding: Encoding) -> PlainScheme | RobustScheme:
    return (RobustScheme if terms.mode is ROBUST else PlainScheme)(terms, encoding)
