"""Secure and robust aggregation for federated learning."""

from typing import TYPE_CHECKING

from secagg import describe, errors, rules, segments
from secagg._util.files import PathLike
from secagg._util.keywrap import Passphrase
from secagg.ckks.cipher import Cipher
from secagg.ckks.stock import TenSEALCipher
from secagg.errors import SecAggError
from secagg.local import aggregate
from secagg.roles import Privacy, Result, multiplier_for
from secagg.roles.public import Aggregator, Client, KeyHolder
from secagg.weights import Kind, Layout, Payload, Weights
from secagg.wire.identity import Identity, load_identity

if TYPE_CHECKING:
    from secagg.net.site.api import Site

__all__ = [
    "Aggregator",
    "Cipher",
    "Client",
    "Identity",
    "KeyHolder",
    "Kind",
    "Layout",
    "Payload",
    "Privacy",
    "Result",
    "SecAggError",
    "TenSEALCipher",
    "Weights",
    "aggregate",
    "connect",
    "describe",
    "errors",
    "multiplier_for",
    "rules",
    "segments",
]


def connect(
    federation: PathLike,
    *,
    identity: PathLike | Identity,
    passphrase: Passphrase = None,
    patience: float = 600.0,
    threads: int | None = None,
    state: PathLike | None = None,
) -> "Site":
    """Join the federation that a TOML file describes, as the site with this identity.

    While the aggregator cannot be reached, each request is retried for `patience` seconds. The
    `passphrase` of a key file defaults to SECAGG_PASSPHRASE. The site keeps a few small files in
    the folder `state`, which by default is beside its key. If it is a key holder, it serves as one
    in the background until it is closed.
    """
    # These are imported late, because the HTTP client is an extra.
    from secagg.federation.file import Federation
    from secagg.net.site.api import Site

    if not isinstance(identity, Identity):
        identity = load_identity(identity, passphrase)
    return Site(Federation.load(federation), identity, patience, threads, state)
