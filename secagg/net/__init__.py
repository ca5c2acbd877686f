"""The roles over HTTP. Nothing here is public but `secagg.connect` and the `secagg` command."""

from secagg._util import extras

extras.require("net", "httpx", "prometheus_client", "starlette", "uvicorn")
