"""A round's parties, and the means to send what an honest client never would."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import secagg
from secagg._util.binary import pack, raw
from secagg.ring import ntt
from secagg.ring import packing
from secagg.ckks.engines import NativeEngine
from secagg.ring.params import PRIMES, N, Q
from secagg.errors import MessageError, StorageError
from secagg.protocol.v1.messages import ENVELOPE, Announcement
from secagg.roles import Settings, UploadJournal, jobs
from secagg.rules.base import as_rule
from secagg.wire.envelope import SeriesWriter, Subject
from secagg.wire.sealing import SealingKey, masked

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
HELPERS = ROOT / "tests" / "helpers"
P = np.array(PRIMES)[:, None]


def journaled(identity, model, journal, key_holder, roster, rule=None, **settings):
    """An aggregator as a driver makes one."""
    layout = secagg.Weights(model).layout
    job = jobs.make_job(Settings(rule=as_rule(rule), **settings), layout, len(roster), None)
    return secagg.Aggregator.for_job(
        identity, job, key_holder=key_holder, roster=roster, journal=journal
    )


class Parties:
    """The roles of one open round. `like` reuses another round's identities."""

    def __init__(self, model, n=3, like=None, journal=None, holder_journal=None, **options):
        self.ids = like.ids if like else [secagg.Identity.generate() for _ in range(n + 2)]
        *self.members, self.server, self.holder_id = self.ids
        self.roster = [member.public for member in self.members]
        self.shared = {
            name: options[name] for name in ("reference", "min_clients") if name in options
        }
        seats = {"key_holder": self.holder_id.public, "roster": self.roster}
        if journal is None:
            self.aggregator = secagg.Aggregator(self.server, model, **seats, **options)
        else:
            self.aggregator = journaled(self.server, model, journal, **seats, **options)
        self.holder = secagg.KeyHolder(
            self.holder_id,
            self.aggregator.proposal,
            aggregator=self.server.public,
            roster=self.roster,
            journal=holder_journal,
            **self.shared,
        )
        self.aggregator.open(self.holder.announcement)
        self.round = Announcement.verified(self.holder.announcement, self.holder_id.public, None)
        self.scheme = self.aggregator._side._scheme
        self.blocks = self.scheme.encoding.blocks

    @property
    def holder_state(self):
        return self.holder._side._state

    def words(self, block):
        """The size of a block's ciphertexts."""
        return self.blocks[block].count * self.scheme.words

    def client(self, index, **options):
        options = {"key_holder": self.holder_id.public} | self.shared | options
        return secagg.Client(self.members[index], self.aggregator.announcement, **options)

    def upload(self, index, update, **options):
        return list(self.client(index).upload(update, **options))

    def deliver(self, segments):
        return [self.aggregator.receive(segment) for segment in segments]

    def send(self, updates):
        for index, update in enumerate(updates):
            if update is not None:
                self.deliver(self.upload(index, update))
        return self

    def finish(self):
        return self.aggregator.finish(self.holder.answer)

    def raw_segment(self, index, words, segment=0, degree=1):
        """Any bytes as a segment, correctly sealed and signed."""
        member, round_id = self.members[index], self.round.round_id
        sealing = SealingKey(bytes([index + 1]) * 32)
        key = sealing.agree(self.round.proposal.sealing_key, round_id, member.public)
        body = pack("QI", degree, 0), raw(masked(key, segment, raw(words)))
        return ENVELOPE.signed(
            member, Subject.UPLOAD, round_id, *body, series=sealing.public, index=segment
        )

    def raw_upload(self, index, *groups):
        """Whole numbers of any size, for a robust round of one block a group."""
        for block, numbers in zip(self.blocks, groups, strict=True):
            numbers = [*map(int, numbers), *[0] * (block.count * N - len(numbers))]
            ciphertexts = NativeEngine(self.round.key).encrypt(residues(numbers))
            self.aggregator.receive(self.raw_segment(index, packing.pack(ciphertexts), block.index))

    def resigned(self, subject, head, parts=()):
        """A request with any content, from the real aggregator."""
        writer = SeriesWriter(ENVELOPE, self.server, subject, self.round.round_id, head)
        return [writer.head, *(writer.part(number, body) for number, body in enumerate(parts))]

    def sum_request(self, degrees, parts=()):
        """A plain round's request for any cohort."""
        return self.resigned(Subject.SUM, np.array(degrees, np.uint64).tobytes(), parts)


class MemoryJournal(UploadJournal):
    """It keeps every write, and fails while `full` is set."""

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
    """Python integers as [row, prime, N], without the package's kernels."""
    rows = np.array(numbers, object).reshape(-1, 1, N)
    return (rows % P.astype(object)).astype(np.uint32)


def integers(rows):
    """The inverse of `residues`, nearest zero."""
    total = sum(
        rows[..., k, :].astype(object) * (Q // p * pow(Q // p, -1, p)) for k, p in enumerate(PRIMES)
    )
    return (total + Q // 2) % Q - Q // 2


def quotient(a, b, p):
    """a / b in the ring, for one prime's transformed values; 0 where b has no inverse."""
    return a.astype(np.int64) * np.array([pow(int(x), -1, p) if x else 0 for x in b]) % p


def coefficients(values):
    """One polynomial's values under the first prime, as its coefficients nearest zero."""
    rows = np.array([values, values], np.uint32) % np.uint32(PRIMES[0])
    return (ntt.inverse(rows)[0].astype(np.int64) + PRIMES[0] // 2) % PRIMES[0] - PRIMES[0] // 2


@contextmanager
def refused(code, match=None):
    with pytest.raises(MessageError, match=match) as caught:
        yield
    assert caught.value.code == code, caught.value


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


def model(value, size=140_000):
    """By default, of two segments."""
    return {"w": np.full(size, value, np.float32)}


def mean_of(parties):
    values = parties.finish().weights["w"]
    assert np.ptp(values) == 0
    return pytest.approx(float(values[0]), abs=3e-6)


def seeded(count):
    """Run a test with this many seeds. `make quick` takes the first quarter of them."""
    later = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(count // 4, count))
    return pytest.mark.parametrize("seed", [*range(count // 4), *later])


def mean64(updates, name, degrees=None):
    return np.average([np.asarray(u[name], np.float64) for u in updates], axis=0, weights=degrees)


def batchnorm_like(rng, size=5000):
    """A state with the ranges of a pretrained ResNet's."""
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
