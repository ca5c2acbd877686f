"""What the vectors are made with: steps, the faults of any message, and the files."""

import json
import lzma
import re
import struct
from functools import cache
from hashlib import sha256
from pathlib import Path

from reference.fields import blob, identity
from reference.messages import REQUESTS, RESERVED, STANDING_ALONE, UPLOAD, digest, sign

FOLDER, OTHER = Path(__file__).parents[1] / "vectors", sha256(b"other").digest()
SUBJECTS = (
    "proposal", "announcement", "upload", "query", None, "sum", "release", "offer",
    "share commitment", "shares", "answer",
)  # fmt: skip


def layout(container, tensors):
    """Return a layout's bytes. Each tensor is its name, dtype, kind, owner and shape."""
    return struct.pack("<BI", container, len(tensors)) + b"".join(
        blob(name) + struct.pack(f"<BBIB{len(shape)}Q", *fields, len(shape), *shape)
        for name, *fields, shape in tensors
    )


def patch(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def step(name, *messages, **expect):
    return {"step": name, "messages": messages, "expect": expect}


class Suite:
    """Collects the vectors. `keys` sign their messages, and `stranger` has no role in them."""

    def __init__(self, keys, stranger):
        self.stranger = stranger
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
        return sign(**fields | changes)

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
        yield "F3", "subject 11", edit(message, subject=11), "malformed"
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
            pieces = re.split(rb"(\0{64}\0*)", data)
            messages[key := sha256(data).hexdigest()[:8]] = [
                len(piece) if i % 2 else piece.hex() for i, piece in enumerate(pieces) if piece
            ]
            return key

        lines = ",\n".join(json.dumps(vector, default=name) for vector in self.vectors)
        head = f'"version": 2,\n"parties": {json.dumps(parties)}'
        return f'{{{head},\n"vectors": [\n{lines}\n]}}\n', json.dumps(messages)


def write(vectors, messages):
    (FOLDER / "vectors.json").write_text(vectors)
    (FOLDER / "messages.json.xz").write_bytes(lzma.compress(messages.encode()))
