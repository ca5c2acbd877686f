"""What `aggregate` notes of the updates as they pass, for the result's names and for messages."""

import statistics
from dataclasses import dataclass, field

from secagg._util.remedies import Spelling
from secagg._util.wording import located
from secagg.errors import RangeError
from secagg.roles import Checked, Scheme, limits, precision
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout


@dataclass
class Notes:
    scheme: Scheme
    plainest: Layout  # the layout whose names have the fewest wrappers' prefixes
    norms: list[float] = field(default_factory=list)
    cut: dict[int, list[str]] = field(default_factory=dict)
    swamped: dict[int, RangeError | None] = field(default_factory=dict)  # of those with a change

    def add(self, index: int, own: Layout, update: Flat, checked: Checked) -> None:
        self.plainest = min(self.plainest, own, key=lambda layout: sum(map(len, layout)))
        self.norms.append(checked.norm)
        if checked.cut:
            self.cut[index] = list(checked.cut)
        if any(checked.changes.values()):
            self.swamped[index] = precision.swamping(self.scheme, update, checked, 1)

    def require_clear(self) -> None:
        """Raise if noise would swamp most of the updates. A few small ones do no harm."""
        errors = {index: error for index, error in sorted(self.swamped.items()) if error}
        if 2 * len(errors) > len(self.swamped):
            index, error = next(iter(errors.items()))
            raise located(error, f"in update {index}, ", party=index)

    def of_cut(self, spelling: Spelling) -> str | None:
        numbers = ", ".join(map(str, sorted(self.cut)[:10])) + ", ..." * (len(self.cut) > 10)
        what = f"update{'s' * (len(self.cut) > 1)} {numbers}"
        tensors = (name for index in sorted(self.cut) for name in self.cut[index])
        return limits.of_cut(self.scheme.parameters, tensors, what, spelling) or limits.of_norm(
            self.scheme, statistics.median_low(self.norms), "the median update", spelling
        )
