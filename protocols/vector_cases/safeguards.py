"""Section 3: a proposal's safeguards, its topic, and a party's default min_clients."""

import struct

from reference.fields import ZERO, identity
from reference.layout import reference_digest
from reference.primitives import D, H

from .opening import offered
from .private import OWN, noisy
from .rounds import (
    COMMITTEE,
    MANY,
    MEAN,
    ROBUST,
    ROSTER,
    SERVER,
    Draft,
    Round,
    W,
    add,
    agreeing,
    extension,
)
from .suite import OTHER, step


def fields():
    def content(data):
        return {"extensions": b"\1" + extension(3, data)}

    low, high = sorted(ROSTER[:2])
    two, ranked = ROBUST | {"keys": 2, "tensors": [W, MEAN]}, ROBUST | {"roster": MANY[:33]}
    for label, name, changes, code in [
        ("F1", "safeguards without a topic", content(bytes(6)), "truncated"),
        ("F1", "safeguards without the counts", content(bytes(37)), "truncated"),
        ("F1", "2^31 identities to reveal", content(ZERO + b"\0\0\0\0\x80\0"), "truncated"),
        ("F2", "a byte after the counts", content(bytes(39)), "malformed"),
        ("F3", "allow_dominance of 2", {"allow_dominance": 2}, "malformed"),
        ("P2", "safeguards twice", {"entries": [extension(3, bytes(38))]}, "version"),
        ("P15", "may_reveal out of order", {"may_reveal": [high, low]}, "malformed"),
        ("P15", "one to reveal twice", {"may_reveal": [low, low]}, "malformed"),
        ("P15", "a count if linear", {"counts": [2]}, "malformed"),
        ("P15", "no count if robust", ROBUST | {"counts": []}, "malformed"),
        ("P15", "two counts for one key", ROBUST | {"counts": [2, 2]}, "malformed"),
        ("P15", "one count for two keys", two | {"counts": [2]}, "malformed"),
        ("P15", "a count of 1", two | {"counts": [2, 1]}, "malformed"),
        ("P15", "a count of 2 at rank 2", ranked | {"counts": [2]}, "malformed"),
        ("P15", "a count above 2^22", ROBUST | {"counts": [2**22 + 1]}, "malformed"),
        ("P16", "no safeguards", {"extensions": b"\0"}, "version"),
        ("P16", "no safeguards, before the committee", {"extensions": b"\0", "c": 0}, "version"),
    ]:
        offered(f"{label} {label}", name, changes, code)
    for name, count in ("2", 2), ("2^22", 2**22):
        offered("P15 -", f"a count of {name}", ROBUST | {"counts": [count]})
    d = Draft(extensions=b"\0")
    few = step("announcement", d.announce(d.offers[:2]), code="version")
    add("P16", "no safeguards, and c + 1 offers", "client", few)
    described = {"described": b"\1" + extension(3, bytes(38))}
    offered("- P2", "safeguards in the description", described, "version")


def waivers():
    allowed, both = {"allow_dominance": 1}, {"may_reveal": sorted(ROSTER[:2])}
    one = {"may_reveal": ROSTER[:1]}
    for labels, name, changes, own, code in [
        ("P17 A13", "dominance that it does not allow", allowed, {}, "policy"),
        ("P17 A13", "dominance that it allows", allowed, allowed, None),
        ("P17 A13", "it allows more than the round", {}, allowed, None),
        ("P17 -", "one more to reveal", both, one, "policy"),
        ("P17 -", "the same to reveal", both, both, None),
        ("P17 -", "one fewer to reveal", one, both, None),
        ("- A13", "a client has no say in may_reveal", both, {}, None),
    ]:
        offered(labels, name, changes, code, **agreeing(own))


def topic_of(*values):
    """Return the topic that has the digests of these bytes, in this order."""
    return D("topic", b"".join(map(H, values)))


