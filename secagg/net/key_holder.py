"""The key holder as a service, and the aggregator's link to it. It serves one round at a time."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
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
from secagg.net import frames
from secagg.net.link import Link, log
from secagg.net.service import Service, read_body
from secagg.net.store import Store
from secagg.roles.resumable import ResumableKeyHolder
from secagg.weights import Payload, Weights
from secagg.weights.weights import boxed
from secagg.wire.envelope import NOTHING, Message, Subject
from secagg.wire.identity import Identity
from secagg.wire.terms import Proposal

MAX_MODEL = 2**34  # bytes of a reference


class KeyHolderService(Service):
    def __init__(
        self, federation: Federation, identity: Identity, folder: Path, threads: int | None = None
    ) -> None:
        federation.require_role(identity, federation.key_holder)
        routes = [
            Route("/v1/reference", self._put_reference, methods=["PUT"]),
            Route("/v1/round", self._propose, methods=["PUT"]),
            Route("/v1/round", self._abort, methods=["DELETE"]),
            Route("/v1/requests", self._request, methods=["POST"]),
            Route("/v1/answers/{digest}", self._answer),
        ]
        super().__init__(identity.public, {federation.aggregator.identity}, routes)
        self._identity, self._lock = identity, threading.Lock()
        self._policy: dict[str, Any] = {
            "aggregator": federation.aggregator.identity,
            "roster": federation.roster,
            "min_clients": federation.min_clients,
            "threads": threads,
        }
        self.store = Store(folder, identity)
        self._offered: Weights | None = None
        self._holder: ResumableKeyHolder | None = None
        self._steps = prometheus.Counter(
            "secagg_key_holder_steps", "Phases entered", ["phase"], registry=self.registry
        )
        if state := self.store.get_bytes("round"):
            stored = self.store.get_bytes("reference")
            try:
                self._holder = self._make(
                    None, state, Payload.from_bytes(stored).weights if stored else None
                )
            except MessageError as error:
                if error.code not in ("policy", "stranger"):
                    raise
                log.warning("the stored round is dropped, as the federation has changed: %s", error)
                self.store.delete("round")

    @contextmanager
    def running(self) -> Iterator[None]:
        with closing(self.store):
            yield

    def _make(
        self, proposal: bytes | None, state: bytes | None, reference: Weights | None
    ) -> ResumableKeyHolder:
        first = state is None

        def save(state: bytes) -> None:
            nonlocal first
            with self.store.transaction():
                if first:
                    data = b"" if reference is None else Payload(reference).to_bytes()
                    self.store.put_bytes("reference", data)
                self.store.put_bytes("round", state)
            first = False

        return ResumableKeyHolder(
            self._identity, proposal, state, save, reference=reference, **self._policy
        )

    def _references(self) -> Iterator[Weights]:
        """The last result, the last reference, or the model that the aggregator has sent."""
        if self._offered is not None:
            yield self._offered
        if self._holder and self._holder._release:
            yield boxed(self._holder._release.values)
        if self._holder and self._holder._scheme.reference:
            yield boxed(self._holder._scheme.reference)

    def _announce(self, proposal: bytes) -> bytes:
        with self._lock:
            if self._holder is not None and self._holder.proposal == proposal:
                return self._holder.announcement
            bare = Proposal.open(proposal, self._policy["aggregator"]).reference == NOTHING
            for reference in [None] if bare else self._references():
                try:
                    holder = self._make(proposal, None, reference)  # this overwrites the last key
                except MismatchError:
                    continue
                self._holder, self._offered = holder, None
                self._steps.labels(holder.phase).inc()
                return holder.announcement
            raise MessageError("reference", "the key holder lacks this round's reference; send it")

    def _step(self, action: Callable[[ResumableKeyHolder], Any]) -> Any:
        with self._lock:
            if self._holder is None:
                raise RoundError("the key holder has no round; start a new one")
            before = self._holder.phase
            try:
                return action(self._holder)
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
        await run_in_threadpool(self._step, ResumableKeyHolder.abort)
        return Response(status_code=204)

    async def _request(self, request: Request) -> Response:
        return await self._streamed(request, lambda parts: self._step(lambda h: h.answer(parts)))

    async def _answer(self, request: Request) -> Response:
        try:
            digest = bytes.fromhex(request.path_params["digest"])
        except ValueError:
            digest = b""
        answer = await run_in_threadpool(self._step, lambda holder: holder._recorded(digest))
        if answer is None:
            raise MessageError("not-found", "the key holder has not answered that request")
        return StreamingResponse(frames.framed(answer))


async def _drain(chunk: Callable[[], Any]) -> None:
    """A caller that is still sending would miss the response, and try again for ever."""
    size = 0
    while size <= MAX_MODEL and (data := await chunk()):
        size += len(data)


class RemoteKeyHolder:
    """What an aggregator needs of the service. Every call is safe to repeat."""

    def __init__(self, link: Link) -> None:
        self.link = link

    def announce(self, proposal: bytes, reference: Weights) -> bytes:
        while True:
            try:
                return self.link.call("PUT", "/v1/round", proposal)
            except MessageError as error:
                if error.code != "reference":
                    raise
            self.link.call("PUT", "/v1/reference", Payload(reference).to_segments)

    def answer(self, request: Callable[[], Iterable[bytes]]) -> list[bytes]:
        head = Message.parse(next(iter(request())), Subject.QUERY, Subject.SUM)
        path = f"/v1/answers/{head.digest.hex()}"
        try:
            return self.link.messages(path)
        except MessageError as error:
            if error.code != "not-found":
                raise
        self.link.call("POST", "/v1/requests", request)
        return self.link.messages(path)

    def abort(self) -> None:
        with suppress(RoundError):
            self.link.call("DELETE", "/v1/round")
