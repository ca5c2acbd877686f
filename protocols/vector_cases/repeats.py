"""Section 6: sums on a topic that has had one, at the key holder and at the aggregator."""

import struct

from reference.fields import ZERO, blob
from reference.messages import SUM
from reference.primitives import H
from reference.repeats import BY_KEY, LINEAR, sums_field

from .asking import REFUSED, Closed, answers, pending
from .holding import ROLE, Held, refused
from .private import noisy
from .rounds import (
    ALONE,
    COMMITTEE,
    FOUR,
    MANY,
    MEAN,
    ROBUST,
    ROSTER,
    STATED,
    THREE,
    Round,
    W,
    add,
    edit,
)
from .suite import OTHER, step

TOPIC = {"topic": OTHER}  # a key holder takes it as given, even without a reference
PARAMETERS, STATISTICS = BY_KEY


def served(weights, name=LINEAR):
    """Return a served sum. The weights are by position in MANY, and one of 0 is no client."""
    return name, tuple(sorted((MANY[i], weight) for i, weight in enumerate(weights) if weight))


def remember(*sums, topic=OTHER):
    return step("remember", topic, sums_field(sorted(sums)))


def malformed():
    """Yield a name and a sums field, for each fault of [R4]."""
    low, high = sorted(MANY[4:6])
    pairs = (low, 1), (high, 1)
    for name, sums in {
        "a sum of no clients": [(LINEAR, ())],
        "identities out of order": [(LINEAR, pairs[::-1])],
        "an identity twice": [(LINEAR, ((low, 1), (low, 2)))],
        "a weight of 0": [(LINEAR, ((low, 1), (high, 0)))],
        "a name not in UTF-8": [(b"\xff", pairs)],
        "a sum twice": [(LINEAR, pairs)] * 2,
        "names out of order": [(PARAMETERS, pairs), (LINEAR, pairs)],
        "weights out of order": [(LINEAR, ((low, 256),)), (LINEAR, ((low, 1),))],
        "the longer sum first": [(LINEAR, pairs), (LINEAR, pairs[:1])],
    }.items():
        yield name, sums_field(sums)


def fields():
    r = Held(**ALONE)
    start, many = r.start([0, 1, 2], None), struct.pack("<I", 2**31)
    faults = [("R4", name, field, "malformed") for name, field in malformed()]
    faults += [
        ("F1", "no sums field", b"", "truncated"),
        ("F1", "2^31 sums", many, "truncated"),
        ("F1", "2^31 clients", struct.pack("<I", 1) + blob(LINEAR) + many, "truncated"),
    ]
    requests = [(*x, r.request(SUM, start + field), code) for *x, field, code in faults]
    r.refuse_each(ROLE, [r.handed], r.summed(r.sum()), requests)
    ordered = [served([1]), served([1, 1]), served([256]), served([1], b"other")]
    r.case("R4", "in order, and no topic", r.summed(r.sum(earlier=sorted(ordered))))
    r.case("S1", "other earlier sums", r.summed(r.sum()), refused(r.sum(earlier=ordered[:1])))

    x = Closed(r := Round(**ALONE), r.uploads(0, 1))
    (head,) = x.opened(0, [0, 1])
    for label, name, field, code in faults:
        bad = answers({0: [edit(head, body=head[114:-68] + field)]}, code=code)
        x.case(label, f"answer, {name}", bad, x.handed(**pending(SUM, x.sum([0]))))


def repeated(r, label, name, before, *steps):
    """Add a vector whose key holder has had the steps `before`, ahead of this round's proposal."""
    handed = step("request", *r.shares(r.items))
    add(label, name, ROLE, *before, *r.openings[ROLE], handed, *steps, **r.setup)


