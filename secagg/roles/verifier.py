"""The verifier's role: it computes a round's result for itself, or takes a model on others' word.

It needs no secret, so a client can verify a round that it has not taken part in (spec §7).
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from secagg._util.binary import Bytes
from secagg._util.pool import thread_count
from secagg.errors import MessageError, UsageError
from secagg.protocol import agreement
from secagg.protocol.configuration import Configuration
from secagg.protocol.messages.announcement import Announcement
from secagg.protocol.messages.endorsement import Endorsement
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import Parameters
from secagg.protocol.verification import Verification, false_result
from secagg.weights.weights import Weights, as_weights, weights_over

Verifiable = Literal["result", "weighted sum", "participants"]


def verifiable(parameters: Parameters) -> Verifiable:
    """Return what a release shows. A robust one cannot show that the rule chose its weights."""
    if parameters.mode is Mode.LINEAR:
        return "result"
    return "weighted sum" if parameters.reducer.name == "single" else "participants"


class UnvouchedError(MessageError):
    """Too few of the clients that a party knows have signed. That shows no fault by itself."""


@dataclass(frozen=True)
class Witnesses:
    """Whose signatures a party takes for what it has not checked itself."""

    own: bytes
    clients: Collection[bytes]  # those that its own configuration names
    colluding: int
    min_clients: int

    @property
    def needed(self) -> int:
        """More than c and at least two, unless a round can do with fewer than that."""
        others = len({*self.clients} - {self.own})
        return max(1, min(max(self.colluding + 1, 2), self.min_clients, others))

    def suffice(self, signers: Iterable[bytes]) -> bool:
        signed = set(signers)
        return self.own in signed or len(signed.intersection(self.clients)) >= self.needed

    def vouched_from(
        self,
        endorsements: Iterable[Bytes],
        aggregator: bytes,
        number: int,
        model: bytes,
        context: bytes,
    ) -> set[bytes]:
        """Return each first model from which enough witnesses have verified this one."""
        signers = defaultdict[bytes, set[bytes]](set)
        for data in endorsements:
            with suppress(MessageError):
                each = Endorsement.verified(data, aggregator)
                if (each.number, each.model, each.context) == (number, model, context):
                    signers[each.first].add(each.signer)
        return {first for first, signed in signers.items() if self.suffice(signed)}  # [V11]


@contextmanager
def naming(what: str) -> Iterator[None]:
    """Turn each sign in the block that a result is false into an error that names `what`."""
    try:
        yield
    except MessageError as error:
        if error.code in (
            "version",
            "policy",
            "pending",
            "unauthenticated",
        ):  # these blame no result
            raise
        named = false_result(error.cause.removeprefix(false_result("").cause), what)
        raise type(error)(named.code, named.cause, remedies=named.remedies) from None
    except UsageError:
        raise false_result("it does not follow from the model before it", what) from None


def verified_result(
    announcement: Announcement,
    release: Iterable[Bytes],
    reference: Any,
    witnesses: Witnesses | None,
    *,
    engine: str = Configuration.engine,
    threads: int | None = None,
    in_place: bool = False,
) -> Weights:
    """Return a round's result, or raise `MessageError`. `in_place` may overwrite the reference.

    Each client has checked the announcement against its own configuration before it signed. So
    `witnesses` among those clients stand in for that check. Pass None if you have made it.
    """

    def vouch(signers: list[bytes]) -> None:
        if witnesses and not witnesses.suffice(signers):  # [V10]
            cause = f"fewer than {witnesses.needed} of the result's clients are known to this party"
            raise UnvouchedError("false-result", cause)

    reference = None if reference is None else as_weights(reference)
    layout = announcement.parameters.layout
    agreed = agreement.agreed_reference(announcement.proposal, layout, reference)
    verification = Verification(
        announcement, release, agreed, vouch, engine, thread_count(threads), in_place
    )
    return weights_over(verification.result().values)
