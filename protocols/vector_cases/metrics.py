"""Section 10, for a key holder and for the aggregator."""

import random
import struct

from reference import metrics
from reference.fields import ZERO, blob, flags, identity
from reference.messages import QUERY, SUM, write_long
from reference.parameters import offers_field
from reference.primitives import D, H

from .asking import REFUSED, answers, pending
from .rounds import (
    ALONE,
    CLIENTS,
    DOMINANCE,
    FIVE,
    FOUR,
    FRESH2,
    ROSTER,
    SERVER,
    STATED,
    SUITE,
    Round,
    add,
    edit,
)
from .suite import OTHER, patch, step

HOLDER, AGGREGATOR, LOSS = "key-holder", "aggregator", {"loss": 1.0}


def refused(request, code="round"):
    return step("metrics_request", *request, code=code)


def means(by_holder, **expect):
    return answers(by_holder, **expect) | {"step": "means"}


class Measured(Round):
    def message(self, client, values=LOSS, degree=1):
        draw = random.Random(client).randbytes
        return metrics.write(self.params, CLIENTS[client], values, degree, draw)

    def messages(self, *clients, **options):
        return [self.message(client, **options) for client in clients]

    def headed(self, degree, *names):
        """Return a message with this heading, whose shares have the right length."""
        body = struct.pack("<QB", degree, len(names)) + b"".join(map(blob, names))
        return edit(self.message(0), body=body + bytes(self.params.k * (32 * len(names) + 16)))

    def asked(self, messages, panel=None, offers=None, subject=SUM):
        offers = offers or self.offers
        body = offers_field(offers) + flags(panel or range(len(offers)), len(offers))
        body += struct.pack("<I", len(messages)) + b"".join(map(blob, messages))
        return write_long(SERVER, subject, body, D("metrics", self.params.id))

    def answered(self, request, holder=0):
        answer = H(b"".join(self.key_holder(holder).answer_metrics(request))).hex()
        return step("metrics_request", *request, answer=answer)

    def collected(self, messages, panel):
        """Return the aggregator's step for these messages, and the panel's answers."""
        request = self.asked(sorted(messages, key=lambda x: ROSTER.index(x[38:70])), panel)
        by_holder = {j: self.key_holder(j).answer_metrics(request) for j in panel}
        return step("metrics", *messages, **pending(SUM, dict.fromkeys(panel, request))), by_holder

    def gives(self, label, name, messages, expected):
        """Add a vector for the key holder's answer, and one for the means that come of it."""
        self.add(label, name, HOLDER, self.answered(self.asked(messages)))
        asking, by_holder = self.collected(messages, range(self.params.k))
        self.add(label, name, AGGREGATOR, asking, means(by_holder, means=expected))


def messages():
    r, stated, fixed = (
        Measured(**ALONE),
        Measured(**ALONE | STATED),
        Measured(**ALONE, degrees=[2] * 4),
    )
    good, many = r.message(0), [b"%02d" % i for i in range(33)]
    faults = [(r, *fault) for fault in SUITE.envelope_faults(good)]
    faults += [
        (r, "E6", "the round's own id", edit(good, round=r.params.id), "wrong-round"),
        (r, "F2", "byte after the shares", edit(good, body=good[114:-64] + b"\0"), "malformed"),
        (r, "K1", "zero secret", edit(good, series=ZERO), "malformed"),
        (r, "N1", "an index", edit(good, index=1), "malformed"),
        *((r, "N1", f"d of {d}", r.headed(d, b"a"), "malformed") for d in (0, 2**40 + 1)),
        (stated, "N1", "d above the cap", stated.headed(5001, b"a"), "malformed"),
        (fixed, "N1", "d that is not the fixed one", fixed.headed(1, b"a"), "malformed"),
        (r, "N1", "no names", r.headed(1), "malformed"),
        (r, "N1", "33 names", r.headed(1, *many), "malformed"),
    ]
    for name, names in {
        "names out of order": (b"b", b"a"),
        "a name twice": (b"a", b"a"),
        "an empty name": (b"",),
        "65 characters": (b"a" * 65,),
        "a name not in UTF-8": (b"a\xff",),
        **{f"U+{x:04X}": (chr(x).encode(),) for x in (0, 0x1F, 0x7F, 0x9F, 0x2028, 0x2029)},
    }.items():
        faults.append((r, "N2", name, r.headed(1, *names), "malformed"))
    for x, label, name, bad, code in faults:
        x.add(label, f"metrics, {name}", HOLDER, refused(x.asked([bad]), code))
        x.add(label, f"metrics, {name}", AGGREGATOR, step("metrics", bad, code=code))

    for label, name, x, values, degree in [
        ("N1", "32 names, and d of 2^40", r, {x.decode(): 1.0 for x in many[:32]}, 2**40),
        ("N1", "d at the cap", stated, LOSS, 5000),
        (
            "N2",
            "64 characters, and the edges",
            r,
            dict.fromkeys(["é" * 64, " ~\xa0\u2027"], 1.0),
            1,
        ),
        ("N2", "the order of bytes", r, {"\uffff": 1.0, "\U00010000": -1.0}, 1),
    ]:
        x.gives(label, name, x.messages(0, 1, values=values, degree=degree), values)


