"""Section 5, for the aggregator: the segments that it holds, and the close."""

from ..wire import UPLOAD, Reader, Refusal, need
from . import encoding, shares
from .messages import TICKET, envelope
from .primitives import K, seal, secret
from .shares import FIELDS


class Intake:
    def __init__(self, t, sealing):
        self.t, self.sealing = t, sealing
        self.lengths = [encoding.length(t, segment) for segment in t.segments]
        self.lengths.append(sum(shares.parcel_lengths(t)))
        self.uploads, self.segments = {}, {}  # by seat: (degree, attempt, series), and the bytes

    def receive(self, data):
        """Whether the sender's upload is now complete."""
        t = self.t
        m = envelope(data, [UPLOAD], t.roster, t.id)
        r, seat = Reader(m.body), t.roster.index(m.sender)
        sealed, fields = r.take(max(len(m.body) - FIELDS.size, 0)), r.take(FIELDS.size)
        upload = degree, attempt, _ = *FIELDS.unpack(fields), m.series
        need(self.lengths[m.index : m.index + 1] == [len(sealed)], "wrong-layout", "U2")
        need(t.allows(seat, degree), "degree", "U3")
        need(secret(self.sealing, m.series), "malformed", "U4")
        key = K("secagg upload 2", t.id, m.sender, self.sealing, m.series)
        content = seal(key, m.index, sealed)
        if m.index == len(t.segments):
            self.check_ticket(m, fields, content[: shares.parcel_lengths(t)[0]])
        before, held = self.uploads.get(seat, upload), self.segments.get(seat, {})
        need(len(held) < len(self.lengths), "duplicate", "U6")
        if upload != before:
            need(attempt > before[1], "attempt", "U7")
            held = {}
        need(m.index not in held, "duplicate", "U6")
        self.uploads[seat], self.segments[seat] = upload, held | {m.index: content}
        return len(held) + 1 == len(self.lengths)

    def check_ticket(self, m, fields, data):
        try:
            ticket = envelope(data, [TICKET], [m.sender], self.t.id)
        except Refusal:
            raise Refusal("malformed", "U5") from None
        need(ticket.series == m.series and ticket.body.startswith(fields), "malformed", "U5")

    def complete(self):
        return sorted(i for i, held in self.segments.items() if len(held) == len(self.lengths))

    def degrees(self, seats):
        return [self.uploads[seat][0] for seat in seats]

    def counted(self, seats):
        """Those of `seats` that count, or None if they do not meet [U8]."""
        t, seats = self.t, sorted(seats)
        while t.declared and len(seats) > t.quorum and not t.cohort(self.degrees(seats)):
            seats.remove(max(seats, key=lambda seat: self.uploads[seat][0]))
        enough = len(seats) >= t.quorum and (t.robust or t.cohort(self.degrees(seats)))
        return seats if enough else None

    def parcel(self, seat):
        """The ticket, and the boxes by place."""
        r = Reader(self.segments[seat][len(self.t.segments)])
        ticket, *boxes, _ = map(r.take, shares.parcel_lengths(self.t))
        return ticket, boxes

    def ciphertexts(self, seat, segment):
        return encoding.ciphertexts(self.t, self.segments[seat][segment.number])
