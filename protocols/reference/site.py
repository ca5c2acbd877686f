"""Section 9: a site that uploads and holds keys over HTTP, with TLS pinned to the aggregator."""

import http.client
import json
import os
import ssl
from contextlib import closing
from hashlib import sha256

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from . import metrics
from .fields import Refusal, blob, blobs, identity
from .holder import KeyHolder
from .parameters import TOTAL

TRY_AGAIN = ("stale", "replay", "busy", "timeout", "storage")


class Connection:
    """Signed requests, under the Ed25519 private key `key`, to the aggregator at `address`."""

    def __init__(self, key, address, aggregator):
        self.key, self.address, self.aggregator = key, address, aggregator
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
            epoch, nonce = bytes.fromhex(self.epoch), os.urandom(16)
            signed = b"SARQ\1" + self.aggregator + epoch + nonce
            signature = self.key.sign(signed + blob(method.encode()) + blob(path.encode()))
            token = ".".join(part.hex() for part in (identity(self.key), epoch, nonce, signature))
            response, data = self.send(method, path, body, Authorization=f"SecAgg {token}")
            self.epoch = response.headers["secagg-epoch"]
            if response.status < 400:
                return data
            if (code := json.loads(data)["code"]) not in TRY_AGAIN:
                break
        raise Refusal(code, "§9")


class Site(Connection):
    """A client of a federation's rounds. `rule` is spelled as in the rounds' labels."""

    def __init__(self, client, address, rule):
        super().__init__(client.key, address, client.aggregator)
        self.client, self.rule = client, rule

    def wait(self, is_ready):
        """Return the first status for which `is_ready` holds, or None if the federation ends."""
        status = json.loads(self.call("GET", "/v1/status"))
        while not is_ready(status):
            if status["phase"] == "finished":
                return None
            status = json.loads(self.call("GET", f"/v1/status/{status['serial']}"))
        return status

    def open_round(self):
        """Wait for a round that takes this site's update. Return its status, or None at the end."""
        return self.wait(lambda x: x["phase"] in ("stating", "open") and not x["receipt"])

    def upload(self, status, update, model, degree=None, numbers=None):
        """Send an update of `model`, and any metrics. Return whether the upload is complete."""
        client, path = self.client, f"/v1/rounds/{status['round']}"
        client.label = f"round {status['round']}: {self.rule}".encode()
        reference = None if client.own["mode"] == TOTAL else model
        stated, begun = (
            status[x]["attempt"] + 1 if status[x] else 0 for x in ("statement", "upload")
        )
        sending, ranges = (
            (self.call("GET", f"{path}/announcement"), update, reference, degree),
            None,
        )
        if statement := client.statement(*sending, stated):
            for message in statement:
                self.call("POST", f"{path}/uploads", message)
            self.wait(lambda x: x["phase"] not in ("stating", "ranging"))
            ranges = self.call("GET", f"{path}/ranges")
        if numbers:
            params = client.check(sending[0], reference)
            self.call("POST", f"{path}/slip", metrics.write(params, self.key, numbers, degree or 1))
        for message in client.upload(*sending, begun, ranges):
            reply = self.call("POST", f"{path}/uploads", message)
        return json.loads(reply)["complete"]


class KeyHolderWorker(Connection):
    """A key holder that polls the aggregator's request queue. `own` is as for `KeyHolder`."""

    def __init__(self, key, address, own):
        super().__init__(key, address, own["aggregator"])
        self.own, self.serial, self.proposal, self.holder = own, 0, b"", None
        self.memory = {}

    def serve_once(self):
        """Wait up to two seconds for a task, and do it."""
        due = json.loads(self.call("GET", f"/v1/duty/{self.serial}"))
        self.serial = due["serial"]
        if self.holder and due["proposal"] != sha256(self.proposal).hexdigest():
            self.holder.abort()
        if task := due["task"]:
            try:
                self.work(task, f"/v1/tasks/{task['id']}")
            except Refusal as refusal:
                if refusal.args != ("round", "§9"):  # which says only that the task is over
                    raise

    def work(self, task, path):
        request = blobs(self.call("GET", path))
        try:
            answer = self.answer(task["kind"], request)
        except Refusal as refusal:
            self.call("POST", f"{path}/refusal/1", f"it fails {refusal.args[1]}".encode())
            return
        if task["word"] and self.holder.cohort:
            self.call("POST", f"{path}/word", self.holder.attest())
        for part, message in enumerate(answer):
            self.call("POST", f"{path}/answer/{part}/{len(answer)}", message)

    def answer(self, kind, request):
        if kind == "offer":
            if request[0] != self.proposal or not self.holder.round_key:
                round_key = X25519PrivateKey.generate()
                self.holder = KeyHolder(self.key, round_key, request[0], self.own, self.memory)
                self.proposal = request[0]
            return [self.holder.offer]
        if not self.holder:
            raise Refusal("round", "R2")
        holder = self.holder
        return holder.answer_metrics(request) if kind == "metrics" else holder.answer(request)
