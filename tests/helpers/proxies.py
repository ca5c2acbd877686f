"""What may stand between a site and a service, all on loopback."""

import datetime
import ipaddress
import re
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support import ROOT
from trial import free_ports, wait_for

from secagg.net.http import tls


def certificate(folder, stem):
    """Write a self-signed certificate for 127.0.0.1 and its key, and return their paths."""
    key, name = ec.generate_private_key(ec.SECP256R1()), tls._name("consortium")
    dates = datetime.datetime(2020, 1, 1), datetime.datetime(2099, 1, 1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    pem, own = serialization.Encoding.PEM, (folder / f"{stem}.pem", folder / f"{stem}.key")
    signed = builder.add_extension(address, False).sign(key, hashes.SHA256())
    own[0].write_bytes(signed.public_bytes(pem))
    own[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return own


@contextmanager
def serving(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def _pump(source, sink, rate):
    with suppress(OSError):
        while data := source.recv(2**14):
            sink.sendall(data)
            time.sleep(len(data) / rate if rate else 0)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def tunnel(seen, rate=None, status=200):
    """Run a proxy for HTTPS_PROXY, which passes on `rate` bytes a second from the service."""

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            seen.append((self.path, self.headers["proxy-authorization"]))
            self.send_response_only(status)
            self.end_headers()
            if status == 200:
                with socket.socket() as far:
                    far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
                    far.connect(("127.0.0.1", int(self.path.rpartition(":")[2])))
                    near = self.connection
                    threading.Thread(target=_pump, args=(near, far, None), daemon=True).start()
                    _pump(far, near, rate)

    return serving(Handler)


@contextmanager
def nginx(folder, upstream, edit=lambda recipe: recipe):
    """Run nginx with the manual's configuration, and yield its port."""
    text = (ROOT / "docs" / "guides" / "deployment.md").read_text("utf-8")
    [recipe], [port] = re.findall(r"```nginx\n(.*?)```", text, re.DOTALL), free_ports(1)
    certificate(folder, "proxy")
    recipe = edit(recipe).replace("listen 443", f"listen 127.0.0.1:{port}")
    recipe = recipe.replace("/etc/secagg", str(folder)).replace(":8470", f":{upstream}")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    own = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    main = f"daemon off; master_process off; user root; pid {folder}/pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {own} {recipe} }}")

    def is_up():
        assert process.poll() is None, (folder / "nginx.log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    command = ["nginx", "-c", folder / "nginx.conf", "-e", folder / "nginx.log"]
    with subprocess.Popen(command) as process:
        try:
            wait_for(is_up)
            yield port
        finally:
            process.kill()
