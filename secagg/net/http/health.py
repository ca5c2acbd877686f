"""The routes /health and /metrics, for an aggregator or a key holder."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

_LEAST_ROOM = 2**23  # bytes of free disk, which is room for two segments


class Health:
    def __init__(
        self,
        folder: Path,
        problems: Callable[[], Iterable[str | None]],
        may_see_figures: Callable[[bytes], bool] = lambda _: False,
    ) -> None:
        self._folder, self._problems, self._may_see_figures = folder, problems, may_see_figures
        self.storage: str | None = None  # why the last write failed, until one succeeds
        self.registry = prometheus.CollectorRegistry()
        self.figures = prometheus.CollectorRegistry()  # the study's metrics, which not all may see
        healthy = prometheus.Gauge("secagg_healthy", "1, or 0", registry=self.registry)
        healthy.set_function(lambda: not self.problems())
        self.routes = [Route("/health", self._health), Route("/metrics", self._metrics)]
        self.app = Starlette(routes=self.routes)  # for a port of its own, with no authentication

    def problems(self) -> list[str]:
        found = (*self._problems(), self.storage, self._disk())
        return list(dict.fromkeys(filter(None, found)))

    def _disk(self) -> str | None:
        try:
            free = shutil.disk_usage(self._folder).free
        except OSError as error:
            return f"cannot use {self._folder}: {error.strerror}"
        return f"the disk of {self._folder} is full" if free < _LEAST_ROOM else None

    async def _health(self, request: Request) -> Response:
        if problem := ". ".join(self.problems()):
            refusal = {"code": "unhealthy", "message": problem}
            return JSONResponse({"healthy": False, "problem": problem, **refusal}, 503)
        return JSONResponse({"healthy": True, "problem": None})

    async def _metrics(self, request: Request) -> Response:
        text = prometheus.generate_latest(self.registry)
        if "caller" not in request.scope or self._may_see_figures(request.scope["caller"]):
            text += prometheus.generate_latest(self.figures)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)
