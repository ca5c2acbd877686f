"""Verifies a whole audit log: its chain, its cohort attestations and its models."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from secagg.audit import cohorts
from secagg.audit.chain import MISSHAPEN, Chain, Fault
from secagg.audit.checkpoint import Checkpoint
from secagg.audit.endorsed import Endorsed
from secagg.audit.models import read_model, salted
from secagg.audit.records import RELEASED, ROLLED_BACK, Record, parameters_in
from secagg.audit.sums import SumsVerdict
from secagg.errors import SecAggError
from secagg.federation import rulespec
from secagg.federation.file import Federation
from secagg.federation.label import Label
from secagg.rules import NearestNeighbourMixing


def _mixes(rule: object) -> bool:
    then = getattr(rule, "then", None)
    return isinstance(rule, NearestNeighbourMixing) or (then is not None and _mixes(then))


class Verdict:
    """`files` are versions of the federation file, latest first. They name the key holders."""

    def __init__(
        self,
        files: Sequence[Federation],
        checkpoint: Checkpoint,
        records: list[Any],
        sections: Collection[str],
        sums: SumsVerdict,
    ) -> None:
        """Verify the records up to the checkpoint, which must show these `sections`."""
        self.files, self.checkpoint, self.sums = files, checkpoint, sums
        self.chain = chain = Chain(records, 1, files[0].aggregator.identity)
        self.endorsed = Endorsed(files, chain.sound)
        self.faults = chain.faults_up_to(checkpoint.ended, checkpoint.digest)
        self.unsigned: list[int] = []
        self.confirmed: list[int] = []  # by the key holders
        self.unconfirmed: list[int] = []  # results from before attestations
        self.models: list[int] = []  # those that match their records
        self.is_intact = not self.faults  # the chain and the checkpoint agree, whatever they state
        self.faults += sums.faults
        for number, record in chain.sound.items():
            try:
                self.faults += (Fault(number, flaw) for flaw in self._flaws(record, sections))
            except (SecAggError, *MISSHAPEN):
                self.faults.append(Fault(number, "its record's evidence cannot be read"))

    def _model_after(self, number: int) -> str | None:
        """Return the digest of the model after this round, if the records state it."""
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
            if (restored := record["restored"]) is None or not 0 <= restored < number:
                yield "it does not name an earlier round whose model it restores"
            elif self._model_after(restored) not in (None, record["model"]):
                yield f"it restores another model than round {restored:d}'s"
        elif outcome != RELEASED:
            if record["model"] != record["reference"]:
                yield "it has no result, and changes the model"
        elif record["seal"].get("proposal"):
            yield from self._against_key_holders(record)
        elif self.confirmed:  # a federation cannot go back to rounds without attestations
            yield "no key holder confirms it, although they confirm earlier rounds"
        elif not any(federation.predates_attestations for federation in self.files):
            yield f"no key holder confirms it; {cohorts.EARLIER}"
        else:
            self.unconfirmed.append(number)

    def _against_key_holders(self, record: Record) -> Iterator[str]:
        """Yield each way in which a record differs from what the key holders have signed."""
        rule, proposed = rulespec.parse(record["rule"]), cohorts.proposal_in(record, self.files)
        label = Label.parse(proposed.label)
        stated = None, record["round"], rulespec.canonical(rule), record["terms"]
        if (label.series, label.number, label.rule, parameters_in(proposed)) != stated:
            yield "its parameters are not those that the key holders agreed to"
        if not proposed.parameters.summed and proposed.reference.hex() != record["reference"]:
            yield "it names another reference than the key holders agreed to"
        if fault := cohorts.misnamed(record, proposed, self.files):
            yield fault
        mixes = proposed.parameters.reducer.name != "single" and _mixes(rule)
        if fault := cohorts.unconfirmed(record, proposed, self.files, mixes_buckets=mixes):
            yield fault
        else:
            self.confirmed.append(record["round"])

    def check_model(self, number: int, messages: Iterable[bytes]) -> None:
        """Check one of the checkpoint's kept models, as its `messages` arrive. It reads them all.

        An error in fetching them is no fault of the model's, and is raised.
        """
        count, is_fetching, flaw = 0, False, "its model has been changed, or is another round's"

        def fetched() -> Iterator[bytes]:
            nonlocal count, is_fetching
            is_fetching = True
            for message in messages:
                count, is_fetching = count + 1, False
                yield message
                is_fetching = True
            is_fetching = False

        salt, rest = salted(fetched())
        try:
            model = read_model(rest, self.files[0].aggregator.identity, number)
        except SecAggError as error:
            if is_fetching:
                raise
            flaw += f" ({error.cause})"
            deque(rest, maxlen=0)
        else:
            kept = self.checkpoint.kept[number]
            if kept.is_of(model, salt) and self._model_after(number) in (None, kept.digest):
                return self.models.append(number)
        self.faults.append(Fault(number, flaw if count else "its model is missing"))
