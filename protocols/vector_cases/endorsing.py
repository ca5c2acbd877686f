"""Section 7, for a verifier that takes the word of its witnesses. It is client 0."""

import struct

from reference.endorsements import Claim, endorse
from reference.fields import ZERO, flags, identity
from reference.primitives import H

from .ranges import SINGLE
from .releasing import FALSE, ONE, linear_sum, series, under
from .rounds import ALONE, AUTOMATIC, CLIENTS, ROBUST, ROSTER, SERVER, STRANGER, Round, add, tensors
from .suite import OTHER, patch, step

ROLE, CLAIM = "verifier", Claim(H(b"first"), 7, H(b"model"), H(b"context"))


def knowing(*clients, **setup):
    return {"known": [ROSTER[client].hex() for client in clients]} | setup


# A name, the verifier's setup, the signers, and whether those are enough.
SIGNERS = [
    ("two witnesses", knowing(0, 1, 2, 3), (1, 2), True),
    ("one witness", knowing(0, 1, 3), (1, 2), False),
    ("one witness, and c of 0", knowing(0, 1, 3, c=0), (1, 2), False),
    ("itself, and no witness", knowing(0, 2, 3), (0, 1), True),
    ("two witnesses, and c of 2", knowing(1, 2, 3, c=2, min_clients=3), (1, 2), False),
    ("three witnesses, and c of 2", knowing(1, 2, 3, c=2, min_clients=3), (1, 2, 3), True),
    ("as many as its min_clients", knowing(1, 2, 3, c=2), (1, 2), True),
    ("its only witness", knowing(0, 1), (1, 2), True),
    ("it knows only itself", knowing(0), (1, 2), False),
]


def witnesses():
    r = Round(**ALONE | ROBUST | {"reducer": 1})
    for name, setup, clients, is_enough in SIGNERS:
        commitments = b"".join(map(r.commitment, clients))
        sent = series(r, flags(clients, 4) + commitments + struct.pack("<2f", 0.5, -2))
        expect = {"values": {"w": [0.5, -2]}} if is_enough else {"code": FALSE}
        add("V10", name, ROLE, step("verify", r.announcement, *sent, **expect), **setup)

    whole, degrees = Round(**ALONE | AUTOMATIC | tensors((*SINGLE, 257))), {1: 1, 2: 1, 3: 1}
    stated = linear_sum(whole.staged(whole.params.stating()), [ONE], degrees)
    r, ranges = under(whole, degrees, [128], [27])
    sent = series(r, stated + linear_sum(r, [[5 * 2**22]], {1: 1, 2: 1}), ranges=ranges)
    for name, setup, expect in [
        ("two witnesses in each sum", knowing(1, 2), {"values": {"0": [0.5] + [0] * 256}}),
        ("two that have stated, and one that has uploaded", knowing(1, 3), {"code": FALSE}),
    ]:
        add("V10", name, ROLE, step("verify", r.announcement, *sent, **expect), **setup)
    r = Round(**ALONE, reference=OTHER)
    refused = step("verify", r.announcement, *series(r), code="mismatch")
    add("A8", "a reference that it lacks", ROLE, refused)


def signed(key, aggregator=SERVER, **changes):
    return endorse(key, identity(aggregator), CLAIM._replace(**changes))


def case(name, endorsements, is_enough, **setup):
    claim, expect = struct.pack("<32sQ32s32s", *CLAIM), {} if is_enough else {"code": FALSE}
    add("V11", name, ROLE, step("endorsements", claim, *endorsements, **expect), **setup)


def endorsements():
    for name, setup, clients, is_enough in SIGNERS:
        case(name, [signed(CLIENTS[client]) for client in clients], is_enough, **setup)
    first, second = signed(CLIENTS[1]), signed(key := CLIENTS[2])
    faults = {
        "the same again": first,
        "a stranger's": signed(STRANGER),
        "the aggregator's": signed(SERVER),
        "one for another aggregator": signed(key, STRANGER),
        "one of another round": signed(key, number=6),
        **{
            f"one with another {x}": signed(key, **{x: ZERO}) for x in ("first", "model", "context")
        },
        "one that is not signed": second[:-64] + bytes(64),
        "one in its own name that is forged": patch(second, 5, ROSTER[0]),
        "one that is cut": second[:-1],
        "one with a byte more": second + b"\0",
        "one of version 2": (x := patch(second[:-64], 4, b"\2")) + key.sign(x + identity(SERVER)),
    }
    for name, bad in faults.items():
        case(f"one, and {name}", [first, bad], False)
    case("none", [], False)
    case("two, beside some that do not verify", [*faults.values(), second], True)


SECTIONS = witnesses, endorsements
