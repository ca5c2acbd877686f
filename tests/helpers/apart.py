"""A study in which each party has its own copy of the federation file, as on its own machine."""

import shutil
import threading
from concurrent.futures import Future
from contextlib import contextmanager

from studying import Study

import secagg
from secagg.federation.file import Federation


def in_background(call, *arguments):
    """Return a future. Unlike a pool's, its thread cannot keep a failed test from ending."""

    def work():
        try:
            future.set_result(call(*arguments))
        except BaseException as error:
            future.set_exception(error)

    future = Future()
    threading.Thread(target=work, daemon=True).start()
    return future


class Apart(Study):
    """The coordinator's file is `path`. A party's is NAME.toml, copied when it is first used."""

    def copy(self, name):
        if name == "aggregator":
            return self.path
        if not (own := self.folder / f"{name}.toml").exists():
            shutil.copy(self.path, own)
        return own

    def __enter__(self):
        for name in self.identities:
            self.copy(name)
        if self.holders == self.sites:  # a site serves as a key holder while it is connected
            self._start = ["aggregator"]
            for name in self.sites:
                self.site(name)
        return super().__enter__()

    @contextmanager
    def _calling(self, name):
        with secagg.connect(self.copy(name), identity=self.identities[name]) as party:
            yield party._worker

    def connect(self, name, patience=60, threads=None):
        own = self.identities[name]
        site = secagg.connect(self.copy(name), identity=own, patience=patience, threads=threads)
        self._sites.append(site)
        return site

    def restart(self, name):
        self._connected.pop(name).close()
        self.site(name)

    @property
    def fingerprint(self):
        return self.federation.fingerprint

    def fingerprint_at(self, name):
        return Federation.load(self.copy(name)).fingerprint

    def standing(self):
        return self.site("aggregator")._aggregator.routes.file_status()

    def accept(self, run, *names):
        for name in names:
            told = run(f"accept {name}.toml -i {name}.key --fingerprint {self.fingerprint}")
        return told

    def play_among(self, indices, step):
        """Run a round in which these sites move "w" by the step, and return its record."""
        rounds = [next(self.site(index).rounds()) for index in indices]
        for current in rounds:
            self.hand_in(current, {"w": current.weights["w"] + step}, degree=100)
        return self.ended(rounds[0].number)
