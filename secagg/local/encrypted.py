"""Every role of an encrypted round, in this process and through the real wire bytes."""

import tempfile
from concurrent.futures import Executor
from typing import Any

from secagg._util.files import PathLike
from secagg.roles import Aggregator, Checked, Client, Job, KeyHolder, Result, jobs
from secagg.weights.flat import Flat
from secagg.weights.weights import weights_over
from secagg.wire.identity import Identity

_IN_MEMORY = 2**29  # bytes of uploads; more go to disk


class EncryptedRound:
    def __init__(
        self,
        job: Job,
        clip: bool,
        threads: int,
        abreast: int,
        spool: PathLike | None,
        executor: Executor | None,
    ) -> None:
        self._job = job
        self._clip = clip
        self._threads = -(-threads // abreast)  # for each client
        reference = job.encoding.reference
        self._reference = None if reference is None else weights_over(reference)
        self._clients = [Identity.generate() for _ in range(job.terms.clients)]
        roster = [client.public for client in self._clients]
        settings, server = job.settings, Identity.generate()
        holders = [Identity.generate() for _ in range(settings.key_holders or 1)]
        publics = [holder.public for holder in holders]
        # What each role is told, in the keywords of the round's protocol.
        seats: dict[str, Any] = {"key_holder": publics[0]}
        holding: dict[str, Any] = {"reference": self._reference}
        self._agreed = seats
        if settings.key_holders is not None:
            seats = {"key_holders": publics}
            holding = seats | {"colluding": settings.colluding}
            terms = ("rule", "degrees", "bound", "max_norm", "privacy")
            self._agreed = holding | {name: getattr(settings, name) for name in terms}
        if spool is None and jobs.upload_bytes(job) * len(roster) > _IN_MEMORY:
            spool = tempfile.gettempdir()
        self._aggregator = Aggregator.for_job(
            server,
            job,
            **seats,
            roster=roster,
            threads=threads,
            spool=spool,
            executor=executor,
        )
        self._holders = {
            holder.public: KeyHolder(
                holder,
                self._aggregator.proposal,
                aggregator=server.public,
                roster=roster,
                min_clients=settings.min_clients,
                threads=threads,
                **holding,
            )
            for holder in holders
        }
        self._aggregator.open([holder.offer for holder in self._holders.values()])

    def add(self, index: int, update: Flat) -> Checked:
        layout = self._job.terms.layout  # whose kinds count, whatever the update was given
        client = Client(
            self._clients[index],
            self._aggregator.announcement,
            **self._agreed,
            reference=self._reference,
            min_clients=self._job.settings.min_clients,
            engine=self._job.settings.engine,
            threads=self._threads,
            kinds={name: layout[name].kind for name in (*layout.marked, *update.layout.marked)},
        )
        checked, segments = client.prepare(weights_over(update), None, self._clip)
        for segment in segments:
            self._aggregator.receive(segment)
        return checked

    def finish(self) -> Result:
        asks = {public: holder.answer for public, holder in self._holders.items()}
        # Nothing can stand in for a lone key holder, so its errors are the round's.
        return self._aggregator.finish(asks if len(asks) > 1 else asks.popitem()[1])

    def abort(self) -> None:
        self._aggregator.abort()
        for holder in self._holders.values():
            holder.abort()
