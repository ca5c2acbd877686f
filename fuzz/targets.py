"""Every parser that secagg has, as a function of bytes, with valid inputs to start from.

A target may raise a SecAggError and nothing else. What it parses must encode to the same bytes.
Signed bodies are signed afresh, and a long tail of residues is supplied, so that a change reaches
the fields behind the signature.
"""

from parsers import (  # noqa: F401
    formats,
    study,
    v1,
    v2_answers,
    v2_journal,
    v2_messages,
    v2_requests,
)
from parsers.common import TARGETS

__all__ = ["TARGETS"]
