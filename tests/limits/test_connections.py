"""Callers that take up a server's connections, or send what it does not want."""

import asyncio
import resource
import socket
import sys
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import pytest
from starlette.responses import Response
from support import model, refused
from trial import Trial, free_ports, wait_for

from secagg.errors import RoundError
from secagg.net.http import connections, service, serving, tls
from secagg.net.http.link import Link
from secagg.wire.identity import Identity

pytestmark = pytest.mark.system
HALF_A_HANDSHAKE, HALF_A_REQUEST = b"\x16\x03\x01\x02\x00\x01", b"GET /v1/status HTTP/1.1\r\nho"


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    with Trial(tmp_path_factory.mktemp("limits"), model(0, 5)) as running:
        yield running


def connected(server):
    raw = socket.create_connection(server.address, timeout=30)
    return tls.client_context(server).wrap_socket(raw)


def idle(stack, address, count, starts=(b"", HALF_A_HANDSHAKE)):
    made = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(count)]
    for number, connection in enumerate(made):
        connection.sendall(starts[number % len(starts)])
    return made


def is_open(connection):
    connection.setblocking(False)
    with suppress(ConnectionResetError):
        try:
            return bool(connection.recv(1))
        except BlockingIOError:
            return True
    return False


@contextmanager
def served(app):
    server, listener = serving.make_server(app), serving.listen("127.0.0.1", 0)
    (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
    yield listener.getsockname()
    server.should_exit = True
    thread.join()


def test_idle_connections_make_room_for_a_round(tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "file_limit", lambda: 128)
    monkeypatch.setattr(serving, "HEADER_SECONDS", 1000)
    with Trial(tmp_path, model(0, 5), 2) as trial, ExitStack() as stack:
        site, server = trial.connect("site-1"), trial.federation.aggregator
        stack.enter_context(connected(server)).sendall(HALF_A_REQUEST)
        strangers = idle(stack, server.address, 150)
        site.status()
        wait_for(lambda: sum(map(is_open, strangers)) <= 64, 20)
        trial.send(1, 3)
        assert trial.mean() == 2


def test_a_signed_request_is_not_dropped_for_idle_connections(tmp_path, monkeypatch):
    def body():
        yield b"first"
        wait_for(lambda: trial.services["aggregator"].app._in_flight[own.public])
        strangers = idle(stack, server.address, 20)
        wait_for(lambda: not is_open(strangers[0]), 20)
        yield b"last"

    monkeypatch.setattr(connections, "MOST_IDLE", 16)
    with Trial(tmp_path, model(0, 5)) as trial, ExitStack() as stack:
        own, server = trial.identities["aggregator"], trial.federation.aggregator
        link = stack.enter_context(closing(Link(server, own, 0)))
        with pytest.raises(RoundError, match="round 7 is not open"):
            link._once("POST", "/v1/rounds/7/slip", body(), list)


def test_more_callers_than_connections_take_turns(monkeypatch):
    async def app(scope, receive, send):
        with scope["state"][service.IN_USE]():
            await asyncio.sleep(0.05)
            await Response(b"done")(scope, receive, send)

    def call():
        with httpx.Client(trust_env=False, verify=False) as client:
            while len(answered) < len(callers) and not over.is_set():
                with suppress(httpx.TransportError):
                    client.get("http://{}:{}/".format(*address))
                    answered.add(threading.current_thread())

    monkeypatch.setattr(serving, "file_limit", lambda: 4)
    monkeypatch.setattr(connections, "_TURNOVER", 0.01)  # so that no pause counts as idle
    answered, over = set(), threading.Event()
    callers = [threading.Thread(target=call, daemon=True) for _ in range(6)]
    with served(app) as address, ExitStack() as stack:
        stack.callback(over.set)
        for caller in callers:
            caller.start()
        assert wait_for(lambda: len(answered) == len(callers), 20)


def sent_until_closed(connection, head):
    """Return how many MiB of an endless body the connection takes, up to 64, and the answer."""
    connection.sendall(f"{head}\r\nhost: x\r\ncontent-length: {10**12}\r\n\r\n".encode())
    answer, sent = connection.recv(12), 0
    with connection, suppress(OSError):
        for sent in range(1, 65):  # noqa: B007
            connection.sendall(bytes(2**20))
    return sent, answer


@pytest.mark.parametrize(
    ("head", "status"),
    [("POST /v1/rounds/1/uploads HTTP/1.1", 401), ("POST /v1/epoch HTTP/1.1", 204), ("?", 400)],
)
def test_a_body_that_nobody_wants_is_not_read(trial, head, status):
    sent, answer = sent_until_closed(connected(trial.federation.aggregator), head)
    assert (sent < 32, answer) == (True, b"HTTP/1.1 %d" % status)


def test_the_monitor_reads_no_body(trial):
    with served(trial.services["aggregator"].health.app) as address:
        sent, answer = sent_until_closed(socket.create_connection(address), "POST /health HTTP/1.1")
    assert (sent < 32, answer) == (True, b"HTTP/1.1 405")


def test_an_honest_caller_sends_its_whole_segment_and_reads_the_refusal(trial):
    server = trial.federation.aggregator
    with connected(server) as connection:
        head = f"POST /v1/rounds/1/uploads HTTP/1.1\r\nhost: x\r\ncontent-length: {2**22}\r\n\r\n"
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        connection.sendall(head.encode() + bytes(2**22))  # a reset would raise here
        assert b"the request is not signed" in connection.makefile("rb").read()
    with closing(Link(server, Identity.generate(), 0)) as link, refused("stranger", "not name it"):
        link.call("POST", "/v1/rounds/1/uploads", bytes(2**22))


@pytest.mark.parametrize("digits", [19, 5000])
def test_a_number_in_a_path_past_its_limit(trial, digits):
    link = Link(trial.federation.aggregator, trial.identities["site-1"], 0)
    with closing(link), refused("malformed", "more than 18 digits"):
        link.call("GET", "/v1/records/" + "9" * digits)


def test_a_content_length_past_its_limit(trial):
    with connected(trial.federation.aggregator) as connection:
        head = f"POST /v1/epoch HTTP/1.1\r\nhost: x\r\ncontent-length: {'9' * 5000}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_the_aggregator_takes_the_open_files_that_the_system_allows():
    before = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft - 1, hard))
    try:
        connections.raise_file_limit()
        assert connections.file_limit() == min(hard, 2**16)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


LIMITED = (
    "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024));"
    "from secagg.cli import main; main()"
)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="other systems have a shorter backlog")
def test_1100_idle_connections_on_each_port_under_1024_open_files(tmp_path):
    connections.raise_file_limit()
    [port] = free_ports(1)
    with Trial(tmp_path, model(0, 5), start=["holder-1"]) as trial, ExitStack() as stack:
        with (tmp_path / "log").open("w") as log:
            trial.serve("aggregator", "--monitor", port, launcher=("-c", LIMITED), stderr=log)
        next(trial.connect("site-1").rounds())
        server = trial.federation.aggregator
        for _ in range(1100):
            stack.enter_context(connected(server)).sendall(HALF_A_REQUEST)
        idle(stack, server.address, 1100)
        idle(stack, ("127.0.0.1", port), 1100, (b"", HALF_A_REQUEST))
        assert trial.connect("site-1", patience=0).status()["round"] == 1
        assert httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).is_success
        idle(stack, server.address, 1100)
        trial.send(1, 2, 6)
        assert trial.mean() == 3
    assert "ERROR" not in (tmp_path / "log").read_text()
