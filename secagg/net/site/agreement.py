"""A site's own terms, which follow its federation file, and its check of a round against them."""

from collections.abc import Callable

from secagg.errors import MessageError
from secagg.federation.file import Federation
from secagg.federation.label import Label
from secagg.federation.watched import Watched
from secagg.roles import Announcement, agreement, model_digest
from secagg.weights import Weights

_DISAGREEMENTS = ("policy", "stranger", "version")
_REMEDY = (
    "; get the consortium's current file. If this is it, the round opened before the change: wait "
    "for the next, or have the coordinator end this one with --drop-round"
)


class OwnTerms:
    """A version of the file that has been replaced holds for one more announcement at most."""

    def __init__(self, file: Watched, on_change: Callable[[], None]) -> None:
        self._file, self._on_change = file, on_change
        self.latest = file.latest
        self._earlier: list[tuple[int | None, Federation]] = []
        self._agreed: dict[bytes, Federation] = {}  # for the last announcement

    def notice(self, open_round: int | None) -> None:
        if (latest := self._file.read()) is not self.latest:
            kept = [*self._earlier, (open_round, self.latest)]
            self._earlier = [entry for entry in kept if entry[0] == open_round]
            self.latest = latest
            self._on_change()

    def agreed(
        self,
        announcement: bytes,
        number: int,
        model: Weights,
        stored: bytes | None,
        is_evaluation: bool,
    ) -> Federation:
        """The version of the file that a round, which starts from this model, keeps to.

        `stored` is the one under which an earlier process has accepted this very announcement.
        """
        versions = [
            self.latest,
            self._agreed.get(announcement),
            Federation.parse(stored, self.latest.folder) if stored else None,
            *(federation for held, federation in self._earlier if held == number),
        ]
        errors = []
        for federation in (v for v in versions if v and not is_less_private(v, self.latest)):
            try:
                _check(federation, announcement, number, model, is_evaluation)
            except MessageError as error:
                if error.code not in _DISAGREEMENTS:
                    raise
                errors.append(error)
            else:
                self._earlier, self._agreed = [], {announcement: federation}
                return federation
        raise disagreement(errors[0].code, errors[0].cause, errors[0].option)


def is_less_private(earlier: Federation, latest: Federation) -> bool:
    """Whether one more round would void the ε. A lower multiplier would only be charged more."""
    theirs, ours = earlier.configuration.privacy, latest.configuration.privacy
    return ours is not None and (not theirs or theirs.colluding_clients < ours.colluding_clients)


def disagreement(code: str, cause: str, option: str | None = None) -> MessageError:
    return MessageError(code, cause + _REMEDY, option=option)


def is_disagreement(error: MessageError) -> bool:
    return error.cause.endswith(_REMEDY)


def _check(
    federation: Federation, announcement: bytes, number: int, model: Weights, is_evaluation: bool
) -> None:
    announced = Announcement.verified(announcement, federation.aggregator.identity)
    proposal = announced.proposal
    agreement.require_committee(proposal, federation.committee)
    label = Label.parse(proposal.label).require_round(number)
    if not (announced.parameters.summed or proposal.reference == model_digest(model)):
        raise MessageError("altered", "the model is not the one that the round has announced")
    if label != (expected := federation.label(number, is_evaluation=is_evaluation)):
        own = expected.method if federation.optimiser else federation.rule
        cause = f"the round runs the rule {label.method!r}, and this federation file says {own!r}"
        raise MessageError("policy", cause, option="rule")
    parameters = federation.parameters(model.layout)
    agreement.require_noise(announced.parameters, parameters.noise)
    if announced.parameters != parameters or proposal.roster != federation.roster:
        raise MessageError(
            "policy", "the round's sites, rule or limits differ from this federation file's"
        )