def memories():
    """The second round has another label, and the same round key."""
    referring = {"reference": OTHER}
    for name, changes, later, has_topic in [
        ("the same topic", TOPIC, {}, True),
        ("the same topic, another reference", TOPIC, {"reference": H(b"")}, True),
        ("the same reference, another topic", TOPIC | referring, {"topic": H(b"")}, False),
        ("the same reference, no topic", referring, {}, False),
        ("a sum of another layout", {"mode": 1}, {"tensors": [W]}, True),
        ("a sum without a topic", {"mode": 1, "topic": ZERO}, {}, False),
        ("private rounds", noisy(**referring), {}, False),
        ("private rounds with a topic", noisy(**TOPIC), {}, True),
    ]:
        first, r = Held(**ALONE | changes), Held(**ALONE | changes | later | {"label": b"round 2"})
        before = *first.openings[ROLE], first.handed, first.summed(first.sum())
        earlier = [served([1, 1, 1])] * has_topic
        r.twin = r.key_holder(0, {r.params.topic: [set(earlier)]})
        handed, fewer = r.answered(r.shares(r.items)), r.sum([0, 1])
        steps = [refused(fewer), r.summed(r.sum())] if has_topic else [r.summed(fewer)]
        add("S7", name, ROLE, *before, *r.openings[ROLE], handed, *steps, **r.setup)

    r = Held(**ALONE | TOPIC)
    apart, further, own = served([0] * 4 + [1, 1]), served([0] * 6 + [1, 1]), served([1, 1, 1])
    whole, good = sorted([apart, further]), r.summed(r.sum())
    steps = refused(r.sum(earlier=[apart])), r.summed(r.sum(earlier=whole))
    repeated(r, "S7", "one of two is left out", [remember(apart), remember(further)], *steps)
    other = refused(r.sum(earlier=[served([0] * 4 + [2, 2])]))
    repeated(r, "S7", "one is stated with other weights", [remember(apart)], other)
    repeated(r, "S7", "another topic's", [remember(apart, topic=H(b""))], good)
    r.case("S7", "another sum since its offer", remember(apart), refused(r.sum(earlier=[apart])))
    r.case("S7", "this sum since its offer", remember(own), good)
    four = Held(**FOUR | TOPIC)
    panels = (four.summed(four.sum(panel=panel)) for panel in ([0, 1, 2], [0, 1, 3]))
    four.case("S7", "this sum for another panel", *panels)


def linear():
    """The key holder has served none of the earlier sums. The request has the clients 0 to 2."""
    named, dominant = {"may_reveal": ROSTER[3:]}, [1, 1, 1, 0, 2001, 2000, 100]
    for name, changes, earlier, is_hidden in [
        ("the same cohort", THREE, [[1, 1, 1]], True),
        ("the same cohort, other counts", THREE, [[5, 6, 7]], False),
        ("the same cohort, counts in proportion", THREE, [[5, 5, 5]], True),
        ("one other count", THREE, [[1, 1, 2]], False),
        (
            "other counts, which may be revealed",
            THREE | {"may_reveal": sorted(ROSTER[:3])},
            [[5, 6, 7]],
            True,
        ),
        ("one client fewer", THREE, [[1, 1, 1, 1]], False),
        ("one client more", THREE, [[1, 1]], False),
        ("two clients fewer", THREE, [[1] * 5], False),
        ("three clients fewer", THREE, [[1] * 6], True),
        ("two in common", THREE, [[0, 1, 1, 0, 1, 1, 1]], False),
        ("none in common", THREE, [[0, 0, 0, 1, 1, 1]], True),
        ("three sums, each three apart", THREE, [[1] * 7, [1] * 3 + [0] + [1] * 6], False),
        ("the three have 5%", THREE, [[1, 1, 1, 0, 2000, 2000, 100]], True),
        ("one of the three dominates", THREE, [dominant], False),
        ("dominance is allowed", THREE | {"allow_dominance": 1}, [dominant], True),
        ("min_clients of 2, one fewer", {}, [[1] * 4], False),
        ("min_clients of 2, two fewer", {}, [[1] * 5], True),
        ("the one may be revealed", THREE | named, [[1] * 4], True),
        ("one of two may be revealed", THREE | named, [[1] * 5], False),
    ]:
        r = Held(**ALONE | TOPIC | changes)
        total = r.sum(earlier=sorted(map(served, earlier)))
        r.case("S8", name, *[r.summed(total)] if is_hidden else [refused(total), r.summed(r.sum())])
    r = Held(**ALONE | TOPIC | {"min_clients": 4, "quorum": 4})
    total = r.sum(range(4), earlier=[served([1] * 7)])
    r.case("S8", "min_clients of 4, three fewer", r.summed(total))
    r = Held(stated=(3, 3, 5, 5), **ALONE | TOPIC | STATED)
    pairs, alone = (r.sum(range(4), earlier=[served(x)]) for x in ([3, 3, 7, 7], [3, 3, 5, 7]))
    r.case("S8", "min_clients of 2, one other count", refused(alone))
    r.case("S8", "min_clients of 2, two counts that change alike", r.summed(pairs))
    r = Held(offers=lambda d: d.offers[:3], **FOUR | TOPIC | named)
    total = r.sum(earlier=[served([1] * 4)])
    r.case("S8", "to be revealed, without every offer", refused(total))
    both = {"may_reveal": sorted([ROSTER[3], COMMITTEE[3]])}
    r = Held(offers=lambda d: d.offers[:3], **FOUR | TOPIC | both)
    total = r.sum(earlier=[served([1] * 4)])
    r.case("S8", "to be revealed, and so is the key holder without an offer", r.summed(total))
    r = Held(stated=(3, 4, 5), **ALONE | TOPIC | STATED)
    steps = refused(r.sum([0, 1])), r.summed(r.sum())
    repeated(r, "S7", "a linear sum has the sample counts", [remember(served([3, 4, 5]))], *steps)


