"""The routes by which sites get a model, or the sum that leads to it, and endorse it."""

from collections.abc import Callable
from functools import partial

from starlette.responses import Response

from secagg.errors import MessageError, RoundError
from secagg.net.http import frames
from secagg.net.http.service import get, post
from secagg.net.server.access import Access
from secagg.net.server.rounds import Rounds
from secagg.roles import Endorsement
from secagg.storage.store import Store


class ModelRoutes:
    def __init__(
        self,
        aggregator: bytes,
        store: Store,
        rounds: Rounds,
        access: Access,
        note_joining: Callable[[bytes], None],
    ) -> None:
        self._aggregator, self._store, self._rounds = aggregator, store, rounds
        self._access, self._note_joining = access, note_joining
        model = "/v1/models/{round:int}"
        self.routes = [
            get(model + "/{part:int}", partial(self._part, "model")),
            get(model + "/state/{part:int}", partial(self._part, "state")),
            get(model + "/release/{part:int}", partial(self._part, "release")),
            get("/v1/endorsements/{round:int}", self._endorsements),
            post("/v1/endorsements", self._endorse, 2**8),
        ]

    def _part(self, item: str, caller: bytes, number: int, part: int) -> bytes:
        history = self._rounds.history
        if (first := self._access.first_model(caller, history.checkpoint.model)) is None:
            raise MessageError("policy", "a key holder that is no site does not get the model")
        if number < first and number in history.checkpoint.kept:
            raise RoundError(
                f"round {number}'s model is from before this site joined; it gets the models "
                f"from round {first}'s on"
            )
        if item == "release" and number == first != 0:  # less that sum, a model is the one before
            return b""
        if (number, part) == (history.checkpoint.model, 0):
            self._note_joining(caller)
        return history.part(number, item, part)

    def _endorsements(self, caller: bytes, number: int) -> Response:
        return Response(b"".join(frames.framed(self._store.get(f"endorsements/{number}"))))

    def _endorse(self, caller: bytes, message: bytes) -> None:
        endorsement = Endorsement.verified(message, self._aggregator)
        if endorsement.signer != caller or not self._access.is_site(caller):
            raise MessageError("policy", "only a site can endorse a model, and only for itself")
        if endorsement.number > self._rounds.history.checkpoint.ended:
            raise RoundError(f"round {endorsement.number} has not ended")
        place = int.from_bytes(caller[:8], "little") >> 1  # one for each site
        self._store.set_part(f"endorsements/{endorsement.number}", place, message)
        self._rounds.changes.note()
