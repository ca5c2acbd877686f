"""Commands that run the services."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from secagg._util.pool import thread_count
from secagg.cli.common import FederationFile, IdentityFile, Threads, load_identity
from secagg.errors import UsageError
from secagg.federation.file import Federation


def _address(option: str, text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not port.isdecimal():
        raise UsageError(f"{option} takes HOST:PORT or PORT, not {text!r}")
    return host.strip("[]") or "127.0.0.1", int(port)


def _command(role: str, description: str) -> Callable[..., None]:
    def command(
        federation_file: FederationFile,
        identity: IdentityFile,
        state: Annotated[
            Path | None,
            typer.Option(
                help="The folder for durable state. [default: beside the key, as NAME.state]"
            ),
        ] = None,
        listen: Annotated[
            str | None,
            typer.Option(help="HOST:PORT to bind. [default: those of the service's url]"),
        ] = None,
        monitor: Annotated[
            str | None,
            typer.Option(
                help="[HOST:]PORT for open /health and /metrics, on 127.0.0.1 by default."
            ),
        ] = None,
        tls_certificate: Annotated[
            Path | None,
            typer.Option(
                help="A certificate from your own authority. [default: one from the identity]"
            ),
        ] = None,
        tls_key: Annotated[Path | None, typer.Option(help="That certificate's key.")] = None,
        threads: Threads = None,
    ) -> None:
        from secagg.net import service, tls
        from secagg.net.aggregator import AggregatorService
        from secagg.net.key_holder import KeyHolderService

        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        service.log.setLevel(logging.INFO)
        federation, party = Federation.load(federation_file), load_identity(identity)
        server, folder = getattr(federation, role), state or identity.with_suffix(".state")
        federation.require_role(party, server)
        own = (tls_certificate, tls_key) if tls_certificate and tls_key else None
        given = [part is not None for part in (tls_certificate, tls_key, server.certificate)]
        if any(given) and not all(given):
            raise UsageError(
                f"--tls-certificate, --tls-key and `certificate` in [{role}] go together; give all "
                "three or none"
            )
        kind = AggregatorService if role == "aggregator" else KeyHolderService
        running = kind(federation, party, folder, thread_count(threads))
        context = tls.server_context(party, folder, own) if server.secure else None
        listener = service.listen(*(_address("--listen", listen) if listen else server.address))
        watcher = service.listen(*_address("--monitor", monitor)) if monitor else None
        service.log.info("the %s serves %s, with its state in %s", server.role, server.url, folder)
        service.serve(running, listener, context, watcher)

    command.__name__, command.__doc__ = role, description
    return command


aggregator = _command("aggregator", "Open rounds, collect the sites' uploads and serve the model.")
key_holder = _command("key_holder", "Make each round's key, and decrypt one result with it.")
