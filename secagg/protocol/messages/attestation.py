"""A key holder's signed word on who was in the sum that it helped to decrypt."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from hashlib import sha256

from secagg.audit.records import Record
from secagg.wire.identity import Identity, is_signed, sign

_MAGIC = b"SACW\1"
_SIGNATURE = 64  # bytes


def _statement(proposal: bytes, cohort: bytes) -> bytes:
    """The proposal has the round's number, roster, terms and reference."""
    return _MAGIC + sha256(proposal).digest() + cohort


def word_of(identity: Identity, proposal: bytes, seats: Collection[int]) -> bytes:
    """The signature, and then a digit for each seat up to the last that is in the cohort."""
    members = set(seats)
    cohort = b"".join(b"%d" % (seat in members) for seat in range(max(members) + 1))
    return sign(identity, _statement(proposal, cohort)) + cohort


def signers(proposal: bytes, evidence: Record) -> set[bytes]:
    statement = _statement(proposal, evidence["cohort"].encode())
    words = {bytes.fromhex(h): bytes.fromhex(word) for h, word in evidence["words"].items()}
    return {holder for holder, word in words.items() if is_signed(holder, word, statement)}


def misstated(cohort: str, sites: list[Record], *, mixes_buckets: bool) -> Iterable[Record]:
    """The sites whose outcomes this cohort contradicts. Mixing may outvote a decrypted bucket."""
    inside = ("selected", "outvoted") if mixes_buckets else ("selected",)
    for site, digit in zip(sites, cohort.ljust(len(sites), "0"), strict=True):
        if site["outcome"] not in inside if digit == "1" else site["outcome"] == "selected":
            yield site


def evidence_of(proposal: bytes, words: Mapping[bytes, bytes]) -> Record:
    """For a record's seal: the cohort that most key holders have signed, and their signatures."""
    sound = {
        holder: (word[:_SIGNATURE].hex(), word[_SIGNATURE:].decode("ascii", "replace"))
        for holder, word in words.items()
        if is_signed(holder, word[:_SIGNATURE], _statement(proposal, word[_SIGNATURE:]))
    }
    [(cohort, _)] = Counter(said for _, said in sound.values()).most_common(1) or [("", 0)]
    return {"cohort": cohort, "words": {h.hex(): w for h, (w, c) in sound.items() if c == cohort}}
