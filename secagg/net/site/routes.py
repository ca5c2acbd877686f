"""A typed client of the aggregator's HTTP routes. It checks nothing that they return."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, takewhile
from typing import Any, cast

from secagg.errors import RoundError
from secagg.net.http.link import Link
from secagg.net.http.status import FileStatus, KeyHolderStatus, Status, SumStatus


class AggregatorRoutes:
    """Given `seen`, the `serial` of an earlier status, a call waits a moment for a change."""

    def __init__(self, link: Link) -> None:
        self.link = link

    def _post(self, path: str, body: bytes = b"") -> None:
        self.link.call("POST", path, body)

    def status(self, seen: int | None = None) -> Status:
        return cast(Status, self.link.json("/v1/status" + ("" if seen is None else f"/{seen:d}")))

    def _pages(self, path: str, first: int, last: int | None = None) -> list[Any]:
        """Return the records from `first` on, up to `last` or as far as the aggregator has any."""
        records: list[Any] = []
        most = None if last is None else max(last + 1 - first, 0)
        while most is None or len(records) < most:
            if not (page := self.link.json(f"{path}/{first + len(records)}")):
                break
            records += page
        return records[:most]

    def records(self, first: int) -> list[Any]:
        return self._pages("/v1/records", first)

    def checkpoint(self) -> Any:
        return self.link.json("/v1/head")

    def model(self, number: int) -> Iterator[bytes]:
        return self._parts(f"/v1/models/{number}")

    def state(self, number: int) -> Iterator[bytes]:
        return self._parts(f"/v1/models/{number}/state")

    def release(self, number: int) -> Iterator[bytes]:
        """Yield a round's announcement and release, or nothing if the caller gets none."""
        return self._parts(f"/v1/models/{number}/release")

    def _parts(self, path: str) -> Iterator[bytes]:
        return takewhile(len, (self.link.call("GET", f"{path}/{part}") for part in count()))

    def endorsements(self, number: int) -> list[bytes]:
        return self.link.messages(f"/v1/endorsements/{number}")

    def endorse(self, endorsement: bytes) -> None:
        self._post("/v1/endorsements", endorsement)

    def announcement(self, number: int) -> bytes:
        return self.link.call("GET", f"/v1/rounds/{number}/announcement")

    def ranges(self, number: int) -> bytes:
        return self.link.call("GET", f"/v1/rounds/{number}/ranges")

    def reserve(self, number: int) -> None:
        self._post(f"/v1/rounds/{number}/reservation")

    def send_segment(self, number: int, segment: bytes) -> None:
        self._post(f"/v1/rounds/{number}/uploads", segment)

    def send_fingerprints(self, number: int, fingerprints: dict[str, str]) -> None:
        body = json.dumps(fingerprints, ensure_ascii=False).encode()
        with suppress(RoundError):  # the round has ended, as the site's next step will find
            self._post(f"/v1/rounds/{number}/fingerprints", body)

    def send_metrics(self, number: int, message: bytes) -> None:
        self._post(f"/v1/rounds/{number}/slip", message)

    def abstain(self, number: int) -> None:
        self._post(f"/v1/rounds/{number}/abstention")

    def refuse(self, number: int, cause: str) -> None:
        self._post(f"/v1/rounds/{number}/refusal/{cause}")

    def request_evaluation(self) -> None:
        self._post("/v1/evaluation")

    def order_pause(self, *, is_paused: bool) -> None:
        self._post(f"/v1/orders/pause/{is_paused:d}")

    def order_rollback(self, to: int) -> None:
        self._post(f"/v1/orders/rollback/{to}/{os.urandom(16).hex()}")  # the id makes retries safe

    def file_status(self) -> FileStatus:
        return cast(FileStatus, self.link.json("/v1/file/status"))

    def file(self, nonce: bytes) -> bytes:
        return self.link.call("GET", f"/v1/file/copy/{nonce.hex()}")

    def accept_file(self, fingerprint: str) -> None:
        self._post(f"/v1/file/acceptance/{fingerprint}")

    def force_file(self, fingerprint: str) -> None:
        self._post(f"/v1/orders/force/{fingerprint}")

    def call_sum(self, call: str, description: bytes) -> SumStatus:
        """Ask for a sum, and wait a moment for news. The same `call` asks again."""
        return cast(SumStatus, self.link.json(f"/v1/sums/calls/{call}", description))

    def withdraw_call(self, call: str) -> None:
        self._post(f"/v1/sums/calls/{call}/withdrawal")

    def sum_announcement(self, number: int) -> bytes:
        return self.link.call("GET", f"/v1/sums/{number}/announcement")

    def send_sum_segment(self, number: int, segment: bytes) -> None:
        self._post(f"/v1/sums/{number}/uploads", segment)

    def sum_result(self, number: int) -> list[bytes]:
        return self.link.messages(f"/v1/sums/{number}/result")

    def sum_records(self, first: int, last: int) -> list[Any]:
        return self._pages("/v1/sums/records", first, last)

    def sums_checkpoint(self) -> Any:
        return self.link.json("/v1/sums/head")

    def key_holder_status(self, seen: int = 0) -> KeyHolderStatus:
        return cast(KeyHolderStatus, self.link.json(f"/v1/duty/{seen:d}"))

    def request_of(self, task: bytes) -> list[bytes]:
        return self.link.messages(f"/v1/tasks/{task.hex()}")

    def send_attestation(self, task: bytes, attestation: bytes) -> None:
        self._post(f"/v1/tasks/{task.hex()}/word", attestation)

    def send_answer(self, task: bytes, answer: list[bytes]) -> None:
        for part, message in enumerate(answer):
            self._post(f"/v1/tasks/{task.hex()}/answer/{part}/{len(answer)}", message)

    def send_refusal(self, task: bytes, reason: str, *, is_final: bool) -> None:
        body = reason[:500].encode(errors="replace")
        self._post(f"/v1/tasks/{task.hex()}/refusal/{is_final:d}", body)
