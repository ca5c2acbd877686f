"""An aggregator that has every key holder on its side, and signs whatever release it likes."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from support import Parties

from secagg._util.binary import raw
from secagg.protocol.messages.release import signed_release
from secagg.protocol.messages.shares import ShareBundle
from secagg.ring import packing
from secagg.ring.params import N
from secagg.wire.envelope import Message, Subject


@dataclass
class Sum:
    """The fields of the uploads' sum in a release (spec §7)."""

    flags: bytes
    weighings: bytes
    signed: list  # each listed client's commitment and hash
    key: bytes
    rest: bytes  # any key check, and then the segments

    def joined(self):
        return b"".join([self.flags, self.weighings, *self.signed, self.key, self.rest])

    @property
    def residues(self):
        primes = 3 if self.weighings else 2
        out = np.empty((len(self.key) // (8 * packing.RESIDUE_WORDS * primes), primes, N), "u4")
        packing.unpack_into(np.frombuffer(self.key, np.uint64).copy(), out)
        return out

    @residues.setter
    def residues(self, residues):
        self.key = bytes(raw(packing.pack(residues.astype(np.uint32))))


class Forger(Parties):
    """A round of one robust or linear sum, whose client 0 verifies what the aggregator sends."""

    def __init__(self, updates, **options):
        start = {name: np.zeros_like(values) for name, values in updates[0].items()}
        super().__init__(start, len(updates), 3, reference=start, **options)
        self.role, self.updates = self.aggregator._role, updates

    def run(self, without=None):
        """Finish the round, and split its release. `without` is a client to leave out."""
        self.send(self.updates)
        self.opening = self.role._uploads.intake.opening
        bundle, last = ShareBundle.of(self.opening), len(self.role.scheme.blocks)
        stored = self.role._uploads.intake.stored(range(len(self.updates)), last)
        parts = [bundle.split(raw(words)) for words in stored]
        self.signed = [bytes(each.commitment) + bytes(each.hashed) for each in parts]
        if without is not None:
            self.role.reject(without, "the aggregator dislikes it")
        self.true = self.finish().weights
        head, *parts = (Message.parse(m, Subject.RELEASE) for m in self.aggregator.release())
        self.head, *self.statements, last = (bytes(each.body) for each in (head, *parts))
        self.sum = self._split(last)
        return self

    def _split(self, data):
        secrets, n = self.opening.proposal.secrets, len(self.roster)
        listed, each = sum(data[:n]), len(self.signed[0])
        key = 8 * packing.RESIDUE_WORDS * secrets.polynomials * secrets.primes
        sizes = [n, (listed + 8) * secrets.keys * (not secrets.key_check), *[each] * listed, key]
        ends = np.cumsum([0, *sizes]).tolist()
        flags, weighings, *signed, key = (data[a:b] for a, b in pairwise(ends))
        return Sum(flags, weighings, signed, key, data[ends[-1] :])

    def release(self):
        parts = [*self.statements, self.sum.joined()]
        return list(signed_release(self.server, self.role._opening.round_id, self.head, parts))

    def verified(self):
        return self.client(0).result(self.release())
