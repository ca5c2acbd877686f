"""A trial federation on loopback, with its services in threads or in processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest
from support import model

import secagg
from secagg._util import files
from secagg.federation.file import Federation
from secagg.federation.watched import Watched
from secagg.modelfiles import modelfile
from secagg.net.http import serving, tls
from secagg.net.server.routes import AggregatorService
from secagg.net.server.states import State
from secagg.net.site import stating
from secagg.net.site.key_holder_worker import KeyHolderWorker
from secagg.wire.identity import folder_of

_WAITING = set()  # the threads whose site has stated its update, and waits for the ranges


def _noted_wait(*arguments, real=stating._wait):
    """Another thread's stack would tell too, but reading it can deadlock Python 3.11."""
    _WAITING.add(thread := threading.current_thread())
    try:
        return real(*arguments)
    finally:
        _WAITING.discard(thread)


stating._wait = _noted_wait


def free_ports(count):
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def wait_for(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return value


def kill(process):
    """Kill a process and its children."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Trial:
    """Other keywords go into the file's [round]. `start` names the parties to run in threads.

    The parties are "aggregator", "site-1" and so on, and "holder-1" and so on. `holders` is the
    number of separate key holders, or "sites". By default the aggregator and all key holders run.
    Two sites get the min_clients that they must write.
    """

    def __init__(
        self,
        folder,
        model,
        sites=3,
        rounds=1,
        names=None,
        start=None,
        port=None,
        holders=1,
        **configuration,
    ):
        self.folder = Path(folder)
        self.sites = [f"site-{number}" for number in range(1, sites + 1)]
        self.holders = self.sites
        if isinstance(holders, int):
            self.holders = [f"holder-{number}" for number in range(1, holders + 1)]
        self._start = [*self.holders, "aggregator"] if start is None else start
        everyone = ("aggregator", *self.holders, *self.sites)
        self.identities = {name: secagg.Identity.generate() for name in everyone}
        for name, identity in self.identities.items():
            identity.save(self.folder / f"{name}.key")
        modelfile.write(self.folder / "model.safetensors", secagg.Weights(model))
        lines = ['model = "model.safetensors"', f"rounds = {rounds}"]
        lines += ['key_holders = "sites"'] * (holders == "sites") + ["[round]"]
        configuration = ({"min_clients": 2} if sites == 2 else {}) | configuration
        lines += [f"{key} = {json.dumps(value)}" for key, value in configuration.items()]
        lines += ["[aggregator]", f'url = "https://127.0.0.1:{port or free_ports(1)[0]}"']
        lines += [f'identity = "{self.identities["aggregator"].public.hex()}"']
        for name in self.holders if isinstance(holders, int) else ():
            lines += ["[[key_holders]]", f'name = "{name}"']
            lines += [f'identity = "{self.identities[name].public.hex()}"']
        for site, name in zip(self.sites, names or self.sites, strict=True):
            lines += ["[[sites]]", f"name = {json.dumps(name, ensure_ascii=False)}"]
            lines += [f'identity = "{self.identities[site].public.hex()}"']
        self.path = self.folder / "federation.toml"
        self.path.write_text("\n".join(lines) + "\n", "utf-8")
        self.services, self._stops, self._stack, self._sites = {}, {}, ExitStack(), []
        self._begun = []

    @property
    def federation(self):
        return Federation.load(self.path)

    def __enter__(self):
        with ExitStack() as stack:
            for name in self._start:
                stack.enter_context(self.running(name))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *details):
        for site in self._sites:
            site.close()
        self._stack.close()

    def edit(self, old, new):
        """Change the federation file in one step, since the parties read it as they run."""
        text = self.path.read_text("utf-8")
        assert old in text
        with files.atomic(self.path) as file:
            file.write(text.replace(old, new).encode())

    def force(self):
        """Put the edited file into effect, as `secagg force` does."""
        self.services["aggregator"]._file.force(self.federation.fingerprint)

    def start(self, name, **options):
        return self._stack.enter_context(self.running(name, **options))

    def stop(self, name):
        self._stops.pop(name).close()

    @contextmanager
    def running(self, name, **options):
        run = self._listening if name == "aggregator" else self._calling
        with ExitStack() as self._stops[name]:
            self.services[name] = self._stops[name].enter_context(run(name, **options))
            yield self.services[name]

    @contextmanager
    def _calling(self, name):
        identity, federation = self.identities[name], self.federation
        folder = folder_of(identity, federation.aggregator.identity, None)
        with closing(KeyHolderWorker(Watched(federation), identity, folder)) as duty:
            threading.Thread(target=duty.run, daemon=True).start()
            yield duty

    @contextmanager
    def _listening(self, name, own_certificate=None, address=None, **options):
        identity, state = self.identities[name], self.folder / f"{name}.state"
        service = AggregatorService(federation := self.federation, identity, state, **options)
        at = federation.aggregator
        context = tls.server_context(identity, state, own_certificate) if at.secure else None
        http = serving.make_server(service.app, context)
        listener = serving.listen(*address or at.address)
        thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
        with service.running():
            thread.start()
            try:
                yield service
            finally:
                http.should_exit = True
                thread.join()

    def pass_the_deadline(self, number=0):
        """Wait until a round with at least this number is open, and end its wait for the sites.

        Sites that have stated their updates then upload them.
        """
        rounds = self.services["aggregator"].rounds
        waits = State.STATING, State.COLLECTING

        def waiting():
            now = rounds.current
            return now and now.number >= number and rounds.state in waits and now

        wait_for(waiting).deadline = 0
        rounds.wake.set()

    def problems(self):
        return ". ".join(self.services["aggregator"].health.problems())

    def spawn(self, *arguments, **options):
        """Start a Python process that is killed when the trial ends."""
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=self.folder, process_group=0, **options)
        self._stack.callback(kill, process)
        return process

    def serve(self, name, *options, launcher=("-m", "secagg.cli"), **more):
        role = name if name == "aggregator" else "key-holder"
        return self.spawn(
            *launcher, "serve", role, self.path, "-i", f"{name}.key", *options, **more
        )

    def connect(self, name, patience=60, threads=None):
        own = self.identities[name]
        site = secagg.connect(self.path, identity=own, patience=patience, threads=threads)
        self._sites.append(site)
        return site

    def begin(self, current, update, **options):
        """Submit in a thread. Return its future once the site has finished, or waits for others."""
        future, aggregator = Future(), current._joined.aggregator

        def submit():
            try:
                future.set_result(current.submit(update, **options))
            except BaseException as error:
                future.set_exception(error)

        def waits():
            if thread in _WAITING:
                return (now := aggregator.routes.status())["phase"] == "stating" and now["awaited"]

        if current._joined.client.has_statements:
            (thread := threading.Thread(target=submit, daemon=True)).start()
            wait_for(lambda: future.done() or waits())
        else:
            submit()
        return future

    def hand_in(self, current, update, **options):
        """Submit an update that must be accepted. The last site to do so waits for all of them."""
        self._begun.append(future := self.begin(current, update, **options))
        if future.done() and not current._joined.sits_out(options.get("degree")):
            self.finish()

    def finish(self):
        """Wait for the sites that `hand_in` has left waiting."""
        while self._begun:
            assert self._begun.pop().result(90)

    def submit(self, name, update, degree=1):
        site = self.connect(name)
        self.hand_in(current := next(site.rounds()), update, degree=degree)
        if not self._begun:
            site.close()
        return current.number

    def send(self, *values, size=5):
        """The first sites each send a model of one value."""
        for name, value in zip(self.sites, values, strict=False):
            self.submit(name, model(value, size))

    def mean(self, number=1, within=1e-3):
        """Return the mean of a round's result, for an approximate comparison."""
        return pytest.approx(float(self.result(number)["w"].mean()), abs=within)

    def record(self, number, name="aggregator"):
        with self.connect(name) as site:
            return wait_for(lambda: site.records(number))[0]

    def result(self, number=1):
        assert self.record(number)["outcome"] == "released"
        with self.connect("site-1") as site:
            return site.fetch()
