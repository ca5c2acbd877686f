"""A key holder whose state outlives its process.

Whoever stores the state must never put back an older copy: that would allow a second release.
"""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

import numpy as np

from secagg._util.binary import Bytes, Reader, blob, pack, raw
from secagg.ckks.keys import SecretKey
from secagg.roles.key_holder import KeyHolder
from secagg.roles.measuring import Verdict
from secagg.roles.phases import Phase
from secagg.roles.robust import RobustScheme
from secagg.weights.flat import Flat
from secagg.wire.envelope import NOTHING, Subject
from secagg.wire.identity import Identity, decrypt_stored, encrypt_stored
from secagg.wire.release import Release

_MAGIC, _VERSION = b"SAKH", 1
_REQUESTS = (Subject.QUERY, Subject.SUM)


def _opened(identity: Identity, state: bytes) -> tuple[Reader, Reader]:
    """The public part and the secret one. The encryption of the second vouches for the first."""
    reader = Reader(state, "the key holder's state")
    reader.preamble(_MAGIC, _VERSION)
    secret, public = bytes(reader.blob()), reader.rest()
    opened = decrypt_stored(identity, secret, sha256(public).digest())
    return Reader(public, reader.what), Reader(opened, reader.what)


class ResumableKeyHolder(KeyHolder):
    """`save` gets the state, with its secrets encrypted, before anything that depends on it
    leaves."""

    def __init__(
        self,
        identity: Identity,
        proposal: Bytes | None,
        state: bytes | None,
        save: Callable[[bytes], None],
        **options: Any,
    ) -> None:
        """Pass a `proposal` to begin a round, or the last `state` to go on with one."""
        self._save, self._saved = save, None if state is None else _opened(identity, state)
        self.proposal = bytes(self._saved[0].blob() if self._saved else proposal or b"")
        self._recorded_at: object = None
        super().__init__(identity, self.proposal, **options)
        self._record()

    @property
    def _progress(self) -> object:
        return self._phase, len(self._asked)

    def _announce(self, proposal: Bytes) -> bytes:
        if self._saved is None:
            return super()._announce(proposal)
        (public, secret), self._saved = self._saved, None
        announcement, self._phase = bytes(public.blob()), public.choice(list(Phase))
        asked = zip(_REQUESTS, public.unpack("32s32s"), strict=True)
        self._asked = {subject: digest for subject, digest in asked if digest != NOTHING}
        self._told = bytes(public.blob())
        if self._phase is Phase.RELEASED:
            error_bound = public.one("d")
            self._release = Release(Flat.read(public, self._scheme.result_layout), error_bound)
        elif self._phase is not Phase.FAILED:
            self._key = SecretKey.read(secret)
        if self._phase is Phase.SELECTED and isinstance(self._scheme, RobustScheme):
            clients = secret.array(np.uint32, secret.one("I")).tolist()
            self._verdict = Verdict.read(secret, self._scheme, clients)
        self._recorded_at = self._progress
        return announcement

    def _record(self) -> None:
        if self._recorded_at == self._progress:
            return
        public: list[Bytes] = [blob(self.proposal), blob(self.announcement)]
        public += [pack("B", list(Phase).index(self._phase))]
        public += [self._asked.get(subject, NOTHING) for subject in _REQUESTS] + [blob(self._told)]
        if self._release:
            public += [pack("d", self._release.error_bound), raw(self._release.values.buffer)]
        secret = self._key.to_bytes() if self._key else b""
        if verdict := self._verdict:
            secret += pack(f"I{len(verdict.clients)}I", len(verdict.clients), *verdict.clients)
            secret += verdict.to_bytes()
        digest = sha256()
        for part in public:
            digest.update(part)
        sealed = encrypt_stored(self._identity, secret, digest.digest())
        self._save(b"".join([_MAGIC, pack("B", _VERSION), blob(sealed), *public]))
        self._recorded_at = self._progress
