"""An aggregator's link to the key holder's service. Every call is safe to repeat."""

import threading
from contextlib import suppress

from secagg.errors import MessageError, RoundError
from secagg.federation.file import Federation
from secagg.net.link import Link
from secagg.roles import KeyHolderLink, request_id
from secagg.roles.links import Request
from secagg.weights import Payload, Weights
from secagg.wire.identity import Identity

_TIMEOUT = 3600  # the key holder answers when it has decrypted, which takes long for a large model


class RemoteKeyHolder(KeyHolderLink):
    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        patience: float,
        stop: threading.Event | None = None,
    ) -> None:
        federation.require_role(identity, federation.aggregator)
        self._link = Link(federation.key_holder_service(), identity, patience, stop, _TIMEOUT)

    def close(self) -> None:
        self._link.close()

    def announce(self, proposal: bytes, reference: Weights | None) -> bytes:
        while True:
            try:
                return self._link.call("PUT", "/v1/round", proposal)
            except MessageError as error:
                if error.code != "reference" or reference is None:
                    raise
                self._link.call("PUT", "/v1/reference", Payload(reference).to_segments)

    def answer(self, request: Request) -> list[bytes]:
        path = f"/v1/answers/{request_id(next(iter(request()))).hex()}"
        try:
            return self._link.messages(path)
        except MessageError as error:
            if error.code != "not-found":
                raise
        self._link.call("POST", "/v1/requests", request)
        return self._link.messages(path)

    def abort(self) -> None:
        with suppress(RoundError):
            self._link.call("DELETE", "/v1/round")
