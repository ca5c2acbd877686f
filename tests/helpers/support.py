"""What many tests share: a round among the public classes, a journal, and sample models."""

import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import secagg
from secagg.errors import MessageError, StorageError
from secagg.ring import ntt
from secagg.ring.params import PRIMES, N, Q
from secagg.roles import UploadJournal

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
HELPERS = ROOT / "tests" / "helpers"
P = np.array(PRIMES)[:, None]
AGGREGATORS_ONLY = "spool", "executor"


class Parties:
    """One open round among `n` clients and `k` key holders, made of the public classes.

    Every party gets those `options` that it takes. `like` reuses another round's identities. The
    key holders whose indices are in `absent` make no offer.
    """

    def __init__(self, model, n=3, k=1, *, like=None, absent=(), **options):
        self.ids = like.ids if like else [secagg.Identity.generate() for _ in range(1 + n + k)]
        self.server, self.members, self.holder_ids = self.ids[0], self.ids[1:-k], self.ids[-k:]
        self.roster = [member.public for member in self.members]
        self.publics = [holder.public for holder in self.holder_ids]
        self.model, self.options, self.stated = model, options, {}
        self.aggregator = self.proposed()
        self.holders = [self.holder(h, self.aggregator.proposal) for h in range(k)]
        self.aggregator.open([self.holders[h].offer for h in range(k) if h not in absent])

    def proposed(self):
        """Return a new aggregator for this round's parties and options."""
        parties = {"key_holders": self.publics, "roster": self.roster}
        return secagg.Aggregator(self.server, self.model, **parties, **self.options)

    def holder(self, h, proposal, **options):
        return secagg.KeyHolder(self.holder_ids[h], proposal, **self._holders_options() | options)

    def _holders_options(self):
        own = {"aggregator": self.server.public, "key_holders": self.publics, "roster": self.roster}
        shared = "colluding", "min_clients", "allow_dominance", "may_reveal"
        return own | {key: self.options[key] for key in shared if key in self.options}

    def client(self, index, **options):
        shared = {key: value for key, value in self.options.items() if key not in AGGREGATORS_ONLY}
        shared.pop("may_reveal", None)
        options = {"aggregator": self.server.public, "key_holders": self.publics} | shared | options
        return secagg.Client(self.members[index], self.aggregator.announcement, **options)

    def statement(self, index, update, **options):
        """Return a client's statement. That same client will make the upload."""
        self.stated[index] = self.client(index)
        return list(self.stated[index].statement(update, **options))

    def upload(self, index, update, **options):
        client = self.stated.get(index) or self.client(index)
        return list(client.upload(update, ranges=self.aggregator.ranges, **options))

    def deliver(self, segments):
        return [self.aggregator.receive(segment) for segment in segments]

    def _each(self, make, updates, degrees, options):
        for index, update in enumerate(updates):
            if update is not None:
                degree = None if degrees is None else degrees[index]
                self.deliver(make(index, update, degree=degree, **options))
        return self

    def state(self, updates, degrees=None, **options):
        """Deliver each client's statement. A client whose update is None stays away."""
        return self._each(self.statement, updates, degrees, options)

    def settle(self, dead=()):
        self.aggregator.settle(self.asks(dead))
        return self

    def ready(self, updates, degrees=None, **options):
        """If the round waits for statements, state these updates and settle the ranges."""
        if self.aggregator.phase == "stating":
            self.state(updates, degrees, **options).settle()
        return self

    def send(self, updates, degrees=None, **options):
        """Make the round `ready`, and upload each update that is not None."""
        updates = list(updates)
        return self.ready(updates, degrees, **options)._each(self.upload, updates, degrees, options)

    def asks(self, dead=()):
        return {p: self.holders[h].answer for h, p in enumerate(self.publics) if h not in dead}

    def exchange(self, dead=()):
        """Carry the pending request to its panel, and the answers back."""
        aggregator, asks = self.aggregator, self.asks(dead)
        live = [holder for holder in aggregator.panel if holder in asks]
        aggregator.accept({h: asks[h](aggregator.request(h)) for h in live})

    def handed_over(self):
        """Close the round, and give the key holders their shares."""
        self.aggregator.close()
        self.exchange()
        return self

    def finish(self, dead=()):
        return self.aggregator.finish(self.asks(dead))


class MemoryJournal(UploadJournal):
    """A journal that keeps every write, and fails while `full` is set."""

    def __init__(self, entries=()):
        self.entries, self.writes, self.segments, self.full = dict(entries), [], [], False

    def _require_room(self):
        if self.full:
            raise StorageError("the journal is full")

    def read(self, name):
        return self.entries.get(name, b"")

    def write(self, name, data):
        self._require_room()
        self.entries[name] = data
        self.writes.append(data)

    @contextmanager
    def keeping(self, receipt, segment):
        self._require_room()
        yield
        self.segments.append((receipt, segment))


