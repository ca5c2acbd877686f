"""A signal that ends the command unwinds it first, so that it leaves no uploads behind."""

import signal
from typing import NoReturn


class Terminated(SystemExit):
    """Its exit code is the one that a shell reports for the signal."""


def _unwind(number: int, frame: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)  # a second one must not cut the clean-up short
    raise Terminated(128 + number)


def install() -> None:
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is signal.SIG_DFL:  # nohup has ignored SIGHUP
            signal.signal(number, _unwind)
