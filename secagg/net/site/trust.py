"""Which models a party may take whole: the first one, and those that other sites have endorsed."""

from base64 import b64decode
from contextlib import suppress

from secagg._util.logs import log
from secagg.audit.checkpoint import Checkpoint, KeptModel
from secagg.audit.records import Record
from secagg.errors import MessageError, UsageError
from secagg.net.site.remote_aggregator import RemoteAggregator
from secagg.roles import (
    Announcement,
    Endorsement,
    Proposal,
    UnvouchedError,
    false_result,
    joined_round,
    verifiable,
)
from secagg.storage.journals import JoinedRound
from secagg.storage.verified import First, VerifiedFiles


def _is_verifiable(record: Record | None) -> bool:
    """Return whether a round's sites signed hashes, as they did not under earlier releases."""
    signed = record and record["seal"].get("proposal")
    return bool(signed and Proposal.verified(b64decode(signed), None).is_current)


class Trust:
    def __init__(self, aggregator: RemoteAggregator) -> None:
        self._aggregator, self._folder = aggregator, None
        with suppress(UsageError):  # the party has no folder
            self._folder = aggregator.folder()
        self.files = VerifiedFiles(self._folder)

    @property
    def first(self) -> bytes | None:
        """The digest of the model that this party verifies from. Its federation file decides."""
        kept = self.files.first()
        return self._aggregator.federation.model_digest or (kept.digest if kept else None)

    def _is_first(self, number: int, model: KeptModel) -> bool:
        """Return whether this party verifies from this model. No later round can claim one."""
        if (kept := self.files.first()) is None or kept.digest != self.first:
            return model.whole == self.first
        return number <= kept.number and model.whole in (kept.digest, *kept.earlier)

    def _keep(self, digest: bytes, checkpoint: Checkpoint) -> None:
        """Remember the model that this party verifies from, and which round has left it."""
        if (kept := self.files.first()) and kept.digest == digest:
            return
        numbers = [n for n, x in checkpoint.kept.items() if x.whole == digest]
        numbers = [n for n in numbers if n <= checkpoint.model] or [0]
        number, earlier = min(numbers), tuple[bytes, ...]()
        if self.first is None:  # an upgraded federation may roll back to what it has kept
            number = max(numbers)
            earlier = tuple(x.whole for n, x in checkpoint.kept.items() if n < number)
            log.warning(
                "the federation file has no model_digest, so this party verifies all results from "
                "the model with the digest %s%s; compare that with the other sites",
                digest.hex(),
                f", and trusts the {len(earlier)} that are kept from before it" * bool(earlier),
            )
        self.files.keep_first(First(digest, number, earlier))

    def _is_endorsed(self, number: int, model: KeptModel, checkpoint: Checkpoint) -> bool:
        aggregator, digests = self._aggregator, (bytes.fromhex(model.digest), model.context)
        signed = aggregator.routes.endorsements(number)
        firsts = aggregator.witnesses.vouched_from(signed, aggregator.public, number, *digests)
        if (first := self.first or min(firsts, default=None)) in firsts:
            self._keep(first, checkpoint)
        return first in firsts

    def origin_to_verify(self, number: int, checkpoint: Checkpoint) -> int | None:
        """Return None if a kept model may be taken whole, and otherwise the round that made it.

        That is an earlier round if the model was restored. Raise if no release can lead to it.
        """
        model, origin = checkpoint.kept[number], number
        while not self._is_first(origin, model):
            if self._is_endorsed(origin, model, checkpoint):
                return None
            record = self._record(origin)
            if record and (restored := record.get("restored")) is not None and restored < origin:
                origin = restored
            elif _is_verifiable(record):
                return origin
            elif self.first is None:
                break
            else:
                raise self._not_first(number, origin, model)
        self._keep(self.first or model.whole, checkpoint)
        return None

    def require_agreed(self, number: int, announcement: Announcement) -> None:
        """Keep out a round of an earlier study that had the same keys and the same first model.

        Its signatures are as good as this study's, and its rule may be one that hides false values.
        """
        own, joined = self._aggregator.identity, None
        if self._folder:
            journal = JoinedRound(self._folder, number)
            joined = joined_round(own, journal, announcement.proposal.label)
        if joined not in (None, announcement.opening.round_id):
            raise false_result("it is not of the announcement that this site has joined")
        versions = (each.any_parameters() for each in self._aggregator.files.versions())
        if not joined and verifiable(announcement.parameters) not in map(verifiable, versions):
            raise UnvouchedError("false-result", "its kind of rule is not this party's")

    def _record(self, number: int) -> Record | None:
        records = self._aggregator.records(number) if number else []
        return next((record for record in records if record["round"] == number), None)

    def _not_first(self, number: int, origin: int, model: KeptModel) -> MessageError:
        source = "the federation file's model_digest"
        if not self._aggregator.federation.model_digest:
            source = "the first model that this party has seen"
        what = f"round {number}'s model" if number else "the first model"
        reason = f"it is not {source}" + ", and no sum leads to it" * (origin > 0)
        return false_result(reason, what, self.remedy(model))

    @staticmethod
    def remedy(model: KeptModel) -> str:
        return (
            "if all sites agree to go on from that model, have the coordinator set model_digest "
            f'= "{model.whole.hex()}" in the federation file'
        )

    def endorse(self, number: int, model: KeptModel) -> None:
        """Tell the aggregator that this site has verified a model, if this party is a site."""
        aggregator, own = self._aggregator, self._aggregator.identity
        if (first := self.first) and own.public in aggregator.witnesses.clients:
            digests = bytes.fromhex(model.digest), model.context
            endorsement = Endorsement(own.public, first, number, *digests)
            try:
                aggregator.routes.endorse(endorsement.signed_by(own, aggregator.public))
            except MessageError as error:
                if error.code != "policy":  # the site has been removed, or is not added yet
                    raise
