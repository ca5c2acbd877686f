"""A site's link to the aggregator's service. The site API and the command both work through it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

from secagg.errors import MessageError, RoundError, UnreachableError, UsageError
from secagg.federation.file import Federation
from secagg.federation.records import Record
from secagg.net.link import Link, log
from secagg.net.models import announced_round, read_model
from secagg.roles import Client
from secagg.weights import Weights
from secagg.weights.weights import flat_of
from secagg.wire.identity import Identity

Status = dict[str, Any]  # the JSON of /v1/status


@dataclass(frozen=True)
class Seat:
    """This site's place in an open round."""

    number: int
    model: Weights
    client: Client


def _has_sent(status: Status) -> bool:
    upload = status.get("upload")
    return bool(upload and upload["received"] == upload["segments"])


class RemoteAggregator:
    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        patience: float,
        threads: int | None = None,
    ) -> None:
        self._federation = federation
        self._identity = identity
        self._patience = patience
        self._threads = threads
        self._link = Link(federation.aggregator, identity, patience)
        self._model: tuple[int, Weights] | None = None

    def close(self) -> None:
        self._link.close()

    def own_name(self) -> str:
        for site in self._federation.sites:
            if site.identity == self._identity.public:
                return site.name
        raise UsageError(
            f"{self._identity!r} is not among the federation's sites", option="identity"
        )

    def status(self) -> Status:
        status: Status = self._link.json("/v1/status")
        return status

    def records(self, first: int) -> list[Record]:
        records: list[Record] = []
        while page := self._link.json(f"/v1/records/{max(first, 1) + len(records)}"):
            records += page
        return records

    def wait(self, ready: Callable[[Status], object]) -> Status:
        pause, told = 0.02, None
        while not ready(status := self.status()):
            if status["problem"] not in (None, told):
                told = status["problem"]
                log.warning("the aggregator is held up: %s", told)
            pause = min(1.3 * pause, 2)
            time.sleep(pause)
        return status

    def settled(self) -> Status:
        """The status, once the aggregator is no longer between rounds."""
        give_up = time.monotonic() + self._patience

        def ready(status: Status) -> bool:
            stuck = bool(status["problem"]) and time.monotonic() > give_up
            return stuck or status["phase"] != "waiting"

        if (status := self.wait(ready))["phase"] == "waiting":
            raise UnreachableError(f"the aggregator cannot open a round: {status['problem']}")
        return status

    def latest(self) -> tuple[int, Weights]:
        """The last round that released, or 0, and a copy of the model after it."""
        while True:
            status = self.settled()
            try:
                if number := status["model"]:
                    return number, Weights(self._fetch(number))
                _, first = self._announced(status)  # nothing else vouches for the first model
                return 0, Weights(first)
            except RoundError:
                continue  # a round ended meanwhile

    def next_seat(self, last: int) -> Seat | None:
        """In the next open round that this site has not sent to, or None if no more will open."""

        def ready(status: Status) -> bool:
            is_next = status["phase"] == "open" and status["round"] > last and not _has_sent(status)
            return bool(is_next or status["phase"] == "finished")

        self.own_name()
        while (status := self.wait(ready))["phase"] != "finished":
            try:
                return self.join(status)
            except RoundError:
                continue  # it ended meanwhile
        return None

    def join(self, status: Status) -> Seat:
        announcement, model = self._announced(status)
        client = Client(
            self._identity,
            announcement,
            key_holder=self._federation.key_holder.identity,
            reference=model,
            min_clients=self._federation.settings.min_clients,
            engine=self._federation.settings.engine,
            threads=self._threads,
        )
        return Seat(status["round"], model, client)

    def submit(
        self,
        seat: Seat,
        update: Any,
        degree: int | None,
        clip: bool,
        progress: Callable[[int, int], object] | None,
    ) -> bool:
        """Returns False if the round closed first."""
        client, number = seat.client, seat.number
        status, attempt = self.settled(), 0
        if status["round"] == number and status.get("upload"):
            if _has_sent(status):
                raise RoundError(f"this site has sent its update for round {number} already")
            attempt = status["upload"]["attempt"] + 1
        stated = degree if client.states_degree else None
        segments = client.upload(update, degree=stated, clip=clip, attempt=attempt)
        for sent, segment in enumerate(segments, 1):
            try:
                self._link.call("POST", f"/v1/rounds/{number}/uploads", segment)
            except MessageError as error:
                if error.code != "duplicate":  # which says that only the acknowledgement was lost
                    raise
            except RoundError:
                if not self._counted_in(number):
                    log.warning("round %d closed before this site's update arrived", number)
                    return False
            if progress:
                progress(sent, client.segment_count)
        return True

    def _counted_in(self, number: int) -> bool:
        """Whether a round that has closed has this site's whole upload."""
        status, name = self.settled(), self.own_name()
        if status["round"] == number:
            return name in status["sent"]
        sites = self._link.json(f"/v1/records/{number}")[0]["sites"]
        return any(site["name"] == name and site["outcome"] != "absent" for site in sites)

    def _fetch(self, number: int) -> Weights:
        if self._model is None or self._model[0] < number:
            parts = (self._link.call("GET", f"/v1/models/{number}/{part}") for part in count())
            self._model = number, read_model(list(takewhile(len, parts)), self._federation, number)
        held, model = self._model
        if held > number:
            raise MessageError("wrong-round", "the aggregator offers an older model than it did")
        return model

    def _announced(self, status: Status) -> tuple[bytes, Weights]:
        """The current round's announcement and model, checked against the federation file."""
        federation, model = self._federation, self._fetch(status["model"])
        announcement = self._link.call("GET", f"/v1/rounds/{status['round']}/announcement")
        charter = announced_round(announcement, federation, status["round"]).charter
        if not charter.has_reference(flat_of(model, "the model")):
            raise MessageError("altered", "the model is not the one that the key holder announced")
        if charter.terms != federation.terms(model.layout) or charter.roster != federation.roster:
            raise MessageError(
                "policy",
                "the round's sites, rule or limits differ from this federation file's; get the "
                "consortium's current file",
            )
        return announcement, model
