"""The cases from which `generate_vectors.py` writes the vectors, by section of spec.md."""

from . import (
    asking,
    endorsing,
    holding,
    metrics,
    opening,
    private,
    ranges,
    releasing,
    repeats,
    rounds,
    safeguards,
    statements,
    uploading,
)

PARTS = (
    opening,
    safeguards,
    uploading,
    holding,
    asking,
    repeats,
    private,
    metrics,
    ranges,
    statements,
    releasing,
    endorsing,
)
SECTIONS = [x for part in PARTS for x in part.SECTIONS]


def generate(sections=SECTIONS):
    """Return the text of the vectors, and that of their messages."""
    rounds.SUITE.vectors.clear()
    for section in sections:
        section()
    return rounds.SUITE.texts(rounds.PARTIES)
