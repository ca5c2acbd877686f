"""Section 3."""

import math
import struct

from reference.fields import ZERO, identity
from reference.layout import reference_digest
from reference.primitives import H
from reference.repeats import topic

from .rounds import (
    COMMITTEE,
    FIVE,
    FOUR,
    FRESH,
    FURTHER,
    MANY,
    MEAN,
    ROBUST,
    ROSTER,
    SERVER,
    STATED,
    SUITE,
    Draft,
    Round,
    W,
    add,
    agreeing,
)  # fmt: skip
from .suite import OTHER, step

EXTENSION = b"\1" + struct.pack("<HI", 7, 0)


def widest(n, degree=2**40):
    return {"roster": MANY[:n], "declared": 1, "degrees": [degree] * n}


def offered(labels, name, changes, code=None, **setup):
    """Add a vector for the key holder and one for the client, unless that one's label is a dash."""
    d, expect = Draft(**changes), {"code": code} if code else {}
    steps = step("proposal", d.proposal, **expect), step("announcement", d.announcement, **expect)
    for label, role, one in zip(labels.split(), ("key-holder", "client"), steps, strict=True):
        if label != "-":
            add(label, name, role, one, **setup)


def envelopes():
    r = Round()
    accepted = step("proposal", r.proposal, offer=r.offers[0].hex())
    SUITE.refuse_each("key-holder", [], accepted, SUITE.envelope_faults(r.proposal))
    SUITE.refuse_each("client", [], *r.openings["client"], SUITE.envelope_faults(r.announcement))
    faults = [(*x, [bad, *r.offers[1:]], c) for *x, bad, c in SUITE.envelope_faults(r.offers[0])]
    SUITE.refuse_each("aggregator", [r.proposed], r.opened, faults)
    faults = [(x, f"offer, {name}", r.announce(bad), code) for x, name, bad, code in faults]
    SUITE.refuse_each("client", [], *r.openings["client"], faults)


def proposals():
    with_server = [identity(SERVER), *COMMITTEE[:2]]
    for label, name, changes in [
        ("F3", "mode 3", {"mode": 3}),
        ("F3", "declared of 2", {"declared": 2}),
        ("F3", "reducer 4", ROBUST | {"reducer": 4}),
        ("P1", "4,097 clients", {"roster": MANY}),
        ("P1", "1,025 robust clients", ROBUST | {"roster": MANY[:1025]}),
        ("P2", "an extension", {"extensions": EXTENSION}),
        ("P2", "an extension, and no clients", {"extensions": EXTENSION, "roster": []}),
        ("P3", "no clients", {"roster": []}),
        ("P3", "min_clients of 0", {"min_clients": 0}),
        ("P3", "min_clients above the quorum", {"min_clients": 3}),
        ("P3", "quorum above n", {"quorum": 5}),
        *(("P3", f"limit of {x}", {"limit": x}) for x in (9e-31, 1.1e30, math.nan)),
        *(("P3", f"degree of {d}", {"degrees": [1, 1, 1, d]}) for d in (0, 2**40 + 1)),
        ("P3", "degree of 2 in a sum", {"mode": 1, "degrees": [1, 1, 1, 2]}),
        ("P3", "declared if robust", ROBUST | {"declared": 1}),
        *(("P3", f"linear with {x}", {x: 1}) for x in ("all_pairs", "rooted", "reducer", "f")),
        ("P4", "a client twice", {"roster": [*ROSTER, ROSTER[0]]}),
        ("P6", "no key holders", {"committee": [], "c": 0}),
        ("P6", "33 key holders", {"committee": COMMITTEE + MANY[4:33]}),
        ("P6", "a key holder twice", {"committee": [*COMMITTEE[:3], COMMITTEE[0]]}),
        ("P7", "c of the whole committee", {"c": 3}),
        ("P7", "robust with 2c members", ROBUST | FOUR | {"c": 2}),
        ("P8", "aggregator in the committee, c of 0", {"committee": with_server, "c": 0}),
        ("P9", "no keys", {"keys": 0}),
        ("P9", "linear with two keys", {"keys": 2}),
        ("P9", "robust with three keys", ROBUST | {"keys": 3}),
    ]:
        d, code = Draft(**changes), "version" if label == "P2" else "malformed"
        add(label, name, "key-holder", step("proposal", d.proposal, code=code))
        add(label, name, "client", step("announcement", d.announcement, code=code))
    offered("- P5", "a width of 75", widest(129), "malformed")
    offered("- P5", "a width of 74 for 513 clients", widest(513, 2**37), "malformed")
    offered(
        "- A4", "two primes, 45 bits, 513 clients", widest(513, 2**8) | {"primes": 2}, "malformed"
    )
    for label, name, changes in [
        ("P1", "4,096 clients", {"roster": MANY[:4096]}),
        ("P1", "1,024 robust clients", ROBUST | {"roster": MANY[:1024]}),
        ("P4", "aggregator and key holder on the roster", {"roster": ROSTER + with_server[:2]}),
        ("P5", "a width of 74", widest(128)),
        ("P5", "a width of 73 for 513 clients", widest(513, 2**36)),
        ("A4", "two primes, 44 bits, 513 clients", widest(513, 2**7)),
        ("P6", "32 key holders", {"committee": [*COMMITTEE, *map(identity, FURTHER), *MANY[4:19]]}),
        ("P7", "c + 1 members", {"c": 2}),
        ("P8", "aggregator in the committee, c of 1", {"committee": with_server}),
        ("P9", "robust with two keys", ROBUST | {"keys": 2, "tensors": [W, MEAN]}),
    ]:
        Round(**changes).add(label, name, "client")