def requests():
    r = Measured(**FOUR)
    sent = first, second = r.messages(0, 1)
    (head,) = r.asked(sent)
    good, rekeyed = r.answered([head]), [r.offer(0, identity(FRESH2)), *r.offers[1:]]
    renamed = edit(first, body=first[114:-64].replace(b"loss", b"lost"))
    spoiled = edit(first, body=patch(first[114:-64], 17, bytes(16)))
    faults = [
        *SUITE.series_faults(head),
        ("A1", "offers out of order", r.asked(sent, offers=r.offers[::-1]), "malformed"),
        ("A1", "two offers of four", r.asked(sent, offers=r.offers[:2]), "malformed"),
        ("N3", "without its offer", r.asked(sent, offers=r.offers[1:]), "wrong-round"),
        ("N3", "another key of its own", r.asked(sent, offers=rekeyed), "wrong-round"),
        ("M2", "panel without it", r.asked(sent, [1, 2, 3]), "round"),
        ("M2", "panel too small", r.asked(sent, [0, 1]), "round"),
        ("N4", "messages out of order", r.asked([second, first]), "duplicate"),
        ("N4", "a client twice", r.asked([first, r.message(0, {"b": 1.0}), second]), "duplicate"),
        ("N5", "subject of a query", r.asked(sent, subject=QUERY), "wrong-round"),
        ("N5", "the round's own id", [edit(head, round=r.params.id)], "wrong-round"),
        ("N6", "a spoiled share", r.asked([spoiled, second]), "malformed"),
        ("N6", "another heading", r.asked([renamed, second]), "malformed"),
        ("N6", "another's shares", r.asked([first, edit(first, key=CLIENTS[1])]), "malformed"),
    ]
    for label, name, request, code in faults:
        label = "N5" if label == "E6" else label
        r.add(label, f"metrics request, {name}", HOLDER, refused(request, code), good)
    r.add("R2", "metrics after the end", HOLDER, good, step("abort"), refused([head]))
    r.add("N7", "one message more", HOLDER, good, refused(r.asked(r.messages(0, 1, 2))), good)
    changed = r.asked([first, r.message(1, {"loss": 2.0})])
    r.add("N7", "another message of a client", HOLDER, good, refused(changed))
    r.add("N7", "another panel", HOLDER, good, r.answered(r.asked(sent, [0, 2, 3])))
    r.add("N9", "the last holder", HOLDER, r.answered(r.asked(sent, [0, 2, 3]), 3), holder=3)
    r = Measured(**FIVE)
    small, whole = (r.asked(r.messages(0, 1), panel) for panel in ([0, 1, 2], None))
    r.add("M2", "metrics for three of five", HOLDER, refused(small), r.answered(whole))


def cohorts():
    r = Measured()
    sent = [
        r.message(0, {"a": 1.0, "b": 5.0, "c": -1e18}, 3),
        r.message(1, {"a": 2.0, "d": 1e-9}),
        r.message(3, {"c": -1e18, "d": 2e-9}, 2),
    ]
    r.gives("N9", "a cohort for each name", sent, {"a": 1.25, "c": -1e18, "d": 1.67e-9})
    for name, changes, degrees, is_cohort in DOMINANCE:
        x = Measured(**ALONE | changes)
        sent = [x.message(client, degree=degree) for client, degree in enumerate(degrees)]
        x.gives("N9", name, sent, LOSS if is_cohort else {})


