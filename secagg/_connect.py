"""`connect`, which imports the HTTP client only when it is called."""

from typing import TYPE_CHECKING

from secagg._keyfile import Passphrase, PathLike
from secagg.wire.identity import Identity

if TYPE_CHECKING:
    from secagg.net.site import Site


def connect(
    federation: PathLike,
    *,
    identity: PathLike | Identity,
    passphrase: Passphrase = None,
    patience: float = 600.0,
    threads: int | None = None,
) -> "Site":
    """Join the federation that a TOML file describes, as the site with this identity.

    While the aggregator cannot be reached, each request is retried for `patience` seconds.
    """
    from secagg.net.federation import Federation
    from secagg.net.site import Site

    if not isinstance(identity, Identity):
        identity = Identity.load(identity, passphrase)
    return Site(Federation.load(federation), identity, patience, threads)
