"""Section 10: a client's side of HTTP, with TLS pinned to the aggregator's identity."""

import http.client
import itertools
import json
import os
import ssl
from contextlib import closing

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from . import wire
from .client import tensors
from .wire import H, blob, need


class Site:
    def __init__(self, client, host, port, aggregator):
        self.client, self.address, self.aggregator = client, (host, port), aggregator
        self.epoch = self.send("GET", "/v1/epoch")[0].headers["secagg-epoch"]

    def send(self, method, path, body=None, **headers):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with closing(http.client.HTTPSConnection(*self.address, timeout=60, context=context)) as c:
            # The handshake proves that the peer holds the certificate's key. Nothing is sent
            # until the identity is known to have signed that certificate.
            c.connect()
            certificate = x509.load_der_x509_certificate(c.sock.getpeercert(binary_form=True))
            pinned = Ed25519PublicKey.from_public_bytes(self.aggregator)
            pinned.verify(certificate.signature, certificate.tbs_certificate_bytes)
            c.request(method, path, body, headers)
            response = c.getresponse()
            return response, response.read()

    def call(self, method, path, body=None):
        for _ in range(5):
            key, epoch, nonce = self.client.key, bytes.fromhex(self.epoch), os.urandom(16)
            signed = b"SARQ\1" + self.aggregator + epoch + nonce
            signature = key.sign(signed + blob(method.encode()) + blob(path.encode()))
            token = ".".join(part.hex() for part in (wire.identity(key), epoch, nonce, signature))
            response, data = self.send(method, path, body, Authorization=f"SecAgg {token}")
            self.epoch = response.headers["secagg-epoch"]
            if response.status < 400:
                return data
            if (code := json.loads(data)["code"]) not in ("stale", "busy", "timeout", "storage"):
                break
        raise wire.Refusal(code, "HTTP")

    def status(self):
        return json.loads(self.call("GET", "/v1/status"))

    def model(self, number):
        parts = (self.call("GET", f"/v1/models/{number}/{part}") for part in itertools.count())
        parts = list(itertools.takewhile(len, parts))
        return self.client.result(parts[0], parts[1:])[1] if number else payload(parts)

    def upload(self, number, model, reference, **options):
        announcement = self.call("GET", f"/v1/rounds/{number}/announcement")
        for message in self.client.upload(announcement, model, reference, **options):
            reply = self.call("POST", f"/v1/rounds/{number}/uploads", message)
        return json.loads(reply)["complete"]


def payload(segments):
    """Reads a plain payload in segments (docs/formats.md)."""
    bodies = [segment[93:] for segment in segments]
    name = H(b"".join(map(H, bodies)))
    for index, body in enumerate(bodies):
        counts = b"".join(x.to_bytes(8, "little") for x in (index, len(bodies), len(body)))
        header = b"SASG\1" + name + counts
        need(segments[index][:93] == header + H(header + H(body)), "malformed", "segment")
    r = wire.Reader(b"".join(bodies))
    need(r.take(14)[:6] == b"SAPL\1\0", "malformed", "payload")
    return tensors(wire.layout(r), r.data[r.at :])
