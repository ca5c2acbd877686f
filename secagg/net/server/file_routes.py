"""The routes for fetching the federation file, and for accepting or forcing a change to it."""

import re

from starlette.routing import Route

from secagg.errors import MessageError
from secagg.federation.signed import NONCE_BYTES, signed_file
from secagg.net.http.service import get, post
from secagg.net.http.status import FileStatus
from secagg.net.server.approval import ApprovedFile
from secagg.net.server.rounds import Rounds
from secagg.wire.identity import Identity

OF_THE_FILE = "/v1/file/"  # all that a party may call while only a proposal names it


class FileRoutes:
    def __init__(self, file: ApprovedFile, identity: Identity, rounds: Rounds) -> None:
        self._file, self._identity, self._rounds = file, identity, rounds
        self.routes: list[Route] = [
            get(OF_THE_FILE + "status", self._fresh_status),
            get(OF_THE_FILE + "copy/{nonce}", self._copy),
            post(OF_THE_FILE + "acceptance/{fingerprint}", file.accept),
            post("/v1/orders/force/{fingerprint}", lambda _, fingerprint: file.force(fingerprint)),
        ]

    def status(self, caller: bytes) -> FileStatus:
        """This takes no lock, so that it answers while a round computes."""
        (in_effect, pending), this = self._file.standing, self._rounds.proposed
        is_earlier = this and this.federation.fingerprint != in_effect
        return {
            "in_effect": in_effect,
            "proposed": pending.federation.fingerprint if pending else None,
            "awaited": list(pending.awaited.values()) if pending else [],
            "awaits_caller": bool(pending and caller in pending.awaited),
            "earlier_round": this.number if this and is_earlier else None,
        }

    def _fresh_status(self, caller: bytes) -> FileStatus:
        self._file.read()
        return self.status(caller)

    def _copy(self, caller: bytes, nonce: str) -> bytes:
        if not re.fullmatch(f"[0-9a-f]{{{2 * NONCE_BYTES}}}", nonce):
            raise MessageError(
                "malformed", f"a request for the file has {NONCE_BYTES} random bytes"
            )
        self._file.read()
        return signed_file(self._identity, bytes.fromhex(nonce), self._file.written.text)
