"""Every role of an encrypted round, in this process and through the real wire bytes."""

from collections import Counter
from concurrent.futures import Executor
from dataclasses import replace

from secagg._util.files import PathLike, temporary_folder
from secagg.roles import (
    AggregatorRole,
    Announcement,
    Checked,
    ClientRole,
    Committee,
    Configuration,
    HolderConfiguration,
    KeyHolderRole,
    Mode,
    Result,
    Scheme,
    SumMemory,
    has_statements,
)
from secagg.weights.flat import Flat, byte_size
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
        size = sum(scheme.segment_bytes(self._committee))
        if has_statements(scheme.parameters) and configuration.mode is Mode.LINEAR:
            size = byte_size(self._layout)  # about what the ranges will give
        if spool is None and size * len(roster) > _IN_MEMORY:
            spool = temporary_folder()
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
        self._asks = {public: holder.answer for public, holder in self._holders.items()}
        self._norms: list[float] = []
        self._stated: dict[int, ClientRole] = {}

    def _client(self, index: int, update: Flat) -> ClientRole:
        # The round's kinds count, whatever kinds the update was given.
        marked = (*self._layout.marked, *update.layout.marked)
        return ClientRole(
            self._clients[index],
            self._announcement,
            replace(self._configuration, kinds={name: self._layout[name].kind for name in marked}),
            self._committee,
            reference=self._reference,
            threads=self._client_threads,
        )

    def state(self, index: int, update: Flat) -> None:
        self._stated[index] = client = self._client(index, update)
        for segment in client.statement(weights_over(update), clip=self._clip, keeps=False):
            self._aggregator.receive(segment)

    def settle(self) -> dict[int, str]:
        """Set the ranges, and return the updates that the round leaves out, with the reasons."""
        self._aggregator.settle(self._asks)
        return self._aggregator.rejected

    def add(self, index: int, update: Flat) -> Checked:
        client = self._stated.pop(index, None) or self._client(index, update)
        ranges = self._aggregator.ranges
        checked, segments = client.upload(weights_over(update), clip=self._clip, ranges=ranges)
        for segment in segments:
            self._aggregator.receive(segment)
        self._norms.append(checked.norm)
        return checked

    def finish(self) -> Result:
        result = self._aggregator.finish(self._asks)
        are_equal = 2 * max(Counter(self._norms).values()) > len(self._norms)  # to the last bit
        if (error := self._aggregator.too_near) and not are_equal:
            raise error
        return result

    def abort(self) -> None:
        self._aggregator.abort()
        for holder in self._holders.values():
            holder.abort()
