"""What `aggregate` notes of the updates as they pass, for the result's names and for warnings."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from secagg._util.remedies import Spelling
from secagg.roles import Checked, Result, Scheme, limits, precision
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout
from secagg.weights.weights import flat_of


@dataclass
class Notes:
    scheme: Scheme
    plainest: Layout  # the layout whose names have the fewest wrappers' prefixes
    changes: list[float] = field(default_factory=list)  # each update's largest change
    norms: list[float] = field(default_factory=list)  # in a private round
    changed: set[str] = field(default_factory=set)
    small: list[dict[str, float]] = field(default_factory=list)  # in a sum, each one's small sizes
    cut: dict[int, list[str]] = field(default_factory=dict)

    def add(self, index: int, own: Layout, update: Flat, checked: Checked) -> None:
        self.plainest = min(self.plainest, own, key=lambda layout: sum(map(len, layout)))
        self.changes.append(checked.largest_change)
        self.norms.append(checked.norm)
        changed = [name for name, change in checked.changes.items() if change]
        self.changed.update(changed)
        if self.scheme.parameters.summed:
            self.small.append({name: precision.small_size(update[name]) for name in changed})
        if checked.cut:
            self.cut[index] = list(checked.cut)

    def restore_unchanged(self, result: Result) -> None:
        """Take the noise out of each tensor that no update has changed, such as a frozen one."""
        flat, reference = flat_of(result.weights, "the result"), self.scheme.encoding.reference
        for tensor in flat.layout.parameters.tensors:
            if tensor.name not in self.changed:
                flat[tensor.name][:] = 0 if reference is None else reference[tensor.name]

    def of_cut(self, spelling: Spelling) -> str | None:
        numbers = ", ".join(map(str, sorted(self.cut)[:10])) + ", ..." * (len(self.cut) > 10)
        what = f"update{'s' * (len(self.cut) > 1)} {numbers}"
        tensors = (name for index in sorted(self.cut) for name in self.cut[index])
        return limits.of_cut(self.scheme.parameters, tensors, what, spelling) or limits.of_norm(
            self.scheme, statistics.median_low(self.norms), "the median update", spelling
        )

    def of_precision(self, result: Result, spelling: Spelling) -> str | None:
        scheme, flat = self.scheme, flat_of(result.weights, "the result")
        if scheme.parameters.noise:
            return precision.of_result(scheme, result, spelling)
        is_sum = scheme.parameters.summed
        swamped = self._swamped_sums(flat) if is_sum else precision.swamped(scheme, flat)
        names = [name for name in swamped if name in self.changed]
        change = statistics.median(self.changes) * result.coefficients.sum()
        tensors = precision.of_tensors(scheme, names, spelling)
        if not precision.is_coarse(min(flat.noise.values(), default=0), change):
            return tensors
        return (
            f"the error bound, {result.error_bound:.1e}, is large against updates that change "
            f"no parameter by more than about {change:.1e}; lower "
            f"{spelling[scheme.parameters.mode.limit_option]} from {scheme.parameters.limit:g} "
            "towards their size"
        ) + (f". Also, {tensors}" if tensors else "")

    def _swamped_sums(self, flat: Flat) -> Iterator[str]:
        """Judge a sum by its updates, since the noisy result cannot tell a small value from 0."""
        for name, error in flat.noise.items():
            sizes = [small[name] for small in self.small if small.get(name)]
            if precision.is_coarse(error, len(sizes) * statistics.median(sizes or [0])):
                yield name
