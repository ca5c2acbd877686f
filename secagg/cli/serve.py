"""Commands that keep running: the aggregator, and a key holder."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from secagg._util import files
from secagg._util.checks import shown
from secagg._util.logs import log
from secagg._util.pool import thread_count
from secagg.cli.common import load_identity
from secagg.cli.options import FederationFile, IdentityFile, State, Threads
from secagg.cli.signals import Terminated
from secagg.errors import UsageError
from secagg.federation.file import Federation
from secagg.federation.watched import Watched
from secagg.net.site.agreement import FileVersions
from secagg.net.site.consent import consent_of
from secagg.net.site.key_holder_worker import KeyHolderWorker
from secagg.storage import migrations
from secagg.wire.identity import folder_of, state_folder

if TYPE_CHECKING:
    from secagg.net.http.health import Health

Listen = Annotated[str | None, Option(help="HOST:PORT to bind.", show_default="those of its url")]
Monitor = Annotated[
    str | None,
    Option(help="Serve /health and /metrics to anyone at HOST:PORT, or at 127.0.0.1's PORT."),
]
Certificate = Annotated[
    Path | None,
    Option(help="A certificate from your own authority.", show_default="one from the identity"),
]
CertificateKey = Annotated[Path | None, Option(help="That certificate's key.")]


def _address(option: str, text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or len(port) > 5:
        raise UsageError(f"{option} takes HOST:PORT or PORT, not {shown(text)}")
    return host.strip("[]") or "127.0.0.1", int(port)


@contextmanager
def _until_stopped() -> Iterator[None]:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    with suppress(Terminated):  # a signal is the normal way to stop a service
        yield


def _monitor(health: "Health", monitor: str | None) -> None:
    from secagg.net.http import serving

    if monitor:
        listener = serving.listen(*_address("--monitor", monitor), "--monitor")
        serving.in_background(health.app, listener)


def aggregator(
    federation_file: FederationFile,
    identity: IdentityFile,
    state: State = None,
    listen: Listen = None,
    monitor: Monitor = None,
    tls_certificate: Certificate = None,
    tls_key: CertificateKey = None,
    threads: Threads = None,
    drop_round: Annotated[
        int | None, Option(help="End the open round, which has this number, without a result.")
    ] = None,
) -> None:
    """Open rounds, collect the sites' uploads and serve the model."""
    from secagg.net.http import connections, serving, tls  # only this command needs them
    from secagg.net.server.routes import AggregatorService

    with _until_stopped():
        federation, party = Federation.load(federation_file), load_identity(identity)
        at, folder = federation.aggregator, state_folder(party, state)
        own = (tls_certificate, tls_key) if tls_certificate and tls_key and at.certificate else None
        if not own and (tls_certificate or tls_key or (at.certificate and not listen)):
            raise UsageError(
                "--tls-certificate, --tls-key and `certificate` in [aggregator] go together; give "
                "all three or none. Behind a proxy that ends TLS, give `certificate` and --listen"
            )
        service = AggregatorService(federation, party, folder, thread_count(threads), drop_round)
        context = tls.server_context(party, folder, own) if at.secure else None
        connections.raise_file_limit()
        listener = serving.listen(*(_address("--listen", listen) if listen else at.address))
        _monitor(service.health, monitor)
        log.info("the aggregator serves %s, with its state in %s", at.url, folder)
        with service.running():
            serving.make_server(service.app, context).run([listener])


def key_holder(
    federation_file: FederationFile,
    identity: IdentityFile,
    state: State = None,
    monitor: Monitor = None,
    threads: Threads = None,
) -> None:
    """Serve as one of the file's key holders. It calls the aggregator, and listens on no port."""
    from secagg.net.http.health import Health

    with _until_stopped():
        federation, party = Federation.load(federation_file), load_identity(identity)
        file, at = Watched(federation), federation.aggregator
        if not FileVersions(file, consent_of(file, party, state)).holds_keys(party.public):
            raise UsageError(
                f"{party!r} is not among the key holders that the federation file names"
            )
        files.make_folder(folder := folder_of(party, at.identity, state))
        migrations.forget_protocol_1_key(party, state_folder(party, state))
        with closing(KeyHolderWorker(file, party, folder, thread_count(threads))) as worker:
            _monitor(Health(folder, lambda: [worker.problem, file.fault]), monitor)
            log.info("the key holder calls %s, with its state in %s", at.url, folder)
            worker.run()
