"""Turn a terminating signal into an exception, so that a command cleans up its files."""

import signal
from typing import NoReturn


class Terminated(SystemExit):
    """A signal has ended the command. The exit code is the one that a shell would report."""


def _unwind(number: int, frame: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)  # a second one must not cut the clean-up short
    raise Terminated(128 + number)


def install() -> None:
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is signal.SIG_DFL:  # nohup has ignored SIGHUP
            signal.signal(number, _unwind)