def residues(numbers):
    """Return Python integers as [row, prime, N], without the package's kernels."""
    rows = np.array(numbers, object).reshape(-1, 1, N)
    return (rows % P.astype(object)).astype(np.uint32)


def integers(rows):
    """Invert `residues`, and return the integers that are nearest zero."""
    total = sum(
        rows[..., k, :].astype(object) * (Q // p * pow(Q // p, -1, p)) for k, p in enumerate(PRIMES)
    )
    return (total + Q // 2) % Q - Q // 2


def numbers_in(packed, width):
    """Unpack polynomials to Python's integers [row, N], without the package's kernels."""

    def plane(words, bits):
        lanes = np.ascontiguousarray(words.reshape(len(words), bits * 8, 8).swapaxes(1, 2))
        digits = np.unpackbits(lanes.view(np.uint8), bitorder="little").reshape(-1, bits)
        numbers = (digits @ 2 ** np.arange(bits)).reshape(-1, 8, N // 8)
        return numbers.swapaxes(1, 2).reshape(-1, N).astype(object)

    words, top = np.frombuffer(packed, np.uint64).reshape(-1, width * 64), min(width, 56)
    upper = plane(words[:, : top * 64], top) << width - top
    return upper + plane(words[:, top * 64 :], width - top) if width > top else upper


def linear_hash(public, packed, width):
    """Return Σ conj(a)·b as [prime, N], for packed polynomials b and the next a of `public`."""
    b = ntt.forward(residues(numbers_in(packed, width))).astype(np.int64)
    a = public.take(len(b))[..., :N]
    primes = a.shape[1]
    return (a[..., ::-1] * b[:, :primes] % P[:primes]).sum(axis=0) % P[:primes]


def verifying_bytes(clients, primes=2):
    """Return the size of the key check and the hash, which end a linear statement or upload."""
    return (3 * (12 + (clients - 1).bit_length()) + 29 * primes) * N // 8


def quotient(a, b, p):
    """Return a / b for one prime's transformed values, and 0 where b has no inverse."""
    return a.astype(np.int64) * np.array([pow(int(x), -1, p) if x else 0 for x in b]) % p


def coefficients(values):
    """Turn a polynomial's values under the first prime into its coefficients nearest zero."""
    rows = np.array([values, values], np.uint32) % np.uint32(PRIMES[0])
    return (ntt.inverse(rows)[0].astype(np.int64) + PRIMES[0] // 2) % PRIMES[0] - PRIMES[0] // 2


@contextmanager
def refused(code, match=None):
    with pytest.raises(MessageError, match=match) as caught:
        yield
    assert caught.value.code == code, caught.value


@contextmanager
def overtaking(owner, name, rival):
    """At the first call of `owner.name`, let `rival` run in a thread, and give it time to end.

    This yields a list, which gets the rival's future. A lock should hold the rival up.
    """
    real, futures = getattr(owner, name), []

    def overtaken(*arguments):
        setattr(owner, name, real)
        futures.append(pool.submit(rival))
        wait(futures, timeout=0.2)
        return real(*arguments)

    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, overtaken)
        yield futures


def run_python(*arguments, cwd=None, env=None, timeout=300, python=sys.executable):
    done = subprocess.run(
        [python, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def unpacked(fixture, folder):
    """Extract an archive of tests/fixtures into a folder, and return that folder."""
    with tarfile.open(FIXTURES / f"{fixture}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def model(value, size=140_000):
    return {"w": np.full(size, value, np.float32)}


def mean_of(parties):
    """Finish a round of `model`s. The result equals a number that all its values are near."""
    values = parties.finish().weights["w"]
    low, high = float(values.min()), float(values.max())
    return pytest.approx((low + high) / 2, abs=3e-6 - (high - low) / 2)


def seeded(count):
    """Run a test with this many seeds. `make quick` takes the first quarter of them."""
    later = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(count // 4, count))
    return pytest.mark.parametrize("seed", [*range(count // 4), *later])


def mean64(updates, name, degrees=None):
    return np.average([np.asarray(u[name], np.float64) for u in updates], axis=0, weights=degrees)


def batchnorm_like(rng, size=5000):
    """Return a state with the ranges of a pretrained ResNet's."""
    return {
        "conv.weight": rng.uniform(-15, 15, size).astype(np.float32),
        "bn.running_mean": rng.normal(0, 30, 64).astype(np.float32),
        "bn.running_var": np.geomspace(1e-9, 5740, 64, dtype=np.float32),
        "bn.num_batches_tracked": np.array(375_272),
    }


def perturbed(state, rng, size=0.01):
    def nudged(name, value):
        if value.dtype.kind == "i":
            return value + rng.integers(0, 100)
        if name.endswith("running_var"):
            return value * rng.uniform(0.9, 1.1, value.shape).astype(value.dtype)
        return value + size * rng.standard_normal(value.shape, np.float32).astype(value.dtype)

    return {name: nudged(name, value) for name, value in state.items()}
