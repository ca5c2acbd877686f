"""Signed requests. A signature covers the service, its epoch and a nonce, so it works only once.

An epoch is a random value that the service sends with every response. It changes at a restart, so
the used nonces need not be stored, and no clock is involved.
"""

import os
import re
from collections.abc import Callable

from secagg._util.binary import text
from secagg.errors import MessageError
from secagg.wire.identity import Identity, is_signed, sign

EPOCH_HEADER = "secagg-epoch"
_HEADER = re.compile(r"SecAgg ([0-9a-f]{64})\.([0-9a-f]{32})\.([0-9a-f]{32})\.([0-9a-f]{128})")
_NONCES = 200_000  # the most in one epoch, which bounds the memory that they take


def _statement(service: bytes, epoch: str, nonce: str, method: str, path: str) -> bytes:
    return b"SARQ\1" + service + bytes.fromhex(epoch + nonce) + text(method) + text(path)


def authorization(identity: Identity, service: bytes, epoch: str, method: str, path: str) -> str:
    nonce = os.urandom(16).hex()
    signature = sign(identity, _statement(service, epoch, nonce, method, path))
    return f"SecAgg {identity.public.hex()}.{epoch}.{nonce}.{signature.hex()}"


class Gate:
    def __init__(self, service: bytes, may_call: Callable[[bytes], bool]) -> None:
        self._service, self._may_call = service, may_call
        self.epoch, self._used = os.urandom(16).hex(), set[str]()

    def admit(self, header: str, method: str, path: str) -> bytes:
        """Check a request's Authorization header, and return the caller's identity."""
        if not (match := _HEADER.fullmatch(header)):
            raise MessageError("unauthenticated", "the request is not signed")
        caller, epoch, nonce = bytes.fromhex(match[1]), match[2], match[3]
        if not self._may_call(caller):
            cause = (
                f"{match[1][:8]} may not call this service, whose federation file does not name "
                "it; check the key, or ask the coordinator to add it"
            )
            raise MessageError("stranger", cause)
        statement = _statement(self._service, epoch, nonce, method, path)
        if not is_signed(caller, bytes.fromhex(match[4]), statement):
            raise MessageError("unauthenticated", "the request's signature is wrong")
        if epoch != self.epoch:
            raise MessageError("stale", "the request is from another epoch; sign it again")
        if nonce in self._used:
            raise MessageError("replay", "the request has been seen before")
        self._used.add(nonce)
        if len(self._used) >= _NONCES:
            self.epoch, self._used = os.urandom(16).hex(), set()
        return caller
