"""A caller's connection to the aggregator: TLS, signed requests, and retries with back-off."""

import random
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx

from secagg._util import jsontext
from secagg._util.logs import log
from secagg.errors import MessageError, UnreachableError, UsageError
from secagg.federation.parties import Server
from secagg.net.http import auth, frames, tls
from secagg.net.http.refusals import Busy, is_passing, refusal
from secagg.wire.identity import Identity

R = TypeVar("R")
_HEADERS = {"accept-encoding": "identity"}  # ciphertexts do not compress


def _limited(chunks: Iterator[bytes]) -> bytes:
    held = bytearray()
    for chunk in chunks:
        held += chunk
        if len(held) > frames.MAX_MESSAGE:
            raise MessageError("too-large", "the service's response is too large")
    return bytes(held)


def _proxy_for(server: Server) -> tuple[str, str] | None:
    """Return the variable that names a proxy for the server, and its value, which is secret."""
    proxies, (host, port) = urllib.request.getproxies(), server.address
    for scheme in ("https" if server.secure else "http", "all"):
        if (url := proxies.get(scheme)) and not urllib.request.proxy_bypass(f"{host}:{port}"):
            return f"{scheme.upper()}_PROXY", url if "://" in url else f"http://{url}"
    return None


def _is_distrust(error: BaseException | None) -> bool:
    """Return whether TLS failed because the server's certificate or TLS version is not accepted."""
    while error is not None and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    reason = getattr(error, "reason", None)  # OpenSSL's name for its error code
    return reason in ("CERTIFICATE_VERIFY_FAILED", "TLSV1_ALERT_PROTOCOL_VERSION")


class Link:
    """Each call retries for `patience` seconds, or until `stop` is set."""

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
        self._who = f"the aggregator at {server.url}"
        variable, proxy = _proxy_for(server) or (None, None)
        self._bypass = f"check {variable}, or add {server.address[0]} to NO_PROXY" if proxy else ""
        try:
            self._http = httpx.Client(
                base_url=server.url,
                headers=_HEADERS,
                verify=tls.client_context(server),
                timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
                limits=httpx.Limits(keepalive_expiry=3),  # below the aggregator's own limit
                proxy=proxy,
                trust_env=False,
            )
        except (ValueError, ImportError, httpx.InvalidURL):
            remedy = self._bypass or "check its url in the federation file"
            raise UsageError(f"cannot set up a connection to {self._who}; {remedy}") from None

    def impatient(self) -> "Link":
        """Return another link, for a last word that is not worth waiting for."""
        return Link(self._server, self._identity, 0, timeout=2)

    def close(self) -> None:
        self._http.close()

    @property
    def is_closed(self) -> bool:
        return self._http.is_closed

    @contextmanager
    def _response(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        statuses = []  # only httpcore's trace has a proxy's answer to CONNECT as a number

        def trace(event: str, details: dict[str, Any]) -> None:
            if event == "http11.receive_response_headers.complete":
                statuses.append(details["return_value"][1])

        try:
            with self._http.stream(method, path, extensions={"trace": trace}, **options) as opened:
                yield opened
        except httpx.ProxyError as error:
            if any(400 <= status < 500 and not is_passing(status) for status in statuses):
                cause = f"the proxy refuses to reach {self._who} ({error}); {self._bypass}"
                raise UnreachableError(cause) from None
            raise

    def _once(self, method: str, path: str, body: bytes, read: Callable[[Iterator[bytes]], R]) -> R:
        if not (epoch := self._epoch):
            with self._response("GET", "/v1/epoch") as response:
                epoch = response.headers.get(auth.EPOCH_HEADER, "")
                rest = _limited(response.iter_bytes())
            if not re.fullmatch("[0-9a-f]{32}", epoch):
                raise refusal(response, rest, self._who)
            self._epoch = epoch
        signed = auth.authorization(self._identity, self._server.identity, epoch, method, path)
        headers = {"authorization": signed}
        with self._response(method, path, content=body, headers=headers) as response:
            if not response.is_success:
                raise refusal(response, _limited(response.iter_bytes()), self._who)
            return read(response.iter_bytes())

    def _call(self, method: str, path: str, body: bytes, read: Callable[[Iterator[bytes]], R]) -> R:
        give_up, pause = 0.0, 0.0
        while True:
            try:
                return self._once(method, path, body, read)
            except (httpx.RequestError, Busy) as error:
                self._epoch, fault = "", self._fault(error)
            give_up = give_up or time.monotonic() + self._patience
            # The first retry is immediate, which suits a new epoch or a closed connection.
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
        if _is_distrust(error):
            raise UnreachableError(
                f"{who} has the wrong certificate; check its identity in the federation file. If a "
                "proxy ends TLS, `certificate` in [aggregator] must name that proxy's authority"
                + (self._bypass and f", or {self._bypass}")
            )
        bypass = self._bypass and f", {self._bypass}"
        return f"{who} does not answer ({reason}); check that it runs{bypass}"

    def call(self, method: str, path: str, body: bytes = b"") -> bytes:
        return self._call(method, path, body, _limited)

    def messages(self, path: str) -> list[bytes]:
        return self._call("GET", path, b"", lambda chunks: list(frames.unframed(chunks)))

    def json(self, path: str, body: bytes = b"") -> Any:
        """Return the answer to a GET, or to a POST if there is a `body`."""
        try:
            return jsontext.parse(self.call("POST" if body else "GET", path, body))
        except ValueError as error:
            cause = f"the answer to {path} is not JSON, or is past a limit: {error}"
            raise MessageError("malformed", cause) from None
