"""The sums of one analysis: their names, and who adds them.

An analysis works on a list of parts. At a site, the list has only that site's data. In one
process, it has a part for each site. `Pool.sum` is the only place where the two differ.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from secagg._util.checks import shown, whole
from secagg._util.wording import located
from secagg.errors import UsageError

Array = NDArray[Any]
T = TypeVar("T")
_TITLE = 120  # characters, which leaves room for the rest within a name's 200


class Summing(Protocol):
    def sum(self, values: Any, *, name: str, same_sites_as: str | None) -> Any: ...


class Pool:
    """One call of a public function. `title` and `options` together say what was asked for."""

    def __init__(
        self, site: Summing | None, title: str, options: object, min_cell: int, name: str | None
    ) -> None:
        if site is not None and (not hasattr(site, "sum") or hasattr(type(site), "shape")):
            raise UsageError(
                "the first argument must be the site that secagg.connect returns, or None to run "
                f"in this process, not a {type(site).__name__}"
            )
        if name is not None and not (isinstance(name, str) and name.isprintable() and name):
            raise UsageError(f"name must be printable text, not {shown(name)}", option="name")
        self.min_cell = whole("min_cell", min_cell, 1)
        self._site = site
        # How often this connection has run each analysis.
        self._runs = ({} if site is None else vars(site)).setdefault("_stats_runs", Counter())
        digest = hashlib.sha256(ascii((title, options, self.min_cell, name)).encode()).hexdigest()
        title = title if name is None else f"{name}: {title}"
        title = "".join(each if each.isprintable() else " " for each in title)
        self._analysis = f"{title[:_TITLE]} [{digest[:8]}]"
        self._steps = Counter[str]()
        self._census: dict[str, Array] = {}
        self._first: str | None = None  # the name of the first sum, whose sites all must have
        self._in_step = False  # whether the other sites are known to be at the same point

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A call counts if it ended alike at every site. After an error in this site's data or
        # connection, the next try must use the names at which the other sites are waiting.
        if self._in_step and (kind is None or issubclass(kind, UsageError)):
            self._runs[self._analysis] += 1

    def parts(self, data: Any, what: str = "frames") -> list[Any]:
        """Return the caller's argument as a list with an item for each part."""
        if self._site is not None:
            return [data]
        if not isinstance(data, list | tuple) or not data:
            raise UsageError(f"with site=None, pass a list that has the {what} of each site")
        return list(data)

    def read(self, reader: Callable[[Any], T], parts: Iterable[Any]) -> list[T]:
        """Apply `reader` to each part. In one process, an error says which part is at fault."""
        results = []
        for index, part in enumerate(parts):
            try:
                results.append(reader(part))
            except UsageError as error:
                raise (
                    located(error, f"at site {index}, ") if self._site is None else error
                ) from None
        return results

    def sum(self, step: str, parts: Iterable[Mapping[str, Any]]) -> dict[str, Array]:
        """Add the parts' arrays over all sites.

        Once the sites have changed, a site refuses to repeat a sum's values. Different analyses
        can share a step's, such as one column's labels, so each sum also has the first one's.
        """
        arrays = [{key: np.asarray(value) for key, value in part.items()} for part in parts]
        if self._site is None:
            return {key: np.sum([part[key] for part in arrays], axis=0) for key in arrays[0]}
        self._steps[step] += 1
        name = f"{self._analysis} #{self._runs[self._analysis] + 1}, {step} {self._steps[step]}"
        values = arrays[0] | self._census
        if not self._census:
            self._census = {"census": np.concatenate([each.ravel() for each in values.values()])}
        self._in_step = False
        try:
            total = self._site.sum(values, name=name, same_sites_as=self._first)
        except UsageError as error:
            if error.option != "clip_norm":
                raise
            raise UsageError(
                "this federation has [privacy], and secagg.stats needs sums without noise",
                remedies=["run the statistics in a federation that has no [privacy] table"],
            ) from None
        self._in_step, self._first = True, self._first or name
        return {key: np.asarray(total[key]) for key in arrays[0]}

    def add(self, step: str, parts: Iterable[ArrayLike]) -> Array:
        """Add one array from each part."""
        return self.sum(step, ({step: part} for part in parts))[step]
