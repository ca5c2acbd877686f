"""Every parser that secagg has, as a function of bytes, with valid inputs to start from.

A target may raise a SecAggError and nothing else. What it parses must encode to the same bytes.
A target signs a changed body afresh, so that the change reaches the fields behind the signature.
Where an input ends in a long run of residues, the target supplies those itself.
"""

from parsers import (  # noqa: F401
    answers,
    audit,
    formats,
    journal,
    messages,
    metrics,
    migrations,
    ranges,
    releases,
    repeats,
    requests,
)
from parsers.common import TARGETS

__all__ = ["TARGETS"]
