import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from secagg.errors import SecAggError


class Recorder:
    """Sites in threads, with a `sum` that keeps `site.sum`'s contract and records each total."""

    def __init__(self):
        self.totals, self.entered = {}, {}

    def run(self, script, parts, first=0):
        """Run `script(site, part)` at each site, and return its result or error."""
        barrier, asked = threading.Barrier(len(parts), timeout=60), {}

        def add(index, values, name):
            assert name.isprintable()
            assert len(name) <= 200
            assert all(each.size and np.isfinite(each).all() for each in values.values())
            own = {key: each.tolist() for key, each in values.items()}
            assert self.entered.setdefault((first + index, name), own) == own
            asked[index] = name, values
            barrier.wait()
            assert {each[0] for each in asked.values()} == {name}
            assert len({str([(k, x.shape) for k, x in v.items()]) for _, v in asked.values()}) == 1
            total = {key: sum(asked[i][1][key] for i in range(len(parts))) for key in values}
            total = self.totals.setdefault(name, total)
            assert {k: x.shape for k, x in total.items()} == {k: x.shape for k, x in values.items()}
            barrier.wait()
            return total

        def attempt(index):
            try:
                site = SimpleNamespace(sum=lambda values, name, **_: add(index, values, name))
                return script(site, parts[index])
            except SecAggError as error:
                return error
            except threading.BrokenBarrierError:
                return None  # another site's failure says why
            except BaseException:
                barrier.abort()
                raise

        with ThreadPoolExecutor(len(parts)) as pool:
            return list(pool.map(attempt, range(len(parts))))

    def moments(self):
        """Return the totals that are not counts."""
        values = (each for total in self.totals.values() for each in total.values())
        return [each.tolist() for each in values if each.dtype.kind == "f"]

    def of(self, step):
        return [total[step] for name, total in self.totals.items() if name.split()[-2] == step]

    def steps(self):
        return [name.split()[-2] for name in self.totals]


@pytest.fixture
def recorder():
    return Recorder


@pytest.fixture
def split():
    """Cut a table into four uneven sites, one of them empty."""

    def cut(table):
        ends = [0, len(table) // 20, len(table) // 20, len(table) // 3, len(table)]
        rows = getattr(table, "iloc", table)
        return [rows[ends[at] : ends[at + 1]] for at in range(4)]

    return cut


@pytest.fixture(scope="session")
def survey():
    """The American National Election Study of 1996, as statsmodels ships it, with some gaps."""
    from statsmodels.datasets import anes96

    table = anes96.load_pandas().data.sort_values("PID", kind="stable").reset_index(drop=True)
    table["party"] = np.select([table.PID < 2, table.PID < 5], ["left", "centre"], "right")
    table["party"] = table.party.mask(table.index % 97 == 0)
    table["age"] = table.age.mask(table.index % 31 == 0)
    table["city"] = table.popul > 50
    return table


@pytest.fixture(scope="session")
def transplants():
    """The Stanford heart transplants, as statsmodels ships them."""
    from statsmodels.datasets import heart

    table = heart.load_pandas().data.set_axis(["days", "died", "age"], axis=1)
    return table.assign(group=np.where(table.age > 48, "older", "younger")).sample(
        frac=1, random_state=0
    )
