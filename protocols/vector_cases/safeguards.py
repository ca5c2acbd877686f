"""Section 3: a proposal's safeguards, and the min_clients that a party asks for by default."""

from .opening import offered
from .private import OWN, noisy
from .rounds import (
    COMMITTEE,
    MANY,
    MEAN,
    ROBUST,
    ROSTER,
    Draft,
    W,
    add,
    agreeing,
    extension,
)
from .suite import step


def fields():
    def content(data):
        return {"extensions": b"\1" + extension(3, data)}

    low, high = sorted(ROSTER[:2])
    two, ranked = ROBUST | {"keys": 2, "tensors": [W, MEAN]}, ROBUST | {"roster": MANY[:33]}
    for label, name, changes, code in [
        ("F1", "safeguards without the counts", content(bytes(5)), "truncated"),
        ("F1", "2^31 identities to reveal", content(b"\0\0\0\0\x80\0"), "truncated"),
        ("F2", "a byte after the counts", content(bytes(7)), "malformed"),
        ("F3", "allow_dominance of 2", {"allow_dominance": 2}, "malformed"),
        ("P2", "safeguards twice", {"entries": [extension(3, bytes(6))]}, "version"),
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
    described = {"described": b"\1" + extension(3, bytes(6))}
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


SECTIONS = fields, waivers, defaults
