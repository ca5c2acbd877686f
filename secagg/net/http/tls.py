"""TLS with no certificates to distribute, because the aggregator's identity is the authority.

At each start the aggregator makes a TLS key, and signs a certificate for it with its identity. A
caller trusts only the public identity in the federation file.
"""

import datetime
import os
import ssl
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import NameOID

from secagg._util import files, keywrap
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
        files.ordinary_size(server.certificate, limit=files.SMALL)  # each new link reads it again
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
    if own is None:
        key = ec.generate_private_key(ec.SECP256R1())
        issuer = identity.public.hex()
        return _context_with(
            key, _certificate("service", key.public_key(), issuer, identity), folder
        )
    certificates, secret = (files.read(path, limit=files.SMALL) for path in own)
    try:
        chain = (each.public_bytes(_PEM) for each in x509.load_pem_x509_certificates(certificates))
        return _context_with(_private_key(secret), b"".join(chain), folder)
    except (ssl.SSLError, UnsupportedAlgorithm, ValueError) as error:
        raise StorageError(f"cannot load {own[0]} with the key {own[1]}: {error}") from None


def _private_key(pem: bytes) -> PrivateKeyTypes:
    with suppress(TypeError):  # the key is encrypted
        return serialization.load_pem_private_key(pem, None)
    if (passphrase := keywrap.environment_passphrase()) is None:
        raise ValueError("the key is under a passphrase; set SECAGG_PASSPHRASE")
    return serialization.load_pem_private_key(pem, passphrase.encode())


def _context_with(key: PrivateKeyTypes, chain: bytes, folder: Path) -> ssl.SSLContext:
    # The ssl module loads keys only from files, so this one has a password that stays in memory.
    password, path = os.urandom(32).hex(), folder / "tls.pem"
    locked = serialization.BestAvailableEncryption(password.encode())
    pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, locked) + chain
    path.unlink(missing_ok=True)
    files.create(path, pem, private=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(path, password=password)
    finally:
        path.unlink()
    return context
