"""The key holder's state, and its stored form."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from secagg._util.binary import Bytes, blob, pack, raw
from secagg.ckks.keys import SecretKey
from secagg.protocol.journal import Saved
from secagg.protocol.phases import STORED_NUMBERS, Phase, read_phase
from secagg.protocol.release import Release
from secagg.protocol.v1.robust.verdict import Verdict
from secagg.protocol.v1.scheme import Scheme
from secagg.weights.flat import Flat
from secagg.wire.envelope import NOTHING, Subject

REQUESTS = (Subject.QUERY, Subject.SUM)


@dataclass(repr=False)
class State:
    announcement: bytes
    phase: Phase = Phase.OPEN
    asked: dict[Subject, bytes] = field(default_factory=dict)  # the one request of each kind
    told: bytes = b""  # the answer to the query
    release: Release | None = None
    # Secrets, until the round ends.
    key: SecretKey | None = None
    verdict: Verdict | None = None

    def parts(self) -> tuple[list[Bytes], bytes]:
        """The public parts, and the secret one."""
        public: list[Bytes] = [blob(self.announcement), pack("B", STORED_NUMBERS[self.phase])]
        public += [self.asked.get(subject, NOTHING) for subject in REQUESTS]
        public.append(blob(self.told))
        if self.release:
            public += [pack("d", self.release.error_bound), raw(self.release.values.buffer)]
        secret = self.key.to_bytes() if self.key else b""
        if self.verdict:
            clients = self.verdict.clients
            secret += pack(f"I{len(clients)}I", len(clients), *clients) + self.verdict.to_bytes()
        return public, secret

    @classmethod
    def read(cls, saved: Saved, scheme: Scheme) -> Self:
        public, secret = saved.public, saved.secret
        state = cls(bytes(public.blob()), read_phase(public))
        for subject in REQUESTS:
            if (digest := public.one("32s")) != NOTHING:
                state.asked[subject] = digest
        state.told = bytes(public.blob())
        if state.phase is Phase.RELEASED:
            error_bound = public.one("d")
            state.release = Release(Flat.read(public, scheme.terms.result_layout), error_bound)
        elif state.phase is not Phase.FAILED:
            state.key = SecretKey.read(secret)
        if state.phase is Phase.SELECTED:  # only a round that was measured rests in this phase
            clients = secret.array(np.uint32, secret.one("I")).tolist()
            state.verdict = Verdict.read(secret, scheme.geometry(), clients)
        return state