def policies():
    model = {"w": (2, struct.pack("<2f", 1, 2)), "x": (8, struct.pack("<q", 3))}
    held = {"reference": {name: [dtype, data.hex()] for name, (dtype, data) in model.items()}}
    pinned = {"reference": reference_digest(Round().params.stored, model)}
    pinned["topic"] = topic(Round().params, model)
    robust, trimmed = agreeing(ROBUST), ROBUST | {"reducer": 2}
    later = {"label": b"round 2"}
    for labels, name, changes, setup, code in [
        ("P10 -", "not in the committee", {"committee": COMMITTEE[1:]}, {}, "stranger"),
        ("P11 A5", "a further key holder", FOUR, {}, "policy"),
        ("P11 A5", "a key holder fewer", {"committee": COMMITTEE[:2]}, {}, "policy"),
        *(("P11 A5", f"c of {c}", {"c": c}, {}, "policy") for c in (0, 2)),
        ("P11 A5", "another order", {"committee": COMMITTEE[2::-1]}, {}, None),
        ("P12 -", "unknown member", {"roster": [*ROSTER, OTHER]}, {}, "policy"),
        ("- A6", "not on the roster", {"roster": ROSTER[1:]}, {}, "stranger"),
        ("P12 A7", "min_clients of 1", {"min_clients": 1}, {}, "policy"),
        ("P12 A7", "min_clients of 3", {"min_clients": 3, "quorum": 3}, {}, None),
        ("- A8", "the same reference", pinned, held, None),
        ("- A8", "other reference", {"reference": OTHER}, held, "mismatch"),
        ("- A8", "reference not held", pinned, {}, "mismatch"),
        ("- A8", "reference not stated", {}, held, "mismatch"),
        ("- A8", "the same plan", {"plan": OTHER}, {"plan": OTHER.hex()}, None),
        ("- A8", "other plan", {"plan": H(b"")}, {"plan": OTHER.hex()}, "mismatch"),
        ("- A10", "other label", later, {}, "wrong-round"),
        ("- A10", "empty label", {"label": b""}, {}, "wrong-round"),
        ("- A8", "other plan, before the label", later | {"plan": OTHER}, {}, "mismatch"),
        ("- A10", "other label, before the reference", later | pinned, {}, "wrong-round"),
        ("- A9", "a sum", {"mode": 1}, {}, "policy"),
        ("- A9", "linear, not robust", {"limit": 256.0}, robust, "policy"),
        ("- A9", "other limit", {"limit": 32.0}, {}, "policy"),
        ("- A9", "declared", {"declared": 1}, {}, "policy"),
        ("- A9", "other degrees", {"degrees": [1, 1, 1, 2]}, {}, "policy"),
        ("- A9", "other cap on degrees", STATED | {"degrees": [9] * 4}, agreeing(STATED), "policy"),
        ("- A9", "norms only", ROBUST | {"all_pairs": 0}, robust, "policy"),
        ("- A9", "rooted", ROBUST | {"rooted": 1}, robust, "policy"),
        ("- A9", "other reducer", ROBUST | {"reducer": 1}, robust, "policy"),
        ("- A9", "other f", trimmed, agreeing(trimmed | {"f": 1}), "policy"),
        ("- A9", "lower quorum", ROBUST, robust | {"quorum": 3}, "policy"),
        ("- A9", "higher quorum", ROBUST | {"quorum": 3}, robust, None),
    ]:
        offered(labels, name, changes, code, **setup)


