"""A round's label: the text that the aggregator signs into the proposal (spec §9).

The round parameters say what a rule measures. The label adds the rule's name and the round's
number, so that a site can check those too.
"""

import re
from dataclasses import dataclass
from typing import Self

from secagg.errors import MessageError

EVALUATION = "evaluation"  # stands in the rule's place, in a round that takes only metrics
_NUMBER, _TEXT = "(0|[1-9][0-9]{0,17})", "([ -:<-~]{1,250})"  # printable ASCII, but no semicolon
_LABEL = re.compile(rf"(?:round |flower round {_NUMBER}\.){_NUMBER}: {_TEXT}(?:; {_TEXT})?")


@dataclass(frozen=True)
class Label:
    """A label such as `round 3: multi-krum(f=1); adam(lr=0.01)` or `flower round 1.3: mean`."""

    number: int
    rule: str  # in its canonical spelling
    optimiser: str | None = None
    series: int | None = None  # under Flower, which of the run's strategies has the round

    @property
    def method(self) -> str:
        """The rule, and any server optimiser."""
        return self.rule if self.optimiser is None else f"{self.rule}; {self.optimiser}"

    def to_bytes(self) -> bytes:
        start = "round " if self.series is None else f"flower round {self.series}."
        return f"{start}{self.number}: {self.method}".encode()

    @classmethod
    def parse(cls, label: bytes) -> Self:
        if not (found := _LABEL.fullmatch(label.decode("ascii", "replace"))):
            raise MessageError("wrong-round", "the round's label is not that of a numbered round")
        series, number, rule, optimiser = found.groups()
        return cls(int(number), rule, optimiser, None if series is None else int(series))

    def require_round(self, number: int) -> Self:
        """Raise unless this is a federation's round with this number."""
        if (self.series, self.number) != (None, number):
            raise MessageError("wrong-round", f"the announcement is not round {number}'s")
        return self