def repeats():
    """The clients 0 to 2 have sent a loss in the first round. The second has another label."""
    topic, named = {"topic": OTHER}, {"may_reveal": ROSTER[2:3]}
    absent = {"offers": lambda d: d.offers[:3]}
    for name, changes, later, clients, options, is_allowed in [
        ("the same cohort", topic, {}, (0, 1, 2), {"values": {"loss": 2.0}}, True),
        ("the same cohort, other counts", topic, {}, (0, 1, 2), {"degree": 2}, False),
        ("one client fewer", topic, {}, (0, 1), {}, False),
        ("one client more", topic, {}, (0, 1, 2, 3), {}, False),
        ("too few for a cohort", topic, {}, (0,), {}, True),
        ("another name", topic, {}, (0, 1), {"values": {"gain": 1.0}}, True),
        ("another topic", topic, {"topic": H(b"")}, (0, 1), {}, True),
        ("no topic", {}, {}, (0, 1), {}, True),
        ("the one may be revealed", topic | named, {}, (0, 1), {}, True),
        ("one of two may be revealed", topic | named, {}, (0, 1, 3), {}, False),
        ("to be revealed, without every offer", topic | named | FOUR, absent, (0, 1), {}, False),
    ]:
        first = Measured(**ALONE | changes | {"c": int("committee" in changes)})
        r = Measured(**first.changes | later | {"label": b"round 2"})
        before = *first.openings[HOLDER], first.answered(first.asked(first.messages(0, 1, 2)))
        request = r.asked(r.messages(*clients, **options))
        pinned = refused(r.asked(r.messages(0, 1, 2)))
        steps = [r.answered(request)] if is_allowed else [refused(request), pinned]
        add("N8", name, HOLDER, *before, *r.openings[HOLDER], *steps, **r.setup)
    for name, changes in ("one other count", {}), ("one other count, which may be revealed", named):
        first, r = (Measured(**ALONE | topic | changes, label=x) for x in (b"round 1", b"round 2"))
        before = *first.openings[HOLDER], first.answered(first.asked(first.messages(0, 1, 2)))
        request = r.asked([*r.messages(0, 1), r.message(2, degree=2)])
        last = r.answered(request) if changes else refused(request)
        add("N8", name, HOLDER, *before, *r.openings[HOLDER], last, **r.setup)


def results():
    r = Measured(**FOUR)
    asking, by_holder = r.collected(r.messages(1, 0), [0, 1, 2])
    (head,), good = by_holder[0], means(by_holder, means=LOSS)
    faults = [
        *SUITE.series_faults(head),
        ("E6", "the round's own id", [edit(head, round=r.params.id)], "wrong-round"),
        ("R3", "to another request", [edit(head, series=OTHER)], "wrong-round"),
    ]
    for label, name, bad, code in faults:
        steps = asking, means(by_holder | {0: bad}, code=code), good
        r.add(label, f"metrics answer, {name}", AGGREGATOR, *steps)
    silent = means({j: by_holder[j] for j in (0, 2)}, **REFUSED)
    r.add("N10", "a member is silent", AGGREGATOR, asking, silent, good)

    # A value of 0 has no blur, so what is added to the answer is exactly the total.
    r = Measured(**ALONE)
    asking, by_holder = r.collected(r.messages(0, 1, values={"a": 0.0, "b": 0.0}), [0])
    (head,), most = by_holder[0], 1001 * 10**15
    for name, shifts, expected in [
        ("just within the limits", (most - 1000, 1000 - most), {"a": 1e18, "b": -1e18}),
        ("above the limit", (most + 1000, 0), {"b": 0}),
        ("below the limit", (0, -most - 1000), {"a": 0}),
        ("three digits", (12349, -12351), {"a": 12300, "b": -12400}),
    ]:
        numbers = (int.from_bytes(head[at : at + 32], "little") for at in (115, 147))
        body = metrics.pack(x + shift * 2**101 for x, shift in zip(numbers, shifts, strict=True))
        shifted = means({0: [edit(head, body=b"\0" + body)]}, means=expected)
        r.add("N11", name, AGGREGATOR, asking, shifted)


SECTIONS = messages, requests, cohorts, repeats, results
