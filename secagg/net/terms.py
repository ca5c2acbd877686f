"""A site's own terms, which follow its federation file, and its check of a round against them."""

from collections.abc import Callable

from secagg.errors import MessageError
from secagg.federation.file import Federation
from secagg.federation.watched import Watched
from secagg.net.models import require_number
from secagg.roles import read_announcement
from secagg.weights import Weights
from secagg.weights.weights import flat_of

_DISAGREEMENTS = ("policy", "stranger", "version")
_REMEDY = (
    "; get the consortium's current file. A change to it takes effect at the next round, so if it "
    "has just been changed, use the earlier file for this one, or wait"
)


class OwnTerms:
    def __init__(self, file: Watched, on_change: Callable[[], None]) -> None:
        self._file, self._on_change = file, on_change
        self.latest = file.latest
        self._earlier: list[tuple[int | None, Federation]] = []

    def notice(self, open_round: int | None) -> None:
        """A version that is replaced still holds for the round that is open, and for no other."""
        if (latest := self._file.read()) is not self.latest:
            kept = [*self._earlier, (open_round, self.latest)]
            self._earlier = [entry for entry in kept if entry[0] == open_round]
            self.latest = latest
            self._on_change()

    def agreed(self, announcement: bytes, number: int, model: Weights) -> Federation:
        """The version of the file that a round, which starts from this model, keeps to."""
        errors = []
        for federation in (self.latest, *(f for held, f in self._earlier if held == number)):
            try:
                _check(federation, announcement, number, model)
            except MessageError as error:
                if error.code not in _DISAGREEMENTS:
                    raise
                errors.append(error)
            else:
                return federation
        raise MessageError(errors[0].code, errors[0].cause + _REMEDY, option=errors[0].option)


def is_disagreement(error: MessageError) -> bool:
    return error.cause.endswith(_REMEDY)


def _check(federation: Federation, announcement: bytes, number: int, model: Weights) -> None:
    aggregator = federation.aggregator.identity
    charter = read_announcement(announcement, federation.committee, aggregator).charter
    require_number(charter.label, number)
    if not charter.has_reference(flat_of(model, "the model")):
        raise MessageError("altered", "the model is not the one that the round has announced")
    if charter.label != federation.label(number):
        rule = charter.label.partition(b": ")[2][:200].decode(errors="replace")
        cause = (
            f"the round runs the rule {rule!r}, and this federation file says {federation.rule!r}"
        )
        raise MessageError("policy", cause, option="rule")
    if charter.terms != federation.terms(model.layout) or charter.roster != federation.roster:
        raise MessageError(
            "policy", "the round's sites, rule or limits differ from this federation file's"
        )
