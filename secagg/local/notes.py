"""What the updates have shown on their way in, for the result's names and for warnings."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from secagg._util.remedies import Spelling
from secagg.roles import Checked, Job, Result, limits, precision
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout
from secagg.weights.weights import flat_of


@dataclass
class Notes:
    job: Job
    plainest: Layout  # the one whose names have the fewest wrappers
    changes: list[float] = field(default_factory=list)  # each update's largest
    norms: list[float] = field(default_factory=list)  # in a private round
    changed: set[str] = field(default_factory=set)
    small: list[dict[str, float]] = field(default_factory=list)  # for a sum
    cut: dict[int, list[str]] = field(default_factory=dict)

    def add(self, index: int, own: Layout, update: Flat, checked: Checked) -> None:
        self.plainest = min(self.plainest, own, key=lambda layout: sum(map(len, layout)))
        self.changes.append(checked.largest_change)
        self.norms.append(checked.norm)
        changed = [name for name, change in checked.changes.items() if change]
        self.changed.update(changed)
        if self.job.terms.summed:
            self.small.append({name: precision.small_size(update[name]) for name in changed})
        if checked.cut:
            self.cut[index] = list(checked.cut)

    def of_cut(self, spelling: Spelling) -> str | None:
        numbers = ", ".join(map(str, sorted(self.cut)[:10])) + ", ..." * (len(self.cut) > 10)
        what = f"update{'s' * (len(self.cut) > 1)} {numbers}"
        tensors = (name for index in sorted(self.cut) for name in self.cut[index])
        terms, usual = self.job.terms, statistics.median_low(self.norms)
        has_reference = self.job.encoding.reference is not None
        return limits.of_cut(terms, tensors, what, spelling) or limits.of_norm(
            terms, usual, "the median update", has_reference, spelling
        )

    def of_precision(self, result: Result, spelling: Spelling) -> str | None:
        job, flat = self.job, flat_of(result.weights, "the result")
        if job.terms.noise:
            return precision.of_result(job, result, spelling)
        names = [name for name in flat.noise if name in self.changed]
        names = (
            list(self._swamped_sums(flat, names))
            if job.terms.summed
            else precision.swamped(job, flat, names)
        )
        change = statistics.median(self.changes) * result.coefficients.sum()
        tensors = precision.of_tensors(job, names, spelling)
        if not precision.is_coarse(min(flat.noise.values(), default=0), change):
            return tensors
        return (
            f"the error bound, {result.error_bound:.1e}, is large against updates that change "
            f"no parameter by more than about {change:.1e}; lower "
            f"{spelling[job.terms.mode.limit_option]} from {job.terms.limit:g} towards their size"
        ) + (f". Also, {tensors}" if tensors else "")

    def _swamped_sums(self, flat: Flat, names: list[str]) -> Iterator[str]:
        """The updates tell a small value from a zero, which the noisy result cannot."""
        for name in names:
            sizes = [small[name] for small in self.small if small.get(name)]
            if precision.is_coarse(flat.noise[name], len(sizes) * statistics.median(sizes or [0])):
                yield name
