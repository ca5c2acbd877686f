"""The whole check of a trail: its chain, its key holders' words, and its models."""

from base64 import b64decode
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from secagg.audit.chain import MISSHAPEN, START, Chain, Fault
from secagg.audit.checkpoint import Checkpoint
from secagg.audit.models import read_model
from secagg.audit.records import RELEASED, ROLLED_BACK, Record, SiteRecord, parameters_in
from secagg.errors import SecAggError
from secagg.federation import rulespec
from secagg.federation.file import Federation
from secagg.federation.label import Label
from secagg.roles import AttestedCohort, Committee, Proposal
from secagg.weights.names import some

_EARLIER = "if the federation file has changed since, add the one of that time with --earlier"


def _misstated(
    cohort: str, sites: list[SiteRecord], *, mixes_buckets: bool
) -> Iterable[SiteRecord]:
    """Yield the sites whose outcomes contradict the cohort. Mixing may outvote a whole bucket."""
    inside = ("selected", "outvoted") if mixes_buckets else ("selected",)
    for site, digit in zip(sites, cohort.ljust(len(sites), "0"), strict=True):
        if site["outcome"] not in inside if digit == "1" else site["outcome"] == "selected":
            yield site


@dataclass
class Verdict:
    """`files` are the federation's, the current one first. They say whose word counts."""

    files: Sequence[Federation]
    checkpoint: Checkpoint
    chain: Chain
    faults: list[Fault] = field(default_factory=list)
    unsigned: list[int] = field(default_factory=list)
    confirmed: list[int] = field(default_factory=list)  # by the key holders
    unconfirmed: list[int] = field(default_factory=list)  # protocol 1's results
    models: list[int] = field(default_factory=list)  # those that are checked
    is_intact: bool = False  # whether the records and the head hold together, whatever they say

    @classmethod
    def of(
        cls,
        files: Sequence[Federation],
        head: Checkpoint,
        records: list[Any],
        sections: Collection[str],
    ) -> "Verdict":
        """`records` are those up to the head's, which should show these `sections`."""
        chain = Chain(records, 1, files[0].aggregator.identity)
        verdict = cls(files, head, chain, list(chain.faults))
        if ({0: START} | chain.digests).get(head.ended, head.digest) != head.digest:
            text = "its record, or an earlier one, is not what the trail's head has"
            verdict.faults.append(Fault(head.ended, text))
        verdict.is_intact = not verdict.faults
        for number, record in chain.sound.items():
            try:
                verdict.faults += (Fault(number, x) for x in verdict._flaws(record, sections))
            except (SecAggError, *MISSHAPEN):
                verdict.faults.append(Fault(number, "its record's evidence cannot be read"))
        return verdict

    def _model_after(self, number: int) -> str | None:
        """By the records. None if they do not say."""
        if (record := self.chain.sound.get(number or 1)) is None:
            return None
        return record.get("model") if number else record.get("reference")

    def _flaws(self, record: Record, sections: Collection[str]) -> Iterator[str]:
        number, outcome = record["round"], record["outcome"]
        if not set(sections) <= record["seal"]["salts"].keys():
            yield "its metrics or other figures have been taken out"
        if not record["signed"]:
            self.unsigned.append(number)
            return
        if self._model_after(number - 1) not in (None, record["reference"]):
            yield f"it starts from another model than round {number - 1} left"
        if outcome == ROLLED_BACK:
            if (restored := record["restored"]) is None:
                yield "it does not say which model it restores"
            elif self._model_after(restored) not in (None, record["model"]):
                yield f"it restores another model than round {restored:d}'s"
        elif outcome != RELEASED:
            if record["model"] != record["reference"]:
                yield "it has no result, and changes the model"
        elif record["seal"].get("proposal"):
            yield from self._against_key_holders(record)
        elif self.confirmed:  # no site goes back to protocol 1
            yield "no key holder confirms it, as they do earlier rounds"
        elif not any(federation.predates_attestations for federation in self.files):
            yield f"no key holder confirms it, as if it had run protocol 1; {_EARLIER}"
        else:
            self.unconfirmed.append(number)

    def _against_key_holders(self, record: Record) -> Iterator[str]:
        proposal, sites = b64decode(record["seal"]["proposal"]), record["sites"]
        proposed = Proposal.verified(proposal, self.files[0].aggregator.identity)
        committee, label, seal = proposed.committee, Label.parse(proposed.label), record["seal"]
        signatures = {bytes.fromhex(h): bytes.fromhex(word) for h, word in seal["words"].items()}
        rule = rulespec.canonical(rulespec.parse(record["rule"]))
        is_its_own = (label.series, label.number, label.rule) == (None, record["round"], rule)
        if (
            not is_its_own
            or parameters_in(proposed.label, proposed.parameters, committee) != record["terms"]
        ):
            yield "its terms are not those that the key holders agreed to"
        if not proposed.parameters.summed and proposed.reference.hex() != record["reference"]:
            yield "it names another reference than the key holders agreed to"
        if wrong := list(self._misnamed(proposed.roster, sites)):
            yield f"it has {some(wrong)} in another site's seat; {_EARLIER}"
        mixes_buckets = proposed.parameters.reducer.name != "single" and "mixing" in rule
        if lack := self._lack(
            AttestedCohort(seal["cohort"], signatures).signers(proposal), committee
        ):
            yield lack
        elif wrong_sites := list(
            _misstated(record["seal"]["cohort"], sites, mixes_buckets=mixes_buckets)
        ):
            names = some(site["name"] for site in wrong_sites)
            yield f"the key holders contradict what it says of {names}"
        else:
            self.confirmed.append(record["round"])

    def _misnamed(self, roster: Iterable[bytes], sites: list[SiteRecord]) -> Iterator[str]:
        named = {(site.identity, site.name) for file in self.files for site in file.sites}
        known = {identity for identity, _ in named}
        for identity, site in zip(roster, sites, strict=True):
            if identity in known and (identity, site["name"]) not in named:
                yield site["name"]

    def _lack(self, signers: set[bytes], committee: Committee) -> str | None:
        """One honest word is enough. The aggregator could have made up the round's key holders."""
        if len(signers.intersection(committee.members)) <= (committee.colluding):
            return (
                "too few key holders confirm its cohort, so that rests on the aggregator's word; "
                "ask them why"
            )
        for own in (file.committee for file in self.files):
            if len(signers.intersection(own.members)) > (own.colluding):
                return None
        return f"too few of this federation file's key holders confirm its cohort; {_EARLIER}"

    def check_model(self, number: int, messages: list[bytes] | None) -> None:
        """One of those that the head keeps. None stands for one that is not there."""
        flaw = "its model is missing"
        if messages:
            flaw = "its model has been changed, or is another round's"
            try:
                model = read_model(messages, self.files[0].aggregator.identity, number)
            except SecAggError as error:
                flaw += f" ({error.cause})"
            else:
                kept = self.checkpoint.kept[number]
                if kept.is_of(model) and self._model_after(number) in (None, kept.digest):
                    return self.models.append(number)
        self.faults.append(Fault(number, flaw))
