"""A node's own settings, against which it checks every round."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.supercore.utils import get_flwr_home

from secagg._util.keywrap import ENVIRONMENT, environment_passphrase
from secagg.errors import MessageError, UsageError
from secagg.modelfiles import bytensor
from secagg.federation import rulespec
from secagg.storage.ledger import Budget, FileLedger
from secagg.storage.journals import JoinedRound, folder_of
from secagg.flower import records
from secagg.roles import (
    DEFAULT_MAX_DEGREE,
    Committee,
    Privacy,
    Settings,
    checked_epsilon,
    parties_of,
    read_announcement,
)
from secagg.rules import Rule
from secagg.wire.identity import Identity, from_hex

SPELLING = {
    **ENVIRONMENT,
    **{
        option: f"secagg-{option.replace('_', '-')} in the node's configuration"
        for option in ("engine", "roster", "state", "rule", "key_holders", "colluding", "degrees")
    },
    "bound": "the strategy's bound=",
    "max_norm": "the strategy's max_norm=",
    "degree": "the strategy's max_degree=",
    "kinds": "the strategy's kinds= and the nodes' secagg-kinds",
    "min_clients": "the strategy's min_clients= and the nodes' secagg-min-clients",
    "clip": "secagg-clip=true in the node's configuration",
    "budget": "secagg-budget in the node's configuration",
    "privacy": "the strategy's privacy= and the nodes' secagg-clip-norm, secagg-noise-multiplier "
    "and secagg-colluding-clients",
    "colluding_clients": "the strategy's colluding_clients= and the nodes' "
    "secagg-colluding-clients",
}
COMMITTEE_SPELLING = SPELLING | {
    option: f"the strategy's {name}= and the nodes' secagg-{name.replace('_', '-')}"
    for option, name in {
        "bound": "bound",
        "max_norm": "max_norm",
        "degree": "max_degree",
        "max_degree": "max_degree",
    }.items()
}
_PRIVACY = ("clip-norm", "noise-multiplier", "budget", "delta", "colluding-clients")


@dataclass(frozen=True)
class _ServersOwn(Rule):
    """Stands for any rule that weighs updates by their Gram matrix."""

    all_pairs: bool
    rooted: bool

    @property
    def norms_only(self) -> bool:
        return not self.all_pairs

    @property
    def _root(self) -> Any:
        return self.rooted or None


class NodeConfig:
    def __init__(self, context: Context) -> None:
        self._context = context

    def get(self, name: str, default: Any = None) -> Any:
        return self._context.node_config.get(f"secagg-{name}", default)

    def _required(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise UsageError(
                f"the node configuration lacks secagg-{name}; see docs/guides/flower.md"
            )
        return value

    def _identities(self, name: str) -> list[bytes]:
        return [from_hex(f"secagg-{name}", x) for x in records.listed(str(self._required(name)))]

    @cached_property
    def identity(self) -> Identity:
        return Identity.load(str(self._required("identity")), environment_passphrase())

    @cached_property
    def committee(self) -> Committee:
        one, several = self.get("key-holder"), self.get("key-holders")
        if (one is None) == (several is None):
            has = "lacks secagg-key-holders, or" if one is None else "has secagg-key-holders and"
            raise UsageError(f"the node configuration {has} protocol 1's secagg-key-holder")
        if several is None:
            return Committee.of(from_hex("secagg-key-holder", one), None, self.get("colluding"))
        return Committee.of(None, self._identities("key-holders"), self.get("colluding"))

    @property
    def holds_key(self) -> bool:
        return self.identity.public in self.committee.members

    @property
    def aggregator(self) -> bytes:
        return from_hex("secagg-aggregator", self._required("aggregator"))

    @property
    def roster(self) -> list[bytes]:
        return self._identities("roster")

    @property
    def clip(self) -> bool:
        if not isinstance(clip := self.get("clip", False), bool):
            raise UsageError("secagg-clip must be true or false, without quotes")
        return clip

    @cached_property
    def privacy(self) -> Privacy | None:
        if all(self.get(name) is None for name in _PRIVACY):
            return None
        return Privacy(
            clip_norm=self._required("clip-norm"),
            noise_multiplier=self._required("noise-multiplier"),
            delta=self.get("delta", Privacy.delta),
            colluding_clients=self.get("colluding-clients", Privacy.colluding_clients),
        )

    def ledger(self, aggregator: bytes) -> FileLedger:
        """It lasts from run to run."""
        budgets = []
        if privacy := self.privacy:
            epsilon = checked_epsilon("secagg-budget", self._required("budget"))
            budgets.append(Budget(epsilon, privacy.delta))
        return FileLedger(self.identity, self.get("state"), aggregator, *budgets)

    @property
    def runs(self) -> Path:
        """Where each run has a folder. Protocol 1 has never needed to write beside a key."""
        default = None if self.committee.size else get_flwr_home() / "secagg"
        return folder_of(self.identity, self.aggregator, self.get("state", default)) / "flower"

    @property
    def folder(self) -> Path:
        return self.runs / f"{self._context.run_id:d}"

    def for_client(self, announcement: bytes) -> dict[str, Any]:
        """The keywords of `Client`."""
        committee = self.committee
        named = committee.size or self.get("aggregator") is not None
        own = committee.keywords | {
            "aggregator": self.aggregator if named else None,
            "min_clients": self.get("min-clients"),
            "engine": self.get("engine", Settings.engine),
            "privacy": self.privacy,
            "ledger": self.ledger(parties_of(announcement).aggregator),
        }
        if (kinds := self.get("kinds")) is not None:
            own["kinds"] = bytensor.typed_kinds("secagg-kinds", str(kinds))
        if not committee.size:
            return own
        charter = read_announcement(announcement, committee, self.aggregator).charter
        text = str(self.get("rule", "mean"))
        is_custom = text.strip().lower() == records.CUSTOM
        terms = charter.terms
        settings = Settings(
            rule=_ServersOwn(terms.all_pairs, terms.rooted) if is_custom else rulespec.parse(text),
            degrees=self._degrees(charter.roster),
        ).for_training(self.get("max-degree", DEFAULT_MAX_DEGREE))
        if self.privacy:  # which refuses stated degrees, if the node asks for them
            settings = replace(settings, max_degree=self.get("max-degree"))
        place, rule = records.read_label(charter.label)
        if rule != records.name_of(settings.rule):
            cause = f"the round runs the rule {rule!r}, and this node's settings say {text!r}"
            raise MessageError("policy", cause, option="rule", remedies=["agree on {rule}"])
        if isinstance(bound := self.get("bound"), str):
            bound = bytensor.typed_bound("secagg-bound", bound)
        return own | {
            "rule": settings.rule,
            "degrees": settings.degrees,
            "max_degree": settings.max_degree,
            "bound": bound,
            "max_norm": self.get("max-norm"),
            "label": charter.label,
            "journal": JoinedRound(self.folder, place),
        }

    def _degrees(self, roster: tuple[bytes, ...]) -> tuple[int, ...] | None:
        if (text := self.get("degrees")) is None:
            return None
        degrees = {}
        for entry in records.listed(str(text)):
            identity, _, count = entry.partition(":")
            if not count.strip().isdecimal():
                raise UsageError("secagg-degrees must look like IDENTITY:120,IDENTITY:80")
            degrees[from_hex("secagg-degrees", identity)] = int(count)
        if unknown := set(roster) - degrees.keys():
            raise UsageError(f"secagg-degrees lacks the identity {min(unknown).hex()}")
        return tuple(degrees[member] for member in roster)
