"""A private round's parameters, and its sum."""

import math
import struct

from reference.fields import identity

from .asking import REFUSED, linear
from .rounds import (
    ALONE,
    COMMITTEE,
    COUNT,
    MEAN,
    ROBUST,
    ROSTER,
    SERVER,
    THREE,
    Draft,
    Round,
    W,
    add,
    extension,
)
from .suite import step

OWN = {"noise": [2.0, 1]}


def entry(z=2.0, t=1, more=b""):
    return struct.pack("<HIdI", 2, 12 + len(more), z, t) + more


def noisy(z=2.0, t=1, **changes):
    return {"tensors": [W], "entries": [entry(z, t)]} | changes


def proposals():
    server, short = [identity(SERVER)], struct.pack("<HId", 2, 8, 2.0)
    swapped = b"\2" + extension(3, bytes(38)) + entry()
    for label, name, changes, code in [
        ("F1", "noise without t", noisy(entries=[short]), "truncated"),
        ("F2", "a byte after t", noisy(entries=[entry(more=b"\0")]), "malformed"),
        ("P2", "noise twice", noisy(entries=[entry()] * 2), "version"),
        ("P2", "noise after the safeguards", noisy(extensions=swapped), "version"),
        *(("P13", f"z of {z}", noisy(z), "malformed") for z in (0.0, 0.009, 10_001.0, math.nan)),
        *(("P13", f"t of {t}", noisy(t=t), "malformed") for t in (0, 2)),
        ("P13", "private and robust", noisy(**ROBUST), "malformed"),
        ("P13", "private and declared", noisy(declared=1), "malformed"),
        ("P13", "private with a degree of 2", noisy(degrees=[2] * 4), "malformed"),
        ("P14", "two key holders", noisy(roster=ROSTER + COMMITTEE[:2], c=2), "malformed"),
        ("P14", "one, and the server", noisy(roster=ROSTER + COMMITTEE[:1] + server), "malformed"),
    ]:
        d = Draft(**changes)
        add(label, name, "key-holder", step("proposal", d.proposal, code=code))
        add(label, name, "client", step("announcement", d.announcement, code=code))
    both = {"roster": ROSTER + server, "committee": server + COMMITTEE[:2]}
    for label, name, z, t, changes in [
        *(("P13", f"z of {z}", z, 1, {}) for z in (0.01, 10_000.0)),
        ("P14", "three key holders, c of 1", 2.0, 1, {"roster": ROSTER + COMMITTEE[:3]}),
        ("P14", "two, and t of 2", 2.0, 2, THREE | {"roster": ROSTER + COMMITTEE[:2], "c": 2}),
        ("P14", "the server as a key holder", 2.0, 1, both),
    ]:
        own = {"noise": [z, t], "min_clients": t + 1}
        Round(**noisy(z, t, **changes)).add(label, name, "client", **own)


def announcements():
    bounded = {"tensors": [W, (b"v", 2, 0, 1, (3,))]}
    bounded["described"] = b"\1" + struct.pack("<HI2d", 1, 16, 0.5, 64)
    counts = [(b"x", 8, 3, 0, (1,))]
    for label, name, changes, setup, code in [
        ("P2", "noise in the description", {"described": b"\1" + entry()}, OWN, "version"),
        ("A11", "bounds if private", noisy(**bounded), OWN, "malformed"),
        ("A12", "integers, no reference", noisy(tensors=[W, COUNT]), OWN, "malformed"),
        ("A12", "a mean of integers", noisy(tensors=counts, reference=b"1" * 32), OWN, "malformed"),
        ("A12", "a sum of integers", noisy(tensors=counts, mode=1), OWN | {"mode": 1}, None),
        ("A9", "noise not held", noisy(), {}, "policy"),
        ("A9", "noise not stated", {"tensors": [W]}, OWN, "policy"),
        ("A9", "other z", noisy(1.0), OWN, "policy"),
        ("A9", "other t", noisy(t=2, min_clients=3, quorum=3), OWN, "policy"),
        ("A9", "other clipping norm", noisy(limit=128.0), OWN, "policy"),
    ]:
        expect = {"code": code} if code else {}
        announced = step("announcement", Draft(**changes).announcement, **expect)
        add(label, name, "client", announced, **setup)


def sums():
    """κ is ½, so L is 11 and β is 21, and a deviation is 64 steps, or 128·(1 + 2^-20)."""
    r = Round(**noisy(tensors=[W, MEAN], **ALONE))
    r.setup |= OWN
    most, unit = 2 * 11 * 64, 128 * (1 + 2**-20)
    values = {"w": [(11 + 1 / 128) * unit, -11 * unit], "x.running_mean": [unit / 2]}
    for name, steps, expect in [
        ("private, at the limits", [most + 1, -most, 64], {"values": values}),
        ("private, above the limit", [0, 0, most + 2], REFUSED),
    ]:
        x = linear(r, steps)
        x.case("D3", name, x.handed(), x.stating([0], **expect))


SECTIONS = proposals, announcements, sums