def offers():
    r, robust, role = Round(**FOUR), Draft(**ROBUST | FIVE | {"c": 2}), "aggregator"
    first, second, third, fourth = r.offers
    stranger = SUITE.edit(fourth, key=SERVER)
    faults = [
        ("E4", "from outside the committee", [first, second, third, stranger], "stranger"),
        ("O1", "zero secret", [first, second, r.offer(2, ZERO)], "malformed"),
        ("O2", "none", [], "round"),
        ("O2", "two of four", [first, second], "round"),
        ("O2", "one twice", [first, second, third, first], "round"),
    ]
    SUITE.refuse_each(role, [r.proposed], r.opened, faults, **r.setup)
    taken = step(
        "offers", fourth, first, third, announcement=H(r.announce([first, third, fourth])).hex()
    )
    add("O2", "three of four, in any order", role, r.proposed, taken, **r.setup)
    proposed = step("propose", robust.proposal, robust.description)
    refused = step("offers", *robust.offers, code="round")
    add("O2", "robust with 2c", role, proposed, refused, **agreeing(robust.changes))
    Round(**FIVE | {"c": 2}).add("O2", "linear with 2c", role)
    r.add("T1", "offers twice", role, step("offers", *r.offers, code="round"))


def labels():
    r, role = Round(), "client"
    (joined,), later = r.openings[role], Draft(label=b"round 2")

    def refused(announcement, code="wrong-round"):
        return step("announcement", announcement, code=code)

    again = r.announce([*r.offers[:2], r.offer(2, identity(FRESH))])
    onward = step("label", b"round 2"), step("announcement", later.announcement)
    back = step("label", b"round 1"), refused(again), joined
    r.add("A10", "other offers, same label", role, refused(again), *onward, *back)
    r.add("A10", "a label that it has left", role, *onward, refused(r.announcement))
    early = refused(later.announce([*later.offers[:2], later.offer(2, identity(FRESH))]))
    add("A10", "other label, which records nothing", role, early, joined, *onward)
    limited = refused(Draft(limit=32.0).announcement, "policy")
    add("A9", "other limit, before the record", role, limited, joined, limited)


