"""Protocol 2's vectors. `generate_vectors.py` writes them."""

from . import asking, holding, opening, private, rounds, uploading

SECTIONS = [x for part in (opening, uploading, holding, asking, private) for x in part.SECTIONS]


def generate():
    """The text of the vectors, and that of their messages."""
    rounds.SUITE.vectors.clear()
    for section in SECTIONS:
        section()
    return rounds.SUITE.texts(rounds.PARTIES)
