"""Compares what clients take for granted and do not send, such as a frozen base or the labels.

A client's *fingerprints* map a phrase that names each such thing to a digest of it. They guard
against mistakes, and not against a client that lies.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

Fingerprints = Mapping[str, str]
_UNLIKE = "it differs from other sites in "


def _majorities(clients: Iterable[Fingerprints]) -> dict[str, str]:
    """Return the digest that more than half of the clients with a phrase have, where one does."""
    votes = defaultdict[str, Counter[str]](Counter)
    for fingerprints in clients:
        for phrase, digest in fingerprints.items():
            votes[phrase][digest] += 1
    leaders = ((phrase, *own.most_common(1)[0], own.total()) for phrase, own in votes.items())
    return {phrase: digest for phrase, digest, count, total in leaders if 2 * count > total}


def outvoted(clients: Mapping[int, Fingerprints]) -> dict[int, list[str]]:
    """Return the phrases on which each client lacks a majority of those that have them, if any.

    The first of the clients that disagree could be a bad one, so no client's word counts for more.
    But one that a majority has outvoted on any phrase cannot tie the vote on another.
    """
    first = _majorities(clients.values())
    lost = {c: [p for p, x in own.items() if first.get(p, x) != x] for c, own in clients.items()}
    second = _majorities(own for client, own in clients.items() if not lost[client])
    found = {
        client: lost[client] or [p for p, digest in own.items() if second.get(p) != digest]
        for client, own in clients.items()
    }
    return {client: phrases for client, phrases in found.items() if phrases}


def reason_for(phrases: list[str]) -> str:
    """Return why a round rejects the update of a client that is outvoted on these."""
    return _UNLIKE + phrases[0] + f" and {len(phrases) - 1:,} more" * (len(phrases) > 1)


def is_reason(text: str | None) -> bool:
    return text is not None and text.startswith(_UNLIKE)
