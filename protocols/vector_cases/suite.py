"""What the vectors are made with: steps, the faults of any message, and the files."""

import json
import lzma
import re
import struct
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from reference import query, ring
from reference.fields import blob, identity
from reference.messages import RELEASE, REQUESTS, RESERVED, STANDING_ALONE, UPLOAD, digest, sign
from reference.parameters import cut_by_counts
from reference.primitives import ROW, U, conj, pack, seal
from reference.ring import N, P

FOLDER, OTHER = Path(__file__).parents[1] / "vectors", sha256(b"other").digest()
SUBJECTS = (
    "proposal", "announcement", "upload", "query", None, "sum", "release", "offer",
    "share commitment", "shares", "answer", "ranges",
)  # fmt: skip


def layout(container, tensors):
    """Return a layout's bytes. Each tensor is its name, dtype, kind, owner and shape."""
    return struct.pack("<BI", container, len(tensors)) + b"".join(
        blob(name) + struct.pack(f"<BBIB{len(shape)}Q", *fields, len(shape), *shape)
        for name, *fields, shape in tensors
    )


def patch(data, at, new):
    return data[:at] + new + data[at + len(new) :]


@cache
def probes(round, seed, rank, counts, key):
    """Return the packed w of a key's 40 directions, by direction and then by x."""
    params = SimpleNamespace(id=bytes.fromhex(round), R=rank, r=3, segments=cut_by_counts(counts))
    a, directions = query.public(params, key), query.directions(params, key, bytes.fromhex(seed))
    return [list(map(pack, query.project(a, query.transformed(rho)))) for rho in directions]


@cache
def product_sum(text):
    """Return the packed Σ conj(a)·b that a piece stands for, from that piece's JSON."""
    piece = json.loads(text)
    total = np.zeros((piece["primes"], N), int)
    for seed, r, t, numbers in piece["terms"]:
        b, (positions, values) = np.zeros(N, object), zip(*numbers, strict=True)
        b[list(positions)] = values
        total[:r] += conj(U(bytes.fromhex(seed), r, t + 1)[t]) * ring.transform(b, r) % P[:r]
    return pack(total % P[: len(total)])


def expanded(piece):
    """Return the bytes that a piece of a stored message stands for."""
    if isinstance(piece, dict) and "sealed" in piece:
        content = b"".join(map(expanded, piece["sealed"]))
        return seal(bytes.fromhex(piece["key"]), piece["index"], content)
    if isinstance(piece, dict) and "terms" in piece:
        return product_sum(json.dumps(piece))
    if isinstance(piece, dict):
        source = piece["round"], piece["seed"], piece["rank"], tuple(piece["counts"]), piece["key"]
        return probes(*source)[piece["direction"]][piece["x"]]
    return bytes(piece) if isinstance(piece, int) else bytes.fromhex(piece)


def step(name, *messages, **expect):
    return {"step": name, "messages": messages, "expect": expect}


def literal(data):
    pieces = re.split(rb"(\0{64}\0*)", data)
    return [len(piece) if i % 2 else piece.hex() for i, piece in enumerate(pieces) if piece]


