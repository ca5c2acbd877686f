"""A trial federation on loopback, with its services in threads or in processes."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import secagg
from secagg.federation import modelfile
from secagg.federation.file import Federation
from secagg.net import service, tls
from secagg.net.aggregator import AggregatorService
from secagg.net.key_holder import KeyHolderService

ROLES = {"key-holder": KeyHolderService, "aggregator": AggregatorService}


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


class Trial:
    """Other keywords go into the file's [round]. `start` names the services to run in threads."""

    def __init__(
        self, folder, model, sites=3, rounds=1, names=None, start=tuple(ROLES), ports=None, **terms
    ):
        self.folder, self._start = Path(folder), start
        self.sites = [f"site-{number}" for number in range(1, sites + 1)]
        self.identities = {name: secagg.Identity.generate() for name in (*ROLES, *self.sites)}
        for name, identity in self.identities.items():
            identity.save(self.folder / f"{name}.key")
        modelfile.write(self.folder / "model.safetensors", secagg.Weights(model))
        lines = ['model = "model.safetensors"', f"rounds = {rounds}", "[round]"]
        lines += [f"{key} = {json.dumps(value)}" for key, value in terms.items()]
        for role, port in zip(ROLES, ports or free_ports(2), strict=True):
            lines += [f"[{role.replace('-', '_')}]", f'url = "https://127.0.0.1:{port}"']
            lines += [f'identity = "{self.identities[role].public.hex()}"']
        for site, name in zip(self.sites, names or self.sites, strict=True):
            lines += ["[[sites]]", f"name = {json.dumps(name, ensure_ascii=False)}"]
            lines += [f'identity = "{self.identities[site].public.hex()}"']
        self.path = self.folder / "federation.toml"
        self.path.write_text("\n".join(lines) + "\n", "utf-8")
        self.services, self._stack = {}, ExitStack()

    @property
    def federation(self):
        return Federation.load(self.path)

    def server(self, role):
        return getattr(self.federation, role.replace("-", "_"))

    def __enter__(self):
        with ExitStack() as stack:
            for role in self._start:
                stack.enter_context(self.running(role))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *details):
        self._stack.close()

    @contextmanager
    def running(self, role, own_certificate=None):
        identity, state = self.identities[role], self.folder / f"{role}.state"
        self.services[role] = running = ROLES[role](self.federation, identity, state)
        context = (
            tls.server_context(identity, state, own_certificate)
            if self.server(role).secure
            else None
        )
        server, listener = (
            service.make_server(running, context),
            service.listen(*self.server(role).address),
        )
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        with running.running():
            thread.start()
            try:
                yield running
            finally:
                server.should_exit = True
                thread.join()

    def spawn(self, *arguments, **options):
        """A process that is killed when the trial ends."""
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], cwd=self.folder, **options
        )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def serve(self, role, *options, launcher=("-m", "secagg.cli"), env=None):
        return self.spawn(
            *launcher, "serve", role, self.path, "-i", f"{role}.key", *options, env=env
        )

    def connect(self, name, patience=60):
        return secagg.connect(self.path, identity=self.identities[name], patience=patience)

    def submit(self, name, update, degree=1):
        with self.connect(name) as site:
            current = next(site.rounds())
            assert current.submit(update, degree=degree)
            return current.number

    def record(self, number, name="aggregator"):
        with self.connect(name) as site:
            return wait_for(lambda: site.records(number))[0]

    def result(self, number=1):
        assert self.record(number)["outcome"] == "released"
        with self.connect("site-1") as site:
            return site.fetch()
