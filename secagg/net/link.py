"""A caller's connection to one service: TLS, signed requests, and retries with back-off."""

import json
import logging
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import httpx

from secagg.errors import MessageError, RoundError, UnreachableError
from secagg.federation.file import Server
from secagg.net import auth, frames, tls
from secagg.wire.identity import Identity

log = logging.getLogger("secagg")
R = TypeVar("R")
Body = bytes | Callable[[], Iterable[bytes]] | None  # a function gives messages afresh for each try


class _Busy(Exception):
    """The service asks to be called again."""


def _limited(chunks: Iterator[bytes]) -> bytes:
    held = bytearray()
    for chunk in chunks:
        held += chunk
        if len(held) > frames.MAX_MESSAGE:
            raise MessageError("too-large", "the service's response is too large")
    return bytes(held)


def _refusal(status: int, body: bytes) -> Exception:
    try:
        fields = json.loads(body)
        code, message = str(fields["code"]), str(fields["message"])
    except (ValueError, KeyError, TypeError):
        code, message = "http", f"the service answered with status {status}; check its url"
    if status >= 500 or code in ("stale", "busy", "timeout"):
        return _Busy(message)
    return RoundError(message) if code == "round" else MessageError(code, message)


class Link:
    def __init__(
        self,
        server: Server,
        identity: Identity,
        patience: float,
        stop: threading.Event | None = None,
        timeout: float = 120,
    ) -> None:
        self._server, self._identity, self._patience = server, identity, patience
        self._stop, self._epoch = stop or threading.Event(), ""
        self._http = httpx.Client(
            base_url=server.url,
            verify=tls.client_context(server),
            timeout=httpx.Timeout(timeout, connect=10),
            limits=httpx.Limits(keepalive_expiry=3),  # under the services' own limit
            trust_env=False,
        )

    def close(self) -> None:
        self._http.close()

    def _once(self, method: str, path: str, body: Body, read: Callable[[Iterator[bytes]], R]) -> R:
        if not self._epoch:
            with self._http.stream("GET", "/v1/epoch") as response:
                self._epoch = response.headers.get(auth.EPOCH_HEADER, "")
                refusal = _refusal(response.status_code, _limited(response.iter_raw()))
            if not re.fullmatch("[0-9a-f]{32}", self._epoch):
                raise refusal
        service = self._server.identity
        header = auth.authorization(self._identity, service, self._epoch, method, path)
        content = frames.framed(body()) if callable(body) else body
        headers = {"authorization": header}
        with self._http.stream(method, path, content=content, headers=headers) as response:
            if not response.is_success:
                raise _refusal(response.status_code, _limited(response.iter_raw()))
            return read(response.iter_raw())

    def _call(self, method: str, path: str, body: Body, read: Callable[[Iterator[bytes]], R]) -> R:
        who = f"the {self._server.role} at {self._server.url}"
        give_up, pause = 0.0, 0.0
        while True:
            try:
                return self._once(method, path, body, read)
            except (httpx.TransportError, _Busy) as error:
                self._epoch, reason = "", str(error) or type(error).__name__
            if "CERTIFICATE_VERIFY_FAILED" in reason:
                raise UnreachableError(
                    f"{who} has the wrong certificate; check its identity in the federation file"
                )
            give_up = give_up or time.monotonic() + self._patience
            # The first retry is at once: a new epoch or a closed connection needs no more.
            out_of_patience = pause > 0 and time.monotonic() > give_up
            if out_of_patience or self._stop.wait(pause * random.uniform(0.5, 1)):
                raise UnreachableError(f"{who} does not answer ({reason}); check that it runs")
            if pause >= 1:
                log.warning("%s does not answer (%s); trying again", who, reason)
            pause = min(2 * pause or 0.1, 15)

    def call(self, method: str, path: str, body: Body = None) -> bytes:
        return self._call(method, path, body, _limited)

    def messages(self, path: str) -> list[bytes]:
        return self._call("GET", path, None, lambda chunks: list(frames.unframed(chunks)))

    def json(self, path: str) -> Any:
        try:
            return json.loads(self.call("GET", path))
        except ValueError as error:
            raise MessageError("malformed", f"the answer to {path} is not JSON") from error