class Suite:
    """Collects the vectors. `keys` sign their messages, and `stranger` has no role in them."""

    def __init__(self, keys, stranger):
        self.stranger, self.recipes, self.seals, self.hashes = stranger, {}, {}, {}
        self.keys, self.vectors = {identity(key): key for key in keys}, []

    def add(self, label, name, role, *steps, **setup):
        codes = [(i, s["expect"]["code"]) for i, s in enumerate(steps) if "code" in s["expect"]]
        fails_at, code = codes[0] if codes else (None, None)
        vector = {"name": f"{label} {role}: {name}", "label": label, "fails_at": fails_at}
        self.vectors.append(vector | {"code": code, "role": role, "setup": setup, "steps": steps})

    def edit(self, message, **changes):
        """Return the message with other fields, validly signed."""
        fields = {"key": self.keys[message[38:70]], "subject": message[5], "body": message[114:-64]}
        fields |= {"round": message[6:38], "series": message[70:102]}
        fields |= {"index": int.from_bytes(message[102:106], "little")}
        edited = sign(**fields | changes)
        if message in self.seals and "body" not in changes:
            _, piece, *_ = self.seals[message]
            self.note_seal(edited, piece, len(expanded(piece)))
        return edited

    def w(self, params, key, seed, direction, x):
        """Return a packed w. It would not compress, so the files say how to compute it."""
        recipe = {"round": params.id.hex(), "seed": seed.hex(), "rank": params.R}
        recipe |= {"counts": params.counts, "key": key, "direction": direction, "x": x}
        self.recipes[data := expanded(recipe)] = recipe
        return data

    def hashed(self, primes, terms):
        """Return one packed polynomial of a hash, which would not compress either."""
        if not terms:
            return bytes(primes * ROW)
        data = expanded(recipe := {"primes": primes, "terms": terms})
        self.hashes[data] = recipe
        return data

    def with_hashes(self, data):
        """Return the pieces of bytes that may have such polynomials."""
        has_room = np.count_nonzero(np.frombuffer(data, "u1")) > ROW // 2
        for polynomial, recipe in self.hashes.items() if has_room else ():
            if (at := data.find(polynomial[:16])) >= 0 and data.startswith(polynomial, at):
                before, after = data[:at], data[at + len(polynomial) :]
                return [*self.with_hashes(before), recipe, *self.with_hashes(after)]
        return literal(data)

    def sealed(self, message, key, index, content):
        """Note that the body begins with this content, which would not compress once sealed."""
        piece = {"key": key.hex(), "index": index, "sealed": self.with_hashes(content)}
        self.note_seal(message, piece, len(content))
        return message

    def note_seal(self, message, piece, length):
        self.seals[message] = [message[:114].hex(), piece, *literal(message[114 + length :])]

    def pieces(self, data):
        """Yield a message's pieces. A w can only be a whole number of them before the signature."""
        start = 0
        for at in range((len(data) - 64) % (3 * ROW), len(data) - 64, 3 * ROW):
            if recipe := self.recipes.get(data[at : at + 3 * ROW]):
                yield from literal(data[start:at])
                yield recipe
                start = at + 3 * ROW
        yield from literal(data[start:])

    def after(self, head, part):
        return self.edit(part, series=digest(head))

    def envelope_faults(self, message):
        """Yield a label, a name, a faulty message and the code, for each fault of an envelope."""
        edit = self.edit
        yield "F1", "cut in the header", message[:50], "truncated"
        yield "F1", "cut in the signature", message[:-1], "truncated"
        yield "F1", "length of 2^63", patch(message, 106, struct.pack("<Q", 2**63)), "truncated"
        yield "F1", "body cut in a field", edit(message, body=message[114:117]), "truncated"
        yield "F2", "byte after the signature", message + b"\0", "malformed"
        yield "F3", "subject 12", edit(message, subject=12), "malformed"
        yield "E1", "other magic", patch(message, 0, b"SAMH"), "malformed"
        yield "E2", "version 1", patch(message, 4, b"\1"), "version"
        other = UPLOAD if message[5] != UPLOAD else RESERVED
        yield "E3", "other subject", edit(message, subject=other), "unexpected"
        yield "E4", "other sender", edit(message, key=self.stranger), "stranger"
        yield "E5", "altered body", patch(message, 114, bytes([message[114] ^ 1])), "signature"
        yield "E6", "other round", edit(message, round=OTHER), "wrong-round"
        if message[5] != UPLOAD:
            longer = edit(message, body=message[114:-64] + b"\0")
            yield "F2", "byte after the body", longer, "malformed"
        if message[5] in STANDING_ALONE:
            yield "E7", "a series", edit(message, series=OTHER), "malformed"
            yield "E7", "an index", edit(message, index=1), "malformed"

    def series_faults(self, head, *parts):
        edit, after = self.edit, self.after
        for label, name, message, code in self.envelope_faults(head):
            yield label, f"head, {name}", [message, *(after(message, p) for p in parts)], code
        yield "E9", "no messages", [], "missing"
        yield "E8", "head twice", [head, *parts, head], "order"
        if head[5] in REQUESTS:
            bad = edit(head, series=OTHER)
            yield "E8", "head with a series", [bad, *(after(bad, p) for p in parts)], "order"
        if parts:
            first, *rest = parts
            yield "E8", "part before the head", [first, head, *rest], "order"
            yield "E8", "part of another head", [head, edit(first, series=OTHER), *rest], "order"
            yield "E8", "part with another index", [head, edit(first, index=9), *rest], "order"
            yield "E9", "last part lost", [head, *parts[:-1]], "missing"
            for label, name, message, code in self.envelope_faults(first):
                yield label, f"part, {name}", [head, message, *rest], code

    def refuse_each(self, role, before, good, faults, **setup):
        """Add a vector for each fault. The valid step follows, since a refusal changes nothing."""
        subject = SUBJECTS[good["messages"][-1][5]]
        for label, name, messages, code in faults:
            messages = messages if isinstance(messages, list) else [messages]
            bad = step(good["step"], *messages, code=code)
            self.add(label, f"{subject}, {name}", role, *before, bad, good, **setup)

    def texts(self, parties):
        """Return the text of the vectors, and that of their messages."""
        messages = {}

        @cache
        def name(data):
            split = self.with_hashes if data[:6] == b"SAMG\2%c" % RELEASE else self.pieces
            messages[key := sha256(data).hexdigest()[:8]] = self.seals.get(data) or [*split(data)]
            return key

        lines = ",\n".join(json.dumps(vector, default=name) for vector in self.vectors)
        head = f'"version": 5,\n"parties": {json.dumps(parties)}'
        return f'{{{head},\n"vectors": [\n{lines}\n]}}\n', json.dumps(messages)


def write(vectors, messages):
    (FOLDER / "vectors.json").write_text(vectors)
    (FOLDER / "messages.json.xz").write_bytes(lzma.compress(messages.encode()))
