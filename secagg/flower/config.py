"""A node's own configuration, against which it checks every round."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from flwr.app import Context, MessageType

from secagg._util.checks import shown
from secagg._util.keywrap import ENVIRONMENT, environment_passphrase
from secagg.errors import MessageError, UsageError
from secagg.federation import rulespec
from secagg.federation.keys import digest_in
from secagg.federation.label import EVALUATION, Label
from secagg.flower import records
from secagg.modelfiles import bytensor
from secagg.roles import (
    DEFAULT_MAX_DEGREE,
    Announcement,
    ClientRole,
    Committee,
    Configuration,
    HolderConfiguration,
    Mode,
    Privacy,
    Proposal,
    SumMemory,
    Witnesses,
    agreement,
    checked_epsilon,
)
from secagg.rules import Rule
from secagg.storage.journals import JoinedRound
from secagg.storage.ledger import Budget, FileLedger
from secagg.weights import Weights
from secagg.wire.identity import Identity, folder_of, from_hex

# How a node's errors and warnings spell the library's options.
SPELLING = {
    **ENVIRONMENT,
    **{
        option: f"secagg-{option.replace('_', '-')} in the node's configuration"
        for option in ("engine", "roster", "state", "rule", "key_holders", "colluding", "degrees")
    },
    **{
        option: f"the strategy's {option}= and the nodes' secagg-{option.replace('_', '-')}"
        for option in (
            *("bound", "max_norm", "bits", "kinds", "min_clients", "colluding_clients"),
            *("allow_dominance", "may_reveal"),
        )
    },
    **dict.fromkeys(
        ("degree", "max_degree"), "the strategy's max_degree= and the nodes' secagg-max-degree"
    ),
    "clip": "secagg-clip=true in the node's configuration",
    "budget": "secagg-budget in the node's configuration",
    "privacy": "the strategy's privacy= and the nodes' secagg-clip-norm, secagg-noise-multiplier "
    "and secagg-colluding-clients",
}
_PRIVACY = ("clip-norm", "noise-multiplier", "budget", "delta", "colluding-clients")


@dataclass(frozen=True)
class _CustomRule(Rule):
    """Stands for a rule that only the server has, which weighs updates by their Gram matrix."""

    all_pairs: bool
    rooted: bool

    @property
    def norms_only(self) -> bool:
        return not self.all_pairs

    @property
    def _root(self) -> Any:
        return self.rooted or None


class NodeConfig:
    """The `secagg-*` keys of a SuperNode's `--node-config`. Each is checked when it is read."""

    def __init__(self, context: Context) -> None:
        self._context, self.run = context, context.run_id

    def get(self, name: str, default: Any = None) -> Any:
        return self._context.node_config.get(f"secagg-{name}", default)

    def _required(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise UsageError(
                f"the node configuration lacks secagg-{name}; add it to the SuperNode's "
                "--node-config, as docs/guides/flower.md describes"
            )
        return value

    def _identities(self, name: str) -> list[bytes]:
        return [from_hex(f"secagg-{name}", x) for x in records.listed(str(self._required(name)))]

    @cached_property
    def identity(self) -> Identity:
        return Identity.load(str(self._required("identity")), environment_passphrase())

    @cached_property
    def committee(self) -> Committee:
        return Committee.of(self._identities("key-holders"), self.get("colluding"))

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
    def witnesses(self) -> Witnesses:
        """The sites on the roster. A node without one takes its key holders' word, as it does for
        who the sites are."""
        own, committee = self.identity.public, self.committee
        if self.get("roster") is None:
            known, fewest = set(committee.members), committee.needed(Mode.LINEAR)
        else:
            known = set(self.roster)
            fewest = self._for_roster(tuple(known.intersection(committee.members))).min_clients
        return Witnesses(own, known - {self.aggregator}, committee.colluding, fewest)

    @property
    def model_digest(self) -> bytes | None:
        if (text := self.get("model-digest")) is None:
            return None
        source = "secagg.flower.model_digest returns, in quotes"
        return digest_in(str(text), "secagg-model-digest", source)

    @property
    def takes_optimiser(self) -> bool:
        """Whether the node takes the server's word for the step from a sum to the next model."""
        return self._flag("server-optimiser")

    @property
    def has_coordinate_wise_rule(self) -> bool:
        text = str(self.get("rule", "mean"))
        is_custom = text.strip().lower() == records.CUSTOM
        return not is_custom and self._for_roster((), rule=rulespec.parse(text)).is_coordinate_wise

    @property
    def engine(self) -> str:
        return cast(str, self.get("engine", Configuration.engine))

    @property
    def as_key_holder(self) -> HolderConfiguration:
        return HolderConfiguration(
            aggregator=self.aggregator,
            roster=self.roster,
            committee=self.committee,
            min_clients=self.get("min-clients"),
            allow_dominance=self._flag("allow-dominance"),
            may_reveal=self._identities("may-reveal") if self.get("may-reveal") else (),
        )

    @property
    def memory(self) -> SumMemory:
        """The sums that this key holder has served in any run, since the server can start runs."""
        return SumMemory.of(self.identity, self.get("state"))

    def _flag(self, name: str) -> bool:
        if not isinstance(value := self.get(name, False), bool):
            raise UsageError(f"secagg-{name} must be true or false, without quotes")
        return value

    @property
    def clip(self) -> bool:
        return self._flag("clip")

    @property
    def has_even_state(self) -> bool:
        """Whether the same rounds must have written to the `context.state` of all nodes in a sum.

        A private node's noise hides its update whatever the others send, and it must not show
        whether its handler got as far as writing.
        """
        return not (self._flag("uneven-state") or self.privacy)

    def agreed_weight(self, theirs: object) -> str:
        """Return the metric that is the sample count. The server sees it, so it cannot choose."""
        if theirs != (own := str(self.get("weighted-by", "num-examples"))):
            raise MessageError(
                "policy",
                f"the round weighs nodes by {shown(theirs)}, and this node by {own!r}; agree on "
                "the strategy's weighted_by_key= and the nodes' secagg-weighted-by",
            )
        return own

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

    @cached_property
    def folder(self) -> Path:
        """This run's state folder. Those of the node's other runs are beside it."""
        state = folder_of(self.identity, self.aggregator, self.get("state"))
        return state / "flower" / f"{self.run:d}"

    def announced(self, announcement: bytes) -> tuple[Announcement, Label]:
        """Read an announcement. Raise unless it is a Flower round's, from this node's server."""
        announced = Announcement.verified(announcement, self.aggregator)
        label = Label.parse(announced.proposal.label)
        if label.series is None:  # a federation's round, under the same aggregator identity
            raise MessageError("wrong-round", "the announcement is not a Flower round's")
        return announced, label

    def join(
        self, announced: Announcement, label: Label, reference: Weights, plan: bytes, step: str
    ) -> ClientRole:
        """Return this node's client for a round, or raise if its configuration forbids that one."""
        proposal = announced.proposal
        if self.get("roster") is not None:  # a made-up client's upload could steer the result
            agreement.require_known(proposal, [*self.roster, self.identity.public])
        name = f"{label.series}.{label.number}"
        if step == MessageType.TRAIN:
            configuration = self._configuration(proposal, self._agreed_rule(proposal, label))
        elif label.method == EVALUATION:
            configuration, name = self._for_roster(proposal.roster), f"{name}.{EVALUATION}"
        else:
            raise MessageError("wrong-round", "the announcement is not an evaluation's")
        return ClientRole(
            self.identity,
            announced,
            configuration,
            self.committee,
            reference=reference,
            plan=plan,
            label=proposal.label,
            journal=JoinedRound(self.folder, name),
            ledger=self._ledger(),
        )

    def _agreed_rule(self, proposal: Proposal, label: Label) -> Rule:
        """Return the node's rule, if the round's label names it."""
        text = str(self.get("rule", "mean"))
        rule: Rule = _CustomRule(proposal.parameters.all_pairs, proposal.parameters.rooted)
        if text.strip().lower() != records.CUSTOM:
            rule = rulespec.parse(text)
        if label.method != records.name_of(rule):
            cause = f"the round runs the rule {label.method!r}, and this node expects {text!r}"
            raise MessageError("policy", cause, option="rule", remedies=["agree on {rule}"])
        return rule

    def _for_roster(self, roster: tuple[bytes, ...], **options: Any) -> Configuration:
        """An evaluation has no further options, since it takes no arrays."""
        return Configuration.for_committee(
            self.committee,
            roster,
            min_clients=self.get("min-clients"),
            allow_dominance=self._flag("allow-dominance"),
            **options,
        )

    def _configuration(self, proposal: Proposal, rule: Rule) -> Configuration:
        if isinstance(bound := self.get("bound"), str):
            bound = bytensor.typed_bound("secagg-bound", bound)
        if (kinds := self.get("kinds")) is not None:
            kinds = bytensor.typed_kinds("secagg-kinds", str(kinds))
        return self._for_roster(
            proposal.roster,
            rule=rule,
            degrees=self._degrees(proposal.roster),
            max_degree=self.get("max-degree") if self.privacy else None,  # privacy refuses any
            bound=bound,
            max_norm=self.get("max-norm"),
            bits=self.get("bits"),
            engine=self.engine,
            kinds=kinds,
            privacy=self.privacy,
        ).for_training(self.get("max-degree", DEFAULT_MAX_DEGREE))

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

    def _ledger(self) -> FileLedger:
        """Return the privacy ledger, which is one for all runs.

        A node without privacy reads it too, so that it sends no update without noise to an
        aggregator that has had its private ones.
        """
        budgets = []
        if privacy := self.privacy:
            epsilon = checked_epsilon("secagg-budget", self._required("budget"))
            budgets.append(Budget(epsilon, privacy.delta))
        return FileLedger(self.identity, self.get("state"), self.aggregator, *budgets)