def announcements():
    r, four, robust = Round(), Draft(**FOUR), Draft(**ROBUST | FIVE | {"c": 2})

    def laid(*tensors, **changes):
        return Draft(tensors=tensors, **changes).announcement

    for label, name, announcement in [
        ("A1", "offers out of order", r.announce(r.offers[::-1])),
        ("A1", "an offer twice", r.announce([r.offers[0], *r.offers])),
        ("A1", "two offers of three", r.announce(r.offers[:2])),
        ("A1", "two offers of four", four.announce(four.offers[:2])),
        ("A1", "robust with 2c offers", robust.announcement),
        ("A2", "other description", r.announce(r.offers, robust.description)),
        ("F2", "byte after the description", Draft(described=b"\0\0").announcement),
        ("F3", "dtype 13", laid(W, (b"x", 13, 3, 1, ()))),
        ("P2", "an extension of the description", Draft(described=EXTENSION).announcement),
        ("A3", "no tensors", laid()),
        ("A3", "a name twice", laid(W, (b"w", 2, 0, 1, (2,)))),
        ("A3", "33 axes", laid((b"w", 2, 0, 0, (1,) * 33))),
        ("A3", "integer parameter", laid(W, (b"x", 8, 0, 1, ()))),
        ("A3", "owner out of range", laid(W, (b"x", 2, 0, 2, (2,)))),
        ("A3", "no values", laid((b"w", 2, 0, 0, (0,)))),
        ("A3", "robust, integers, no reference", laid(W, (b"x", 8, 3, 1, (1,)), mode=2)),
        ("A4", "one key for two groups", laid(W, MEAN, mode=2)),
        ("A4", "two keys for one group", laid(W, mode=2, keys=2)),
        ("A4", "a ciphertext too many", laid(W, mode=2, counts=[4])),
        ("A4", "one too many for key 1", laid(W, MEAN, mode=2, keys=2, counts=[3, 4])),
        ("A4", "a ciphertext too few", laid(W, mode=2, counts=[2])),
    ]:
        code = "version" if label == "P2" else "malformed"
        add(label, name, "client", step("announcement", announcement, code=code))
    cut = SUITE.edit(r.announcement, body=r.announce([r.offer(3), *r.offers])[114:-200])
    refused = step("announcement", cut, code="stranger")
    add("E4", "a stranger's offer, before a cut", "client", refused)
    Round(lambda d: d.offers[1:], **FOUR).add("A1", "three offers of four", "client")


def bounds():
    def entry(*numbers):
        return struct.pack(f"<HI{len(numbers)}d", 1, 8 * len(numbers), *numbers)

    def bounded(*numbers, **changes):
        tensors = [W, (b"v", 2, 0, 1, (3,)), (b"none", 2, 0, 2, (0,))]
        return {"tensors": tensors, "described": b"\1" + entry(*numbers)} | changes

    own, twice = {"bounds": {"v": 0.5, "w": 64.0}}, b"\2" + entry(0.5, 64) * 2
    for label, name, changes, setup, code in [
        ("A11", "two bounds", bounded(0.5, 64), own, None),
        ("A11", "bounds all alike", bounded(64, 64), {}, "malformed"),
        ("A11", "bounds below the limit", bounded(0.5, 32), own, "malformed"),
        *(("A11", f"a bound of {x}", bounded(x, 64), own, "malformed") for x in (0, 65, math.nan)),
        ("A11", "bounds if robust", bounded(0.5, 64, mode=2), own, "malformed"),
        ("A11", "bounds for no tensor", bounded(tensors=[(b"x", 8, 3, 0, (1,))]), {}, "malformed"),
        ("F1", "a bound too few", bounded(64), own, "truncated"),
        ("F2", "a bound too many", bounded(0.5, 64, 1), own, "malformed"),
        ("P2", "bounds twice", bounded(described=twice), own, "version"),
        ("P2", "bounds in the proposal", {"extensions": b"\1" + entry(64)}, {}, "version"),
        ("A9", "other bounds", bounded(0.25, 64), own, "policy"),
        ("A9", "bounds not held", bounded(0.5, 64), {}, "policy"),
        ("A9", "bounds not stated", bounded(described=b"\0"), own, "policy"),
    ]:
        expect = {"code": code} if code else {}
        add(
            label,
            name,
            "client",
            step("announcement", Draft(**changes).announcement, **expect),
            **setup,
        )


SECTIONS = envelopes, proposals, policies, offers, labels, announcements, bounds
