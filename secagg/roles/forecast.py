"""What a round will cost and give, worked out before it runs."""

import struct

import numpy as np

from secagg.roles.intake import UPLOAD_FIELDS
from secagg.roles.job import Scheme
from secagg.roles.opening import robust_error
from secagg.roles.plain import PlainScheme
from secagg.rules.base import Selection
from secagg.weights.flat import Flat
from secagg.wire.envelope import OVERHEAD


def upload_bytes(scheme: Scheme) -> int:
    framing = OVERHEAD + struct.calcsize("<" + UPLOAD_FIELDS)
    return 8 * scheme.upload_words + framing * len(scheme.segments)


def error_bound(scheme: Scheme, model: Flat) -> float:
    """For a result of the size of `model`, when every client sends. Stated degrees count as 100."""
    terms, n = scheme.terms, len(scheme.terms.degrees)
    if isinstance(scheme, PlainScheme):
        degrees = np.minimum(terms.degrees, 100 if terms.declared else np.inf)
        return scheme.with_casts(model, scheme.error(degrees))
    rows = np.full((1 if terms.reducer.name == "single" else 2, n), 1 / n)
    return scheme.with_casts(model, robust_error(scheme, Selection(rows)))
