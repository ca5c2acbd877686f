"""TLS with no certificates to distribute, because the aggregator's identity is the authority.

At each start the aggregator makes a TLS key, and signs a certificate for it with its identity. A
caller trusts only the public identity in the federation file.
"""

import datetime
import os
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.x509.oid import NameOID

from secagg._util import files
from secagg.errors import StorageError
from secagg.federation.parties import Server
from secagg.wire.identity import Identity, sign_certificate

_PEM = serialization.Encoding.PEM


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _certificate(
    subject: str,
    key: Ed25519PublicKey | ec.EllipticCurvePublicKey,
    issuer: str,
    signer: Identity,
) -> bytes:
    # Trust follows the identity in the file, so the dates are wide enough for any wrong clock.
    builder = x509.CertificateBuilder(
        _name(issuer),
        _name(subject),
        key,
        x509.random_serial_number(),
        datetime.datetime(2000, 1, 1),
        datetime.datetime(2200, 1, 1),
    ).add_extension(x509.BasicConstraints(isinstance(key, Ed25519PublicKey), None), critical=True)
    return sign_certificate(signer, builder).public_bytes(_PEM)


def client_context(server: Server) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if server.certificate is not None:
        try:
            context.load_verify_locations(server.certificate)
        except OSError as error:
            raise StorageError(
                f"cannot load the certificate {server.certificate}: {error}"
            ) from None
        return context
    # An anchor is trusted for its key. Nothing checks its own signature, so any key may make that.
    key = Ed25519PublicKey.from_public_bytes(server.identity)
    anchor = _certificate(server.identity.hex(), key, "secagg", Identity.generate())
    context.load_verify_locations(cadata=anchor.decode())
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = False  # the identity is pinned, wherever it runs
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def server_context(
    identity: Identity, folder: Path, own: tuple[Path, Path] | None
) -> ssl.SSLContext:
    """Make a certificate, unless `own` names one from another authority and its key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if own is not None:
        try:
            context.load_cert_chain(*own)
        except OSError as error:
            raise StorageError(f"cannot load {own[0]} with the key {own[1]}: {error}") from None
        return context
    key = ec.generate_private_key(ec.SECP256R1())
    # The ssl module loads keys only from files, so this one has a password that stays in memory.
    password, path = os.urandom(32).hex(), folder / "tls.pem"
    locked = serialization.BestAvailableEncryption(password.encode())
    pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, locked)
    pem += _certificate("service", key.public_key(), identity.public.hex(), identity)
    path.unlink(missing_ok=True)
    files.create(path, pem, private=True)
    context.load_cert_chain(path, password=password)
    path.unlink()
    return context
