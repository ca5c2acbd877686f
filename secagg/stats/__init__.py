"""Statistics of the sites' pooled records, from `site.sum` alone. This needs the `stats` extra.

Every site calls the same function with the same options, and gets the same result. With
`site=None` and a list of frames, one for each site, a function runs in this process. All take:

- `min_cell`: No moment is summed over a pooled cell of fewer records, and no such cell is shown.
- `name`: A name for this call's sums, for a call in a loop or after the data has changed.
"""

from secagg._util import extras

extras.require("stats", "formulaic", "pandas", "scipy")

from secagg.stats.hazards import cox
from secagg.stats.regression import glm
from secagg.stats.scores import roc
from secagg.stats.survival import kaplan_meier
from secagg.stats.table import describe

__all__ = ["cox", "describe", "glm", "kaplan_meier", "roc"]
