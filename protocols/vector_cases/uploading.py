"""Section 5, as the aggregator takes uploads and closes."""

from reference.fields import ZERO
from reference.messages import UPLOAD

from .rounds import (
    ALONE,
    CLIENTS,
    DOMINANCE,
    FRESH2,
    MANY,
    MEAN,
    ROBUST,
    STATED,
    SUITE,
    Round,
    W,
    add,
    edit,
)
from .suite import OTHER, patch, step

ROLE, BIG = "aggregator", (b"w", 2, 0, 0, (262145,))


def segments():
    r, stated = Round(), Round(**STATED)
    message, commitment = r.upload(0), r.commitment(0)
    faults = [
        *SUITE.envelope_faults(message),
        ("U2", "no such segment", edit(message, index=3), "wrong-layout"),
        ("U2", "short", edit(message, body=message[115:-64]), "wrong-layout"),
        ("U2", "long", edit(message, body=b"\0" + message[114:-64]), "wrong-layout"),
        ("U2", "ciphertexts as the share bundle", edit(message, index=2), "wrong-layout"),
        ("U3", "other degree", r.upload(0, degree=2), "degree"),
        ("U4", "zero secret", edit(message, series=ZERO), "malformed"),
    ]
    r.refuse_each(ROLE, [], r.uploads(0)[0], faults)
    for degree in (0, 5001):
        bad = step("upload", stated.upload(0, degree=degree), code="degree")
        stated.add("U3", f"declared degree of {degree}", ROLE, bad)
    commitments = {
        "of another magic": patch(commitment, 0, b"SAMH"),
        "of another subject": edit(commitment, subject=UPLOAD),
        "of another round": edit(commitment, round=OTHER),
        "of another client": edit(commitment, key=CLIENTS[1]),
        "of another series": r.commitment(0, fresh=FRESH2),
        "of another degree": r.commitment(0, degree=2),
        "of another attempt": r.commitment(0, attempt=1),
        "of another hash": r.commitment(0, hashed=OTHER),
        "not signed": commitment[:-64] + bytes(64),
    }
    faults = [
        ("U5", f"commitment {x}", r.upload(0, 2, start=y), "malformed")
        for x, y in commitments.items()
    ]
    r.refuse_each(ROLE, [], step("upload", r.upload(0, 2), complete=False), faults)
    r.add(
        "U5",
        "a commitment's index",
        ROLE,
        step("upload", r.upload(0, 2, start=edit(commitment, index=1))),
    )


def lengths():
    """Each of these has segments of other lengths."""
    for name, changes in {
        "one ciphertext is enough": {"tensors": [W]},
        "robust, each key gets three": ROBUST | {"keys": 2, "tensors": [W, MEAN]},
        "a short last segment gets none": {"tensors": [BIG]},
        "wide values in two segments": {"tensors": [(b"x", 8, 3, 0, (87382,))]},
        "a width of 45, two primes": {"declared": 1, "degrees": [2**16] * 4},
        "a width of 46, three primes": {"declared": 1, "degrees": [2**16 + 1] * 4},
        "floats in eight moduli": {"tensors": [W, (b"x", 2, 1, 1, (512,))]},
        "8 bits and the headroom": STATED | {"bits": 8},
        "a width of 69, ten moduli": {
            "declared": 1,
            "degrees": [2**40] * 4,
            "tensors": [W, (b"x", 2, 1, 1, (410,)), (b"y", 8, 3, 2, (1025,))],
        },
    }.items():
        r = Round(**changes)
        r.add("U2", name, ROLE, *r.uploads(0))


def ranks():
    """The rank shows in the length of the ciphertexts, and of the third holder's share."""

    def with_clients(n, **changes):
        return Round(**ROBUST | {"roster": MANY[:n]} | changes)

    for rank, n in (1, 32), (2, 198), (6, 862):
        below, above = with_clients(n), with_clients(n + 1)
        for r, other, name in (below, above, f"rank {rank}"), (above, below, f"rank {rank + 1}"):
            misfits = (edit(other.upload(0, i), round=r.params.id) for i in (0, 1))
            refused = (step("upload", message, code="wrong-layout") for message in misfits)
            r.add("U2", f"{r.params.n} clients have {name}", ROLE, *refused, *r.uploads(0))
    for name, r in {
        "199 clients have rank 1 without all pairs": with_clients(199, all_pairs=0),
        "rank 2, three get a fourth": with_clients(33, tensors=[(b"w", 2, 0, 0, (12288,))]),
        "rank 2, four get no fifth": with_clients(33, tensors=[(b"w", 2, 0, 0, (12289,))]),
        "rank 2, a short last segment gets none": with_clients(33, tensors=[BIG]),
        "rank 3, each key gets five": with_clients(199, keys=2, tensors=[W, MEAN]),
    }.items():
        r.add("U2", name, ROLE, *r.uploads(0))


def attempts():
    r, stated = Round(), Round(**STATED)
    first, *rest = r.uploads(0)
    r.add("U6", "segment twice", ROLE, first, step("upload", r.upload(0), code="duplicate"), *rest)
    again = step("upload", r.upload(0, attempt=1), code="duplicate")
    r.add("U6", "second upload", ROLE, first, *rest, again)
    backwards = (step("upload", r.upload(0, i), complete=i == 0) for i in (2, 1, 0))
    r.add("U6", "any order", ROLE, *backwards)
    for name, change in (("series", {"fresh": FRESH2}), ("degree", {"degree": 2})):
        bad = step("upload", stated.upload(0, 1, **change), code="attempt")
        stated.add("U7", f"other {name}, same attempt", ROLE, stated.uploads(0)[0], bad)
    higher = r.uploads(0, attempt=1)
    r.add("U7", "lower attempt", ROLE, higher[0], step("upload", r.upload(0, 1), code="attempt"))
    r.add("U7", "replaced", ROLE, *r.uploads(0)[:2], *higher)


def closes():
    r = Round(**ALONE)
    late, refused = step("upload", r.upload(2), code="round"), step("close", code="round")
    closed = [*r.uploads(0, 1), step("close")]
    add("U1", "before the offers", ROLE, r.proposed, late, **r.setup)
    r.add("U1", "after the close", ROLE, *closed, late)
    r.add(
        "U1",
        "after an abort, before the envelope",
        ROLE,
        step("abort"),
        step("upload", b"", code="round"),
    )
    *most, last = r.uploads(1)
    r.add("U8", "below the quorum", ROLE, *r.uploads(0), *most, refused, last, step("close"))
    for name, changes, degrees, is_cohort in DOMINANCE:
        x = Round(**ALONE | STATED | changes)
        sent = (s for i, degree in enumerate(degrees) for s in x.uploads(i, degree=degree))
        x.add("U8", name, ROLE, *sent, step("close") if is_cohort else refused)
    add("T1", "close before the offers", ROLE, r.proposed, refused, **r.setup)
    r.add("T1", "close twice", ROLE, *closed, refused)
    r.add("T1", "close after an abort", ROLE, *r.uploads(0, 1), step("abort"), refused)


SECTIONS = segments, lengths, ranks, attempts, closes
