"""The roles over HTTP. Nothing here is public but `secagg.connect` and the `secagg` command."""

from secagg import _extras

_extras.require("net", "httpx", "prometheus_client", "starlette", "uvicorn")