def robust():
    """The request has the weights 2, 3, 4 and 0 under key 0, and 1, 1, 1 and 1 under key 1."""
    two = {"keys": 2, "tensors": [W, MEAN]}
    r, clients = Held(**ROBUST | ALONE | TOPIC | THREE | two), range(4)
    measured, entries = r.answered(r.query(clients)), [(0, W) for W in (2, 3, 4, 0, 1, 1, 1, 1)]
    for name, earlier, is_hidden in [
        ("weights in the same proportions", served([4, 6, 8], PARAMETERS), True),
        ("other weights", served([2, 3, 3], PARAMETERS), False),
        ("other weights under key 1", served([2, 3, 4], STATISTICS), False),
        ("three even ones fewer", served([2, 3, 4, 0, 4, 2, 2], PARAMETERS), True),
        ("three uneven ones fewer", served([2, 3, 4, 0, 5, 3, 2], PARAMETERS), False),
        ("a linear sum, unlike key 1's", served([2, 3, 4]), False),
        ("a linear sum of others", served([0] * 4 + [1, 9, 9]), True),
    ]:
        total = r.sum(clients, None, entries, [earlier])
        r.case("S8", name, measured, r.summed(total) if is_hidden else refused(total))
    before = remember(served([2, 3, 4], PARAMETERS), served([1] * 4, STATISTICS))
    steps = refused(r.sum(clients, None, [(0, 1)] * 8)), r.summed(r.sum(clients, None, entries))
    repeated(r, "S7", "a robust request's own sums", [before], measured, *steps)
    r = Held(**ROBUST | ALONE | TOPIC)
    total = r.sum(entries=[(0, 1)] * 3, earlier=[served([1], STATISTICS)])
    r.case("S8", "a group without a new sum", r.answered(r.query()), r.summed(total))


def aggregators():
    """These rounds are in mode sum, so they have a topic. No other request would meet [S8]."""
    r = Round(mode=1, **FOUR)
    x, same = Closed(r, r.uploads(0, 1, 3)), served([1, 1, 0, 1])
    apart, further = served([0] * 4 + [1, 1]), served([0] * 6 + [1, 1])
    for name, sums, panel, earlier in [
        ("c holders report a sum", {0: [apart]}, [1, 2, 3], []),
        ("c + 1 report a sum", {0: [apart], 3: [apart]}, [0, 1, 2], [apart]),
        ("the fewest doubtful sums", {0: [apart, further], 1: [same]}, [1, 2, 3], [same]),
    ]:
        asked = pending(SUM, x.sum(panel, earlier=earlier), rejected=[])
        x.case("H7", name, x.handed(served=sums, **asked))
    asked, sums = pending(SUM, x.sum([1, 2, 3], [0, 3]), rejected=[1]), {0: [apart]}
    x.case("H7", "doubtful sums come first", x.handed(None, {1: [1]}, sums, **asked))
    x.case("H8", "doubtful sums come first", x.handed(None, {1: [0, 1]}, sums, **REFUSED))
    before = {0: [served([1, 1, 1])]}
    x = Closed(r := Round(mode=1, **ALONE), r.uploads(0, 1))
    x.case("S8", "one client fewer", x.handed(served=before, **REFUSED), x.handed(**REFUSED))
    x.case("S8", "one other count", x.handed(served={0: [served([1, 2])]}, **REFUSED))
    asked = pending(SUM, x.sum([0], earlier=[doubled := served([2, 2])]))
    x.case("S8", "counts in proportion", x.handed(served={0: [doubled]}, **asked))
    x = Closed(r := Round(mode=1, may_reveal=ROSTER[2:3], **ALONE), r.uploads(0, 1))
    asked = pending(SUM, x.sum([0], earlier=before[0]))
    x.case("S8", "the one may be revealed", x.handed(served=before, **asked))


SECTIONS = fields, memories, linear, robust, aggregators
