"""Compares what clients take for granted and do not send, such as a frozen base or the labels.

A client's *fingerprints* map a phrase that names each such thing to a digest of it. They guard
against mistakes, and not against a client that lies.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

Fingerprints = Mapping[str, str]
_UNLIKE = "it differs from other sites in "


def outvoted(clients: Mapping[int, Fingerprints]) -> dict[int, list[str]]:
    """Return the phrases on which each client lacks a majority of those that have them, if any.

    The first of the clients that disagree could be a bad one, so no client's word counts for more.
    """
    votes = defaultdict[str, Counter[str]](Counter)
    for fingerprints in clients.values():
        for phrase, digest in fingerprints.items():
            votes[phrase][digest] += 1
    found = {
        client: [p for p, digest in own.items() if 2 * votes[p][digest] <= votes[p].total()]
        for client, own in clients.items()
    }
    return {client: phrases for client, phrases in found.items() if phrases}


def reason_for(phrases: list[str]) -> str:
    """Return why a round rejects the update of a client that is outvoted on these."""
    return _UNLIKE + phrases[0] + f" and {len(phrases) - 1:,} more" * (len(phrases) > 1)


def is_reason(text: str | None) -> bool:
    return text is not None and text.startswith(_UNLIKE)