def holding(*values, tensors=None, dtype=2, **changes):
    """Return a round's changes and its client's setup, for a reference with these values.

    They are those of the stored tensors in turn, and by default each tensor has its own.
    """
    own = [(b"%d" % i, 2, 0, i, (len(x) // 4,)) for i, x in enumerate(values)]
    changes |= {"tensors": tensors or own}
    stored = Round(**changes).params.stored
    model = {x.name: (dtype, data) for x, data in zip(stored, values, strict=True)}
    held = {"reference": {name: [dtype, data.hex()] for name, (_, data) in model.items()}}
    return changes | {"reference": reference_digest(stored, model)}, agreeing(changes) | held


def topics():
    """A client refuses each round under the wrong topics, and accepts it under the right one."""
    a, b = sorted((struct.pack("<2f", 1, x) for x in (2, 3)), key=H)
    one, both, statistics = topic_of(a), topic_of(a, b), D("statistics", identity(SERVER))
    narrow, wide = struct.pack("<2f", 1, 2), struct.pack("<2d", 1, 2)
    private, renamed = {"entries": noisy()["entries"]}, [(b"other", 2, 0, 0, (2, 1))]
    tied, empty = [W, (b"x", *W[1:])], topic_of(*sorted([a, b""], key=H))
    for name, (changes, setup), right, wrong in [
        ("a reference", holding(a), one, {"another topic": topic_of(b), "ZERO": ZERO}),
        ("a robust round", holding(a, **ROBUST), one, {"ZERO": ZERO}),
        ("no reference", ({}, {}), ZERO, {"a topic": OTHER}),
        (
            "a sum",
            ({"mode": 1}, {"mode": 1}),
            statistics,
            {"ZERO": ZERO, "another's": D("statistics", ROSTER[0])},
        ),
        ("a sum with a reference", holding(a, mode=1), statistics, {"the reference's": one}),
        ("a private round", holding(a, **private), ZERO, {"the reference's": one}),
        ("a private sum", (noisy(mode=1), {"mode": 1}), ZERO, {"that of sums": statistics}),
        ("two tensors", holding(a, b), both, {"the first one's": one}),
        ("two tensors, swapped", holding(b, a), both, {"their own order": topic_of(b, a)}),
        ("another name and shape", holding(a, tensors=renamed), one, {}),
        ("equal tensors", holding(a, a), one, {"each one's digest": topic_of(a, a)}),
        ("tied tensors", holding(a, tensors=tied), one, {"each one's digest": topic_of(a, a)}),
        ("an empty tensor", holding(a, b""), empty, {"without its digest": one}),
        (
            "a wider reference",
            holding(wide, tensors=[W], dtype=3),
            topic_of(wide),
            {"the layout's dtype": topic_of(narrow)},
        ),
    ]:
        setup |= OWN if "entries" in changes else {}
        good = step("announcement", Draft(**changes, topic=right).announcement)
        add("A14", name, "client", good, **setup)
        for fault, topic in wrong.items():
            bad = step("announcement", Draft(**changes, topic=topic).announcement, code="malformed")
            add("A14", f"{name}, {fault}", "client", bad, good, **setup)
    offered("- A9", "other limit, before the topic", {"limit": 32.0, "topic": OTHER}, "policy")
    bad = step("announcement", Draft(topic=OTHER).announcement, code="malformed")
    Round().add("A14", "another topic, before the record", "client", bad)


def defaults():
    """Each round is refused just below the default, and accepted at it."""
    six = {"roster": MANY[:6]}
    for name, changes, least, setup in [
        ("three clients", {"roster": ROSTER[:3]}, 3, {}),
        ("c of 2", {"c": 2}, 3, {}),
        ("c of 2, a holder on the roster", {"c": 2, "roster": ROSTER + COMMITTEE[2:3]}, 4, {}),
        ("a sum", {"mode": 1}, 4, {}),
        ("a private sum", noisy(mode=1), 3, OWN),
        ("six clients", six, 4, {}),
        ("seven clients", {"roster": MANY[:7]}, 4, {}),
        ("six robust clients", ROBUST | six, 4, {}),
        ("six in buckets", ROBUST | six | {"reducer": 1}, 3, {}),
    ]:
        known = [member.hex() for member in changes.get("roster", ROSTER)]
        for count, code in (least - 1, "policy"), (least, None):
            stated = changes | {"min_clients": count, "quorum": least}
            own = agreeing(stated) | setup | {"min_clients": None, "known": known}
            offered("P12 A7", f"by default, {count} for {name}", stated, code, **own)


SECTIONS = fields, waivers, topics, defaults
