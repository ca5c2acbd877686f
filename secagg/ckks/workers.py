"""SEAL's `encrypt_zero` in worker processes, because SEAL holds the GIL.

They are bare subprocesses, which need no `__main__` guard and may have a daemon for a parent. Each
gets the public key, answers over an anonymous pipe, and exits when that closes.
"""

import os
import queue
import sys
import weakref
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen

import numpy as np

from secagg._util.binary import raw
from secagg.ckks import seal
from secagg.ckks.params import N, Residues

# An empty stand-in for the package spares a worker the import of Numba, most of its start-up.
_PROGRAM = """
import sys, types
sys.modules["secagg"] = package = types.ModuleType("secagg")
package.__path__, sys.path[:] = sys.argv[1:2], sys.argv[2:]
from secagg.ckks.workers import serve
serve()
"""
_READY = b"secagg worker 1\n"


def serve() -> None:
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    key = np.frombuffer(requests.read(2 * 4 * N * 4), np.uint32).reshape(2, 4, N)
    encryptor = seal.encryptor(key)
    while request := requests.read(2):
        answers.write(_READY + raw(seal.encrypt_zeros(encryptor, *request)))
        answers.flush()


def _stop(processes: list["Popen[bytes]"], owner: int) -> None:
    for process in processes if os.getpid() == owner else ():
        process.kill()
        with suppress(OSError), process:
            pass


class Workers:
    """They stop when this object is collected."""

    def __init__(self, key: Residues, count: int) -> None:
        self._owner = os.getpid()
        # A worker with what it has yet to be sent, or None in place of one that failed.
        self._idle: queue.SimpleQueue[tuple[Popen[bytes], bytes] | None] = queue.SimpleQueue()
        self.processes: list[Popen[bytes]] = []
        weakref.finalize(self, _stop, self.processes, self._owner)
        package = os.path.dirname(os.path.dirname(__file__))
        command = [sys.executable, "-P", "-c", _PROGRAM, package, *map(str, sys.path)]
        with suppress(OSError):
            for _ in range(count if sys.executable and not hasattr(sys, "frozen") else 0):
                process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
                self.processes.append(process)
                self._idle.put((process, key.tobytes()))

    def encrypt_zeros(self, count: int, primes: int) -> Residues | None:
        """None if the workers do not work here. The caller then encrypts by itself."""
        if not self.processes or os.getpid() != self._owner:
            return None
        worker, out = self._idle.get(), np.empty((count, 2, primes, N), np.uint32)
        done = False
        try:
            if worker and (stdin := worker[0].stdin) and (stdout := worker[0].stdout):
                with suppress(OSError):
                    stdin.write(worker[1] + bytes([count, primes]))
                    stdin.flush()
                    # Anything else that wrote to the pipe would be taken for an encryption.
                    ready = stdout.readline(len(_READY)) == _READY
                    done = ready and stdout.readinto(raw(out)) == out.nbytes  # type: ignore[attr-defined]
        finally:
            self._idle.put((worker[0], b"") if worker and done else None)
        return out if done else None
