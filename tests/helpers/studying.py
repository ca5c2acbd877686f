"""A trial federation whose sites stay connected, and take each round in turn."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support import model
from trial import Trial, wait_for

import secagg

COORDINATOR = "federation.toml -i aggregator.key"


class Study(Trial):
    def __init__(
        self, folder, first=None, sites=3, rounds=1, holders=1, top="", privacy=None, **options
    ):
        """With `first=False`, the federation has no model."""
        has_model, first = (
            first is not False,
            model(0, 5) if first is None or first is False else first,
        )
        super().__init__(folder, first, sites, rounds, holders=holders, **options)
        (auditor := secagg.Identity.generate()).save(self.folder / "auditor.key")
        self.identities["auditor"], self._connected = auditor, {}
        section = f'[[auditors]]\nname = "Board"\nidentity = "{auditor.public.hex()}"\n'
        if privacy:
            section += "[privacy]\n" + "".join(f"{key} = {x}\n" for key, x in privacy.items())
        self.path.write_text(f"{top}\n{self.path.read_text('utf-8')}{section}", "utf-8")
        if not has_model:
            self.edit('model = "model.safetensors"', "")

    def site(self, name):
        name = self.sites[name] if isinstance(name, int) else name
        if name not in self._connected:
            self._connected[name] = self.connect(name)
        return self._connected[name]

    def add_site(self, may_reveal_sums=False):
        """Add a site at the end of the file, in one edit, and return its name."""
        name, identity = f"site-{len(self.sites) + 1}", secagg.Identity.generate()
        identity.save(self.folder / f"{name}.key")
        self.sites, self.identities[name] = [*self.sites, name], identity
        section = f'[[sites]]\nname = "{name}"\nidentity = "{identity.public.hex()}"\n'
        old = self.path.read_text("utf-8")
        new = old.replace("[[auditors]]", section + "[[auditors]]")
        if may_reveal_sums:
            new = new.replace("[round]", f'[round]\nmay_reveal_sums = ["{name}"]')
        self.edit(old, new)
        return name

    @property
    def store(self):
        return self.services["aggregator"].store

    def each(self, action, sites=None):
        """Call `action(site, index)` at these sites at once. Return each result or error."""

        def attempt(index):
            try:
                return action(self.site(index), index)
            except secagg.SecAggError as error:
                return error

        indices = range(len(self.sites)) if sites is None else sites
        pool = ThreadPoolExecutor(len(indices))
        try:
            return list(pool.map(attempt, indices, timeout=90))
        finally:
            pool.shutdown(wait=False)

    def sum(self, *values, name="total", **options):
        """Each site enters its own of the values. Return what each gets."""
        return self.each(lambda site, index: site.sum(values[index], name=name, **options))

    def opened(self):
        return [next(self.site(name).rounds()) for name in self.sites]

    def play(self, *steps, metrics=None, degrees=None):
        """Run a round in which each site moves "w" by its step, and return its record.

        A site whose step is None misses the deadline.
        """
        rounds = self.opened()
        for index, (current, step) in enumerate(zip(rounds, steps, strict=True)):
            if step is None:
                continue
            update = dict(current.weights) | {"w": current.weights["w"] + np.float32(step)}
            degree, own = degrees[index] if degrees else 100, metrics and metrics[index]
            self.hand_in(current, update, degree=degree, metrics=own)
        if any(step is None for step in steps):
            self.pass_the_deadline(rounds[0].number)
        while self._begun:
            self._begun.pop().result(90)
        return self.ended(rounds[0].number)

    def ended(self, number):
        own = self.site("aggregator")
        wait_for(lambda: own.status()["ended"] >= number, 45)
        return own.records(number)[0]

    def level(self, number=None):
        """Return the mean of "w" in the current model, or in a past one."""
        return float(self.site(0).fetch(number)["w"].mean())
