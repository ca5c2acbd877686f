"""Section 5, for the aggregator: the segments that it holds, and the close."""

import numpy as np

from . import encoding, hashing, shares
from .fields import ZERO, Reader, Refusal, need
from .messages import UPLOAD, envelope
from .primitives import K, seal, secret
from .shares import FIELDS


class Intake:
    """It takes the statements or the uploads, by the stage of `params`."""

    def __init__(self, params, sealing, stated=None):
        """`stated` maps the clients that the ranges count to their sample counts."""
        self.params, self.sealing, self.stated = params, sealing, stated
        self.lengths = [encoding.length(params, segment) for segment in params.segments]
        self.lengths.append(sum(shares.bundle_lengths(params)) if params.segments else 8)
        # By client index: the upload's (degree, attempt, series), and its segments' bytes.
        self.uploads, self.segments = {}, {}

    def receive(self, data):
        """Take an upload message, and return whether the sender's upload is now complete."""
        params = self.params
        m = envelope(data, [UPLOAD], params.roster, params.id)
        r, client = Reader(m.body), params.roster.index(m.sender)
        sealed, fields = r.take(max(len(m.body) - FIELDS.size, 0)), r.take(FIELDS.size)
        upload = degree, attempt, _ = *FIELDS.unpack(fields), m.series
        need(self.lengths[m.index : m.index + 1] == [len(sealed)], "wrong-layout", "U2")
        need(params.allows(client, degree), "degree", "U3")
        need(self.stated is None or self.stated.get(client) == degree, "degree", "G4")
        need(secret(self.sealing, m.series), "malformed", "U4")
        key = K("secagg upload 2", params.id, m.sender, self.sealing, m.series)
        content = seal(key, m.index, sealed)
        if 0 < m.index == len(params.segments):
            self.check_commitment(m, fields, shares.read_bundle(params, content))
        before, held = self.uploads.get(client, upload), self.segments.get(client, {})
        need(len(held) < len(self.lengths) or params.stage == ZERO, "duplicate", "U6")
        if upload != before:
            need(attempt > before[1], "attempt", "U7")
            held = {}
        need(m.index not in held, "duplicate", "U6")
        self.uploads[client], self.segments[client] = upload, held | {m.index: content}
        return len(held) + 1 == len(self.lengths)

    def check_commitment(self, m, fields, bundle):
        try:
            stated = shares.read_commitment(self.params, bundle.commitment, [m.sender])
        except Refusal:
            raise Refusal("malformed", "U5") from None
        need((stated.envelope.series, stated.fields) == (m.series, fields), "malformed", "U5")
        need(stated.hash == hashing.digest(bundle.hash), "malformed", "U5")

    def complete(self):
        return sorted(i for i, held in self.segments.items() if len(held) == len(self.lengths))

    def degrees(self, clients):
        return [self.uploads[client][0] for client in clients]

    def are_enough(self, clients):
        """Return whether these clients meet [U8]."""
        params = self.params
        hidden = params.robust or params.is_cohort(self.degrees(clients))
        return len(clients) >= params.quorum and hidden

    def bundle(self, client):
        return shares.read_bundle(self.params, self.segments[client][len(self.params.segments)])

    def ciphertexts(self, client, segment):
        is_check = segment.number is None
        data = self.bundle(client).key_check if is_check else self.segments[client][segment.number]
        return encoding.ciphertexts(self.params, segment, data)

    def under_key(self, client, key):
        """Return all the ciphertexts of one of a client's keys."""
        segments = [segment for segment in self.params.segments if segment.key == key]
        return np.concatenate([self.ciphertexts(client, segment) for segment in segments])
