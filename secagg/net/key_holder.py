"""Protocol 1's key holder, as a service. It serves one round at a time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import anyio.from_thread
import prometheus_client as prometheus
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from secagg.errors import MessageError, MismatchError, RoundError, SecAggError
from secagg.federation.file import Federation
from secagg.federation.store import ForeignError, Store
from secagg.federation.watched import Watched
from secagg.net import frames
from secagg.net.link import log
from secagg.net.service import Service, read_body
from secagg.roles import Journal, KeyHolder, parties_of, resumed
from secagg.weights import Payload, Weights
from secagg.wire.identity import Identity

MAX_MODEL = 2**34  # bytes of a reference


class _RoundJournal(Journal):
    """A round's state. Its first write also replaces the reference, in the same transaction."""

    def __init__(self, store: Store, reference: Weights | None, *, is_new: bool) -> None:
        self._store = store
        self._reference = reference
        self._is_new = is_new

    def read(self, name: str) -> bytes:
        return self._store.get_bytes(name)

    def write(self, name: str, data: bytes) -> None:
        with self._store.transaction():
            if self._is_new:
                model = b"" if self._reference is None else Payload(self._reference).to_bytes()
                self._store.put_bytes("reference", model)
            self._store.put_bytes(name, data)
        self._is_new = False


class KeyHolderService(Service):
    def __init__(
        self, federation: Federation, identity: Identity, folder: Path, threads: int | None = None
    ) -> None:
        self._file = Watched(
            federation, lambda new: new.require_role(identity, new.key_holder_service())
        )
        routes = [
            Route("/v1/reference", self._put_reference, methods=["PUT"]),
            Route("/v1/round", self._propose, methods=["PUT"]),
            Route("/v1/round", self._abort, methods=["DELETE"]),
            Route("/v1/requests", self._request, methods=["POST"]),
            Route("/v1/answers/{digest}", self._answer),
        ]
        super().__init__(identity.public, folder, routes)
        self._identity = identity
        self._threads = threads
        self._lock = threading.Lock()
        try:
            self.store = Store(folder, identity)
        except ForeignError:  # an earlier identity's, whose secrets this one cannot open
            self.store = Store(folder / identity.public.hex()[:8], identity)
        self._offered: Weights | None = None
        self._steps = prometheus.Counter(
            "secagg_key_holder_steps", "Phases entered", ["phase"], registry=self.health.registry
        )
        stored = self.store.get_bytes("reference")
        reference = Payload.from_bytes(stored).weights if stored else None
        journal = _RoundJournal(self.store, reference, is_new=False)
        self._holder = resumed(identity, journal, reference, threads)

    def may_call(self, caller: bytes) -> bool:
        """The file's aggregator, or the one whose round this is."""
        if caller == self._file.read().aggregator.identity:
            return True
        return self._holder is not None and caller == parties_of(self._holder.offer).aggregator

    def problems(self) -> list[str | None]:
        return [self._file.fault]

    @contextmanager
    def running(self) -> Iterator[None]:
        with closing(self.store):
            yield

    def _make(self, proposal: bytes, reference: Weights | None) -> KeyHolder:
        federation = self._file.read()
        return KeyHolder(
            self._identity,
            proposal,
            aggregator=federation.aggregator.identity,
            roster=federation.roster,
            reference=reference,
            min_clients=federation.settings.min_clients,
            threads=self._threads,
            journal=_RoundJournal(self.store, reference, is_new=True),
        )

    def _references(self) -> list[Weights | None]:
        """The model that the aggregator has sent, the last result, the last reference, or none."""
        held = [self._offered]
        if self._holder is not None:
            held += [self._holder.result, self._holder.reference]
        return [*(model for model in held if model is not None), None]

    def _announce(self, proposal: bytes) -> bytes:
        with self._lock:
            if self._holder is not None and self._holder.proposal == proposal:
                return self._holder.announcement
            for reference in self._references():
                try:
                    holder = self._make(proposal, reference)  # this overwrites the last key
                except MismatchError:
                    continue
                self._holder, self._offered, self.health.storage = holder, None, None
                self._steps.labels(holder.phase).inc()
                return holder.announcement
            raise MessageError("reference", "the key holder lacks this round's reference; send it")

    def _step(self, action: Callable[[KeyHolder], Any]) -> Any:
        with self._lock:
            if self._holder is None:
                raise RoundError("the key holder has no round; start a new one")
            before = self._holder.phase
            try:
                outcome = action(self._holder)
                self.health.storage = None
                return outcome
            finally:
                if self._holder.phase is not before:
                    self._steps.labels(self._holder.phase).inc()
                    log.info("the round is %s", self._holder.phase)

    async def _streamed(
        self, request: Request, consume: Callable[[Iterator[bytes]], object]
    ) -> Response:
        """Hand a body's messages to a worker thread as they arrive."""
        stream = request.stream()

        async def chunk() -> bytes:
            return await anext(stream, b"")

        try:
            messages = frames.unframed(iter(partial(anyio.from_thread.run, chunk), b""))
            await run_in_threadpool(consume, messages)
        except SecAggError as error:
            if getattr(error, "code", None) != "too-large":
                await _drain(chunk)
            raise
        await _drain(chunk)
        return Response(status_code=204)

    async def _put_reference(self, request: Request) -> Response:
        def consume(messages: Iterator[bytes]) -> None:
            size, segments = 0, []
            for message in messages:
                segments.append(message)
                if (size := size + len(message)) > MAX_MODEL:
                    raise MessageError("too-large", f"the model is over {MAX_MODEL:,} bytes")
            self._offered = Payload.from_segments(segments).weights

        return await self._streamed(request, consume)

    async def _propose(self, request: Request) -> Response:
        return Response(await run_in_threadpool(self._announce, await read_body(request)))

    async def _abort(self, request: Request) -> Response:
        await run_in_threadpool(self._step, KeyHolder.abort)
        return Response(status_code=204)

    async def _request(self, request: Request) -> Response:
        return await self._streamed(request, lambda parts: self._step(lambda h: h.answer(parts)))

    async def _answer(self, request: Request) -> Response:
        try:
            digest = bytes.fromhex(request.path_params["digest"])
        except ValueError:
            digest = b""
        answer = await run_in_threadpool(self._step, lambda h: h.stored_answer(digest))
        if answer is None:
            raise MessageError("not-found", "the key holder has not answered that request")
        return StreamingResponse(frames.framed(answer))


async def _drain(chunk: Callable[[], Any]) -> None:
    """A caller that is still sending would miss the response, and try again for ever."""
    size = 0
    while size <= MAX_MODEL and (data := await chunk()):
        size += len(data)
