"""A site's side of a federation: fetch the verified model, train, submit."""

import sys
import time
from collections.abc import Callable, Iterator, MutableMapping
from itertools import count, takewhile
from typing import Any, Self

from secagg.errors import MessageError, RoundError, UnreachableError, UsageError
from secagg.federation.file import Federation
from secagg.net.link import Link, log
from secagg.net.models import open_announcement, read_model
from secagg.roles import Client
from secagg.weights import Weights
from secagg.weights.weights import plain
from secagg.wire.identity import Identity
from secagg.wire.terms import reference_digest


def _is_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def _load(model: Any, weights: Weights) -> None:
    if _is_module(model):
        from secagg.torch.adapters import load_part

        load_part(model, weights)
    elif isinstance(model, Weights):
        model.binary_op(weights, lambda _, new: new, inplace=True)
    elif isinstance(model, MutableMapping):
        model.update(weights.unboxed())
    elif model is not None:
        raise UsageError("the model must be a torch module, Weights, or a dict of arrays")


class Round:
    """An open round. `weights` is its verified model."""

    def __init__(self, site: "Site", number: int, weights: Weights, client: Client) -> None:
        self._site, self._client = site, client
        self.number, self.weights = number, weights

    def submit(
        self,
        model: Any,
        *,
        degree: int | None = None,
        clip: bool = False,
        progress: Callable[[int, int], object] | None = None,
    ) -> bool:
        """Encrypt and send. Returns False if the round closed first; the next one will do.

        `degree` is the sample count. It is not used if the federation file gives the degrees, nor
        in a robust round. `progress` hears how many segments are acknowledged, and of how many.
        """
        if _is_module(model):
            from secagg.torch.adapters import select

            model = select(model, self._client.layout)
        link, scheme = self._site._link, self._client._scheme
        status = self._site._settled()
        earlier = status.get("upload") if status["round"] == self.number else None
        if earlier and earlier["received"] == earlier["segments"]:
            raise RoundError(f"this site has sent its update for round {self.number} already")
        segments = self._client.upload(
            model,
            degree=degree if scheme.terms.declared else None,
            clip=clip,
            attempt=earlier["attempt"] + 1 if earlier else 0,
        )
        for sent, segment in enumerate(segments, 1):
            try:
                link.call("POST", f"/v1/rounds/{self.number}/uploads", segment)
            except MessageError as error:
                if error.code != "duplicate":  # which says that only the acknowledgement was lost
                    raise
            except RoundError:
                if not self._site._counted_in(self.number):
                    log.warning("round %d closed before this site's update arrived", self.number)
                    return False
            if progress:
                progress(sent, len(scheme.segments))
        return True


class Site:
    """A connection to a federation's aggregator; see `secagg.connect`."""

    def __init__(
        self, federation: Federation, identity: Identity, patience: float, threads: int | None
    ) -> None:
        self._federation, self._identity, self._threads = federation, identity, threads
        self._patience = patience
        self._link = Link(federation.aggregator, identity, patience)
        self._model: tuple[int, Weights] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._link.close()

    def status(self) -> dict[str, Any]:
        """The aggregator's word on the current round."""
        status: dict[str, Any] = self._link.json("/v1/status")
        return status

    def records(self, first: int = 1) -> list[dict[str, Any]]:
        """The record of every round that has ended, from `first` on."""
        records: list[dict[str, Any]] = []
        while page := self._link.json(f"/v1/records/{max(first, 1) + len(records)}"):
            records += page
        return records

    def fetch(self) -> Weights:
        """The latest model, which the key holder has signed or, before any result, announced."""
        while True:
            status = self._settled()
            try:
                if not status["model"]:
                    return Weights(self._announced(status)[1])
                return Weights(self._fetch(status["model"]))
            except RoundError:
                continue  # a round ended meanwhile

    def rounds(self, model: Any = None) -> Iterator[Round]:
        """Each round as it opens, with `model` set to its weights, and finally to the last result.

        `model` is a torch module, `Weights` or a dict. A module or dict may hold more than the
        federation's model. A site that restarts skips a round to which it has sent already.
        """
        last = 0
        while current := self._next_round(last):
            last = current.number
            _load(model, current.weights)
            yield current
        _load(model, self.fetch())

    def _wait(self, ready: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        pause, told = 0.02, None
        while not ready(status := self.status()):
            if status["problem"] not in (None, told):
                log.warning("the aggregator is held up: %s", told := status["problem"])
            time.sleep(pause := min(1.3 * pause, 2))
        return status

    def _settled(self) -> dict[str, Any]:
        """The status, once the aggregator is no longer between rounds."""
        give_up = time.monotonic() + self._patience
        status = self._wait(
            lambda s: s["phase"] != "waiting" or (s["problem"] and time.monotonic() > give_up)
        )
        if status["phase"] == "waiting":
            raise UnreachableError(f"the aggregator cannot open a round: {status['problem']}")
        return status

    def _next_round(self, last: int) -> Round | None:
        """The next open round that this site has not sent to, or None if no more will open."""

        def ready(status: dict[str, Any]) -> bool:
            upload = status.get("upload")
            sent = upload and upload["received"] == upload["segments"]
            is_next = status["phase"] == "open" and status["round"] > last and not sent
            return bool(is_next or status["phase"] == "finished")

        self._name()
        while (status := self._wait(ready))["phase"] != "finished":
            try:
                return self._join(status)
            except RoundError:
                continue  # it ended meanwhile
        return None

    def _name(self) -> str:
        for site in self._federation.sites:
            if site.identity == self._identity.public:
                return site.name
        raise UsageError(f"{self._identity!r} is not among the federation's sites")

    def _counted_in(self, number: int) -> bool:
        """Whether a round that has closed has this site's whole upload."""
        status = self._settled()
        if status["round"] == number:
            return self._name() in status["sent"]
        sites = self._link.json(f"/v1/records/{number}")[0]["sites"]
        return any(site["name"] == self._name() and site["outcome"] != "absent" for site in sites)

    def _fetch(self, number: int) -> Weights:
        if self._model is None or self._model[0] < number:
            parts = (self._link.call("GET", f"/v1/models/{number}/{part}") for part in count())
            self._model = number, read_model(list(takewhile(len, parts)), self._federation, number)
        if self._model[0] > number:
            raise MessageError("wrong-round", "the aggregator offers an older model than it did")
        return self._model[1]

    def _announced(self, status: dict[str, Any]) -> tuple[bytes, Weights]:
        """The current round's announcement and model, checked against the federation file."""
        model = self._fetch(status["model"])
        announcement = self._link.call("GET", f"/v1/rounds/{status['round']}/announcement")
        proposal = open_announcement(announcement, self._federation, status["round"]).proposal
        if proposal.reference != reference_digest(plain(model, "the model"), model.layout):
            raise MessageError("altered", "the model is not the one that the key holder announced")
        expected = self._federation.terms(model.layout), self._federation.roster
        if (proposal.terms, list(proposal.roster)) != expected:
            raise MessageError(
                "policy",
                "the round's sites, rule or limits differ from this federation file's; get the "
                "consortium's current file",
            )
        return announcement, model

    def _join(self, status: dict[str, Any]) -> Round:
        federation, (announcement, model) = self._federation, self._announced(status)
        client = Client(
            self._identity,
            announcement,
            key_holder=federation.key_holder.identity,
            reference=model,
            min_clients=federation.min_clients,
            engine=federation.engine,
            threads=self._threads,
        )
        return Round(self, status["round"], Weights(model), client)
