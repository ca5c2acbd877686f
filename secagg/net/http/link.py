"""A caller's connection to one service: TLS, signed requests, and retries with back-off."""

import json
import random
import re
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import httpx

from secagg._util.logs import log
from secagg.errors import MessageError, UnreachableError, UsageError
from secagg.federation.parties import Server
from secagg.net.http import auth, frames, tls
from secagg.net.http.refusals import Busy, refusal
from secagg.wire.identity import Identity

R = TypeVar("R")
_HEADERS = {"accept-encoding": "identity"}  # ciphertexts do not compress
Body = bytes | Callable[[], Iterable[bytes]] | None  # a function gives messages afresh for each try


def _limited(chunks: Iterator[bytes]) -> bytes:
    held = bytearray()
    for chunk in chunks:
        held += chunk
        if len(held) > frames.MAX_MESSAGE:
            raise MessageError("too-large", "the service's response is too large")
    return bytes(held)


def _proxy_for(server: Server) -> tuple[str, str] | None:
    """The variable that names a proxy for this service, and its value, which may hold a secret."""
    proxies, (host, port) = urllib.request.getproxies(), server.address
    for scheme in ("https" if server.secure else "http", "all"):
        if (url := proxies.get(scheme)) and not urllib.request.proxy_bypass(f"{host}:{port}"):
            return f"{scheme.upper()}_PROXY", url if "://" in url else f"http://{url}"
    return None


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
        self._who = f"the {server.role} at {server.url}"
        variable, proxy = _proxy_for(server) or (None, None)
        self._bypass = f"check {variable}, or add {server.address[0]} to NO_PROXY" if proxy else ""
        try:
            self._http = httpx.Client(
                base_url=server.url,
                headers=_HEADERS,
                verify=tls.client_context(server),
                timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
                limits=httpx.Limits(keepalive_expiry=3),  # under the services' own limit
                proxy=proxy,
                trust_env=False,
            )
        except (ValueError, ImportError, httpx.InvalidURL):
            remedy = self._bypass or "check its url in the federation file"
            raise UsageError(f"there is no HTTP way to {self._who}; {remedy}") from None

    def close(self) -> None:
        self._http.close()

    def _once(self, method: str, path: str, body: Body, read: Callable[[Iterator[bytes]], R]) -> R:
        if not (epoch := self._epoch):
            with self._http.stream("GET", "/v1/epoch") as response:
                epoch = response.headers.get(auth.EPOCH_HEADER, "")
                rest = _limited(response.iter_bytes())
            if not re.fullmatch("[0-9a-f]{32}", epoch):
                raise refusal(response, rest, self._who)
            self._epoch = epoch
        header = auth.authorization(self._identity, self._server.identity, epoch, method, path)
        content = frames.framed(body()) if callable(body) else body
        headers = {"authorization": header}
        with self._http.stream(method, path, content=content, headers=headers) as response:
            if not response.is_success:
                raise refusal(response, _limited(response.iter_bytes()), self._who)
            return read(response.iter_bytes())

    def _call(self, method: str, path: str, body: Body, read: Callable[[Iterator[bytes]], R]) -> R:
        give_up, pause = 0.0, 0.0
        while True:
            try:
                return self._once(method, path, body, read)
            except (httpx.RequestError, Busy) as error:
                self._epoch, fault = "", self._fault(error)
            give_up = give_up or time.monotonic() + self._patience
            # The first retry is at once: a new epoch or a closed connection needs no more.
            out_of_patience = pause > 0 and time.monotonic() > give_up
            if out_of_patience or self._stop.wait(pause * random.uniform(0.5, 1)):
                raise UnreachableError(fault)
            if pause >= 1:
                log.warning("%s. Trying again", fault)
            pause = min(2 * pause or 0.1, 15)

    def _fault(self, error: Exception) -> str:
        """Say what went wrong, or raise if another try cannot help."""
        who, reason = self._who, str(error) or type(error).__name__
        if isinstance(error, Busy):
            return f"{who} does not serve the request: {reason}"
        if isinstance(error, httpx.DecodingError):
            return f"an answer of {who} does not decompress; turn a proxy's compression off"
        if "CERTIFICATE_VERIFY_FAILED" in reason or "ALERT_PROTOCOL_VERSION" in reason:
            section = self._server.role.replace(" ", "_")
            raise UnreachableError(
                f"{who} has the wrong certificate; check its identity in the federation file. If a "
                f"proxy ends TLS, `certificate` in [{section}] must name that proxy's authority"
                + (self._bypass and f", or {self._bypass}")
            )
        if isinstance(error, httpx.ProxyError) and re.match("4(?!08|29)", reason):
            raise UnreachableError(f"the proxy refuses to reach {who} ({reason}); {self._bypass}")
        return f"{who} does not answer ({reason}); check that it runs" + (
            self._bypass and f", {self._bypass}"
        )

    def call(self, method: str, path: str, body: Body = None) -> bytes:
        return self._call(method, path, body, _limited)

    def messages(self, path: str) -> list[bytes]:
        return self._call("GET", path, None, lambda chunks: list(frames.unframed(chunks)))

    def json(self, path: str) -> Any:
        try:
            return json.loads(self.call("GET", path))
        except ValueError as error:
            raise MessageError("malformed", f"the answer to {path} is not JSON") from error
