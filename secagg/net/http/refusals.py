"""Turns a refusal by the aggregator, or by a proxy on the way, into an exception."""

import httpx

from secagg._util import jsontext
from secagg.errors import MessageError, RoundError

# The remedy for each status that comes from a proxy, and so without the aggregator's explanation.
_REMEDIES = {
    401: "a proxy must ask for no login of its own, and pass the Authorization header on",
    403: "check what a proxy or firewall allows",
    404: "check the url in the federation file, and any proxy's location for it",
    407: "put the proxy's user and password into HTTP_PROXY or HTTPS_PROXY",
    408: "raise a proxy's time limit for a body (nginx: client_body_timeout)",
    413: "raise a proxy's limit on a body (nginx: client_max_body_size 32m)",
    429: "raise a proxy's limit on requests (nginx: limit_req, limit_conn)",
    502: "check that it runs, and the address that a proxy has for it (nginx: proxy_pass)",
    503: "check that it runs, and a proxy's limit on requests (nginx: limit_req, limit_conn)",
    504: "check that it runs, and raise a proxy's time limit (nginx: proxy_read_timeout)",
}
_AGAIN = ("stale", "replay", "busy", "timeout")  # a proxy may have sent the request twice


class Busy(Exception):
    """The service, or a proxy, asks to be called again."""


def is_passing(status: int) -> bool:
    """Return whether a proxy's refusal with this status is worth another try."""
    return status >= 500 or status in (408, 429)


def refusal(response: httpx.Response, body: bytes, who: str) -> Exception:
    status = response.status_code
    try:
        fields = jsontext.parse(body)
        code, message = str(fields["code"]), str(fields["message"])
    except (ValueError, KeyError, TypeError):
        return _from_proxy(response, who)
    if status >= 500 or code in _AGAIN:
        return Busy(message)
    if code == "unauthenticated":
        message += "; a proxy must pass the Authorization header on, and change no route"
    return RoundError(message) if code == "round" else MessageError(code, message)


def _from_proxy(response: httpx.Response, who: str) -> Exception:
    status, remedy = response.status_code, "check the url in the federation file"
    if response.is_redirect:
        remedy = "write the url that it leads to into the federation file"
    elif response.is_success:
        remedy += ", and that a proxy passes the secagg-epoch header on"
    told = f"status {status}; {_REMEDIES.get(status, remedy)}"
    cause = f"a request to {who} got {told}"
    return Busy(told) if is_passing(status) else MessageError("http", cause)
