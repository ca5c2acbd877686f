"""The commands that `init` prints for trying one round on one machine.

The sites of a round wait for each other, so all of them must run at once. A process takes about
150 MB, so beyond a few sites they are threads of one script.
"""

import shlex
import sys
from pathlib import Path

from secagg._util import files

MOST_PROCESSES, MOST_THREADS = 8, 100  # sites
_OPENING = """\
These commands try one round. Each site sends the
untrained first model, so expect warnings that nothing has changed.

  cd {folder}
  secagg serve aggregator federation.toml -i aggregator.key &
"""
_HOLDERS = "  for key in {}-*.key; do secagg serve key-holder federation.toml -i $key & done\n"
_SUBMIT = """\
  (for key in site-*.key; do secagg submit federation.toml {} -i $key --degree 100 &
  done; wait)
"""
_ENDING = """\
  secagg fetch federation.toml -i site-1.key --after 1 -o result.safetensors
  secagg status federation.toml -i site-1.key
  kill $(jobs -p)"""
_SCRIPT = '''\
"""Play every site of this trial for one round. Each sends the model back untrained."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import secagg


def play(key):
    with secagg.connect("federation.toml", identity=key, threads=1) as site:
        rounds = site.rounds()
        round = next(rounds)
        round.submit(round.weights, degree=100)
        next(rounds, None)  # a site that holds keys must stay until the round has ended


keys = sorted(Path().glob("site-*.key"))
with ThreadPoolExecutor(len(keys)) as pool:
    list(pool.map(play, keys))
'''
_TOO_MANY = f"""\
That is too many to run side by side on one machine.
Give each party its key and federation.toml, and start it as the deployment guide says. To try a
round here, make a federation of at most {MOST_THREADS} sites, or give the sites' models to
`secagg aggregate`, which plays every party in turn. This says what the federation needs:

  secagg check {{}}"""


def prepare(folder: Path, model: str, sites: int, *, sites_hold_keys: bool) -> str:
    """Write any script that the trial needs, and return the text that says how to run it."""
    if sites > MOST_THREADS:
        return _TOO_MANY.format(shlex.quote(str(folder / "federation.toml")))
    holders = _HOLDERS.format("site" if sites_hold_keys else "key-holder")
    if sites <= MOST_PROCESSES:
        middle = holders + _SUBMIT.format(model)
    else:
        files.create(folder / "sites.py", _SCRIPT.encode(), private=False)
        middle = holders * (not sites_hold_keys) + f"  {shlex.quote(sys.executable)} sites.py\n"
    return _OPENING.format(folder=shlex.quote(str(folder))) + middle + _ENDING
