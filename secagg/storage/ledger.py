"""A site's privacy ledger: a numbered file for each private round that it has sent to.

A charge creates the next file. Only one process can do that, so two cannot overdraw the budget.
"""

import datetime
import json
import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path

from secagg._util import files, jsontext
from secagg._util.files import PathLike
from secagg.errors import BudgetError, StorageError, UsageError
from secagg.roles import Ledger, Noise, accounting
from secagg.wire.identity import Identity, state_folder

VERSION = 1


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float

    def rounds_left(self, cost: float, multiplier: float) -> int:
        """Return how many more rounds fit after this `cost`, or below 0 if it is overdrawn."""
        return math.floor((accounting.most_cost(self.epsilon, self.delta) - cost) * multiplier**2)


@dataclass(frozen=True)
class Charge:
    announcement: str  # its SHA-256
    aggregator: str
    label: str
    noise_multiplier: float
    at: str
    version: int = VERSION


class FileLedger(Ledger):
    """A site has one ledger for all its federations, because they all learn from the same data."""

    def __init__(
        self, identity: Identity, state: PathLike | None, aggregator: bytes, *budgets: Budget
    ) -> None:
        """A round must fit each of the `budgets`."""
        self._aggregator, self._budgets = aggregator.hex(), budgets
        self.folder: Path | None = None
        with suppress(*() if budgets else (UsageError,)):  # a Flower node may have no folder
            self.folder = state_folder(identity, state) / f"{identity.public.hex()[:8]}-ledger"

    def charges(self) -> list[Charge]:
        if self.folder is None:
            return []
        try:
            numbers = [int(name) for name in os.listdir(self.folder) if name.isdecimal()]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            if not self._budgets and not os.path.exists(self.folder):
                return []  # a site without private rounds needs no access to the folder
            raise StorageError(f"cannot read {self.folder}: {error.strerror}") from error
        return [_read(self.folder / str(n)) for n in range(1, max(numbers, default=0) + 1)]

    def is_ours(self, charge: Charge) -> bool:
        return charge.aggregator == self._aggregator

    def admit(self, announcement: bytes, noise: Noise | None) -> None:
        charges = self.charges()
        if noise is not None:
            self._require_room(charges, sha256(announcement).hexdigest(), noise)
        elif any(map(self.is_ours, charges)):
            raise BudgetError(
                "this site has sent to this aggregator's private rounds, and a round without noise "
                "would void their epsilon",
                remedies=["restore {privacy}", "give such rounds another aggregator identity"],
            )

    def charge(self, announcement: bytes, noise: Noise, label: bytes) -> None:
        assert self.folder is not None
        digest, now = sha256(announcement).hexdigest(), datetime.datetime.now(datetime.UTC)
        text, at = label.decode(errors="replace"), now.isoformat(timespec="seconds")
        entry = Charge(digest, self._aggregator, text, noise.noise_multiplier, at)
        files.make_folder(self.folder)
        while not self._require_room(charges := self.charges(), digest, noise):
            with files.atomic(self.folder / str(len(charges) + 1), replace=False) as file:
                file.write(json.dumps(asdict(entry)).encode() + b"\n")
        files.sync_folder(self.folder)  # a process may have written the entry and died before this

    def _require_room(self, charges: list[Charge], digest: str, noise: Noise) -> bool:
        """Raise if the round does not fit the budgets. Return whether it is charged already."""
        is_charged = any(charge.announcement == digest for charge in charges)
        spent = [charge.noise_multiplier for charge in charges]
        cost = accounting.cost_of([*spent, *[noise.noise_multiplier] * (not is_charged)])
        for budget in self._budgets:
            if budget.rounds_left(cost, noise.noise_multiplier) < 0:
                epsilon = accounting.shown(accounting.epsilon_of(cost, budget.delta))
                raise BudgetError(
                    f"this round would take the site's epsilon to {epsilon}, past its budget of "
                    f"{budget.epsilon:g}, so it sends nothing. Its ledger has {len(spent)} "
                    f"round{'s' * (len(spent) != 1)}",
                    remedies=[
                        "tell the coordinator, whose rounds would wait for this site",
                        "raise {budget} if whoever has set it agrees",
                    ],
                )
        return is_charged


def _read(path: Path) -> Charge:
    try:
        fields = jsontext.parse(files.read(path, limit=2**16))
        if fields["version"] <= VERSION:
            charge = Charge(**fields)
            Noise(1, charge.noise_multiplier, 1)
            return charge
    except (StorageError, LookupError, TypeError, ValueError):
        raise StorageError(
            f"the privacy ledger's entry {path} is missing or damaged, so what this site has spent "
            "is unknown; restore it, or put a copy of a round with no more noise in its place"
        ) from None
    raise StorageError(f"{path} is from a later release; upgrade secagg")
