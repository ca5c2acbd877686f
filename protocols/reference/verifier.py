"""Section 7: verifying a release, which needs no secret."""

from contextlib import contextmanager

import numpy as np

from . import encoding, hashing, ranges, results, ring, shares
from .fields import Reader, Refusal, need, read_flags
from .layout import DTYPES, read_values, reference_digest
from .messages import RELEASE, Series
from .primitives import log, unpack
from .repeats import is_even
from .ring import N, P

FALSE = "false-result"


class Parts(Reader):
    """Reads fields from the bodies of a series' parts, end to end."""

    def __init__(self, series):
        super().__init__(b"")
        self.series = series

    def take(self, size):
        while len(self.data) - self.at < size:
            need(body := self.series.part().data, "malformed", "V1")
            self.data, self.at = self.data[self.at :] + body, 0
        return super().take(size)

    def end(self):
        need(self.at == len(self.data), "malformed", "V1")
        self.series.end()


@contextmanager
def failing(label):
    """Report the failure of any check inside as a failure of this one."""
    try:
        yield
    except Refusal:
        raise Refusal(FALSE, label) from None


def verify(params, release, reference, witnesses=None):
    """Return the result. A client that has checked the announcement needs no `witnesses`."""
    need(params.is_current, "version", "P16")
    need(params.reference == reference_digest(params.stored, reference), "mismatch", "A8")
    series = Series(release, [RELEASE], params.aggregator, params.id)
    need(params.has_statements or not series.head.body, "malformed", "V1")
    agreed = ranges.read(params, series.head.body) if params.has_statements else None
    sums, stated = Sums(r := Parts(series), agreed, witnesses), None
    if agreed and not params.robust:
        stated, parts = sums.linear(stage := params.stating())
        follows = results.linear_ranges(stage, parts, stated, reference)
        need(follows.body == agreed.body, FALSE, "V7")
    params = params.under(agreed) if agreed else params
    if params.reducer:
        model = sums.reduced(params)
    else:
        groups = sums.robust(params) if params.robust else sums.uploads(params, stated)
        model = results.model(params, results.values(params, groups, reference))
    r.end()
    return model


class Sums:
    """Reads and checks the sums of a release, each at the stage of its `params`."""

    def __init__(self, r, agreed, witnesses):
        self.r, self.agreed, self.witnesses = r, agreed, witnesses

    def listed(self, params):
        clients = read_flags(self.r, params.n)
        counted = not self.agreed or set(clients) <= set(self.agreed.clients)
        need(len(clients) >= params.min_clients and counted, FALSE, "V2")
        signers = {params.roster[client] for client in clients}
        need(not self.witnesses or self.witnesses.are_enough(signers), FALSE, "V10")
        return clients

    def signed(self, params, clients):
        """Return the clients' sample counts by client index, and their hashes."""
        degrees, hashes = {}, []
        for client in clients:
            data = self.r.take(shares.commitment_length(params))
            with failing("V3"):
                commitment = shares.read_commitment(params, data, [params.roster[client]])
            degrees[client] = commitment.degree
            if not params.reducer:
                data = self.r.take(hashing.length(params))
                need(hashing.digest(data) == commitment.hash, FALSE, "V3")
                hashes.append(unpack(data, params.r))
        return degrees, np.array(hashes)

    def numbers(self, params, segment):
        w = segment.w + log(params.n)
        return encoding.unpack_rows(self.r.take(segment.ciphertexts * 512 * w), w)

    def linear(self, params, stated=None):
        """Return the sample counts by client index, and each segment's Y and ν."""
        degrees, hashes = self.signed(params, self.listed(params))
        need(not stated or degrees.items() <= stated.items(), FALSE, "V7")
        need(len(degrees) >= params.quorum and params.is_cohort(degrees.values()), FALSE, "V4")
        s = unpack(self.r.take(shares.packed_length(params)), params.r)
        b = [self.numbers(params, x) for x in params.checked()]
        with failing("V5"):
            parts = results.decrypted(params, b, s, len(degrees))
        need((hashing.linear(params, b) == hashes.sum(axis=0) % P[: params.r]).all(), FALSE, "V6")
        return degrees, parts

    def uploads(self, params, stated):
        degrees, parts = self.linear(params, stated)
        need(not results.is_swamped(params, degrees := list(degrees.values())), FALSE, "V5")
        with failing("V5"):
            return results.linear_changes(params, parts, degrees)

    def robust(self, params):
        r, clients, weights = self.r, self.listed(params), []
        for _ in range(params.keys):
            W, scale = list(r.take(len(clients))), r.array("<f8", 1).item()
            need(is_even(list(filter(None, W)), params.min_clients), FALSE, "V8")
            need(0 < sum(W) * scale <= 64.064, FALSE, "V8")
            weights.append((W, scale))
        need(all(map(any, zip(*(W for W, _ in weights), strict=True))), FALSE, "V8")
        hashes = self.signed(params, clients)[1].reshape(len(clients), params.keys, -1, 3, N)
        S = shares.by_key(params, unpack(r.take(shares.packed_length(params)), 3))
        rows, groups = [[] for _ in weights], []
        for segment in params.segments:
            need(1 <= (w := r.uint(1)) <= 58, "malformed", "V9")
            for _ in range(segment.ciphertexts):
                rows[segment.key].append(ring.unpack(r.take(512 * w), w) - 2 ** (w - 1))
        for key, (W, scale) in enumerate(weights):
            y = np.concatenate(rows[key])
            signed = np.tensordot(W, hashes[:, key], 1) % P[:3]
            need((hashing.decrypted(params, key, S[key], y) == signed).all(), FALSE, "V6")
            groups.append(results.robust_changes(params, key, y, W, scale))
        return groups

    def reduced(self, params):
        self.signed(params, self.listed(params))
        size = sum(x.size * DTYPES[x.dtype].itemsize for x in params.stored)
        return read_values(params.stored, self.r.take(size))
