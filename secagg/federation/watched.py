"""The federation file of a party that keeps running while people edit it."""

import logging
import threading
from collections.abc import Callable

from secagg._util.logs import log
from secagg.errors import SecAggError, StorageError
from secagg.federation import tomltext
from secagg.federation.file import Federation


class Watched:
    """`latest` is the file's last usable version. `fault` says why a newer one is not used."""

    def __init__(self, federation: Federation) -> None:
        self.latest = federation
        self.fault: str | None = None
        self.checks: list[Callable[[Federation], None]] = []  # each may refuse a later version
        self._seen: bytes | None = federation.text
        self._lock = threading.Lock()
        self._said: set[tuple[str, str]] = set()
        self._is_pipe = bool(federation.path and federation.path.is_fifo())  # it has one version

    def read(self) -> Federation:
        """Read the file again, and return its last usable version."""
        with self._lock:
            if (path := self.latest.path) is None or self._is_pipe:
                return self.latest
            seen, self._seen = self._seen, None
            try:
                self._seen = text = tomltext.read(path)
                if text != seen:
                    self._take(Federation.load(path, text))
            except SecAggError as error:
                fault = f"the federation file's last good version stays in use: {error}"
                if fault != self.fault:
                    log.warning("%s", fault)
                self.fault = fault
                if isinstance(error, StorageError):  # a disk can recover, so try again
                    self._seen = None
            return self.latest

    def _take(self, federation: Federation) -> None:
        for check in self.checks:
            check(federation)
        if federation.aggregator != self.latest.aggregator:
            log.warning("the federation file's [aggregator] has changed, which takes a restart")
        self._adopt(federation)
        self.fault = None

    def _adopt(self, federation: Federation) -> None:
        if federation != self.latest:
            log.info("the federation file has changed")
            self.latest = federation

    def say_once(self, text: str, fingerprint: str, *, is_warning: bool = True) -> None:
        """Log news of a version once, although a site and its key holder both hear of it."""
        with self._lock:
            if (text, fingerprint) not in self._said:
                self._said.add((text, fingerprint))
                log.log(logging.WARNING if is_warning else logging.INFO, "%s", text)
