"""Every role of an encrypted round, in this process and through the real wire bytes."""

import tempfile
from concurrent.futures import Executor
from dataclasses import replace

from secagg._util.files import PathLike
from secagg.roles import (
    AggregatorRole,
    Announcement,
    Checked,
    ClientRole,
    Committee,
    Configuration,
    HolderConfiguration,
    KeyHolderRole,
    Result,
    Scheme,
    SumMemory,
)
from secagg.weights.flat import Flat
from secagg.weights.weights import weights_over
from secagg.wire.identity import Identity

_IN_MEMORY = 2**29  # bytes of uploads. A larger round spools them to disk


class EncryptedRound:
    def __init__(
        self,
        configuration: Configuration,
        scheme: Scheme,
        clip: bool,
        threads: int,
        abreast: int,
        spool: PathLike | None,
        executor: Executor | None,
    ) -> None:
        """`abreast` clients will encrypt at once, and share the `threads`."""
        self._configuration, self._clip = configuration, clip
        self._layout = scheme.parameters.layout
        self._client_threads = -(-threads // abreast)
        reference = scheme.encoding.reference
        self._reference = None if reference is None else weights_over(reference)
        self._clients = [Identity.generate() for _ in range(scheme.parameters.clients)]
        server, *holders = (Identity.generate() for _ in range(1 + configuration.key_holders))
        roster = [client.public for client in self._clients]
        self._committee = Committee.of([h.public for h in holders], configuration.colluding)
        if spool is None and sum(scheme.segment_bytes(self._committee)) * len(roster) > _IN_MEMORY:
            spool = tempfile.gettempdir()
        self._aggregator = AggregatorRole(
            server,
            configuration,
            scheme,
            self._committee,
            roster,
            threads=threads,
            spool=spool,
            executor=executor,
        )
        agreed = HolderConfiguration(
            aggregator=server.public,
            roster=roster,
            committee=self._committee,
            min_clients=configuration.min_clients,
            allow_dominance=configuration.allow_dominance,
        )
        self._holders = {
            holder.public: KeyHolderRole.accept(
                holder, self._aggregator.proposal, agreed, SumMemory(None), threads=threads
            )
            for holder in holders
        }
        self._aggregator.open(holder.offer for holder in self._holders.values())
        self._announcement = Announcement.verified(self._aggregator.announcement, server.public)

    def add(self, index: int, update: Flat) -> Checked:
        # The round's kinds count, whatever kinds the update was given.
        marked = (*self._layout.marked, *update.layout.marked)
        client = ClientRole(
            self._clients[index],
            self._announcement,
            replace(self._configuration, kinds={name: self._layout[name].kind for name in marked}),
            self._committee,
            reference=self._reference,
            threads=self._client_threads,
        )
        checked, segments = client.upload(weights_over(update), clip=self._clip)
        for segment in segments:
            self._aggregator.receive(segment)
        return checked

    def finish(self) -> Result:
        return self._aggregator.finish({public: h.answer for public, h in self._holders.items()})

    def abort(self) -> None:
        self._aggregator.abort()
        for holder in self._holders.values():
            holder.abort()
