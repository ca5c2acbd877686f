"""The two kinds of round."""

import enum


class Mode(enum.StrEnum):
    LINEAR = "linear"  # the updates are added up, and nothing about a single one is measured
    ROBUST = "robust"  # the updates' inner products are measured, and a rule weighs the updates

    @property
    def limit_option(self) -> str:
        """The option that limits an update."""
        return "max_norm" if self is Mode.ROBUST else "bound"

    @property
    def most_clients(self) -> int:
        """The largest roster. With 1,024 clients, a robust weighted sum still fits two primes."""
        return 1024 if self is Mode.ROBUST else 4096
