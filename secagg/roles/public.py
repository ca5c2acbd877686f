"""`Aggregator`, `Client` and `KeyHolder`: the documented keywords and methods of the three roles.

These classes turn a user's keywords into a `Configuration`, and warn as a library should. All of
the protocol is in the role that each one wraps, which is what the drivers use.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from copy import copy
from typing import Any

from secagg._util.binary import Bytes
from secagg._util.checks import flag
from secagg._util.files import PathLike
from secagg._util.remedies import KEYWORDS
from secagg.errors import LimitWarning, PrecisionWarning, UsageError
from secagg.protocol import agreement
from secagg.protocol.committee import Committee
from secagg.protocol.configuration import Bound, Configuration, as_degrees
from secagg.protocol.messages.announcement import Announcement
from secagg.protocol.phases import Phase
from secagg.protocol.privacy import Privacy
from secagg.protocol.schemes import scheme_for
from secagg.roles import limits, precision
from secagg.roles.aggregator.polling import Ask
from secagg.roles.aggregator.role import AggregatorRole
from secagg.roles.client import ClientRole
from secagg.roles.holder_configuration import HolderConfiguration
from secagg.roles.key_holder import KeyHolderRole
from secagg.roles.memory import SumMemory
from secagg.roles.result import Outcome, Progress, Result
from secagg.rules.base import RuleLike, as_rule
from secagg.weights.layout import Layout
from secagg.weights.weights import Weights, as_weights
from secagg.wire.identity import Identity, own_identity, public_identities, public_identity


class Aggregator:
    """Propose a round, receive its uploads, and decrypt their aggregate with the key holders' help.

    Args:
        model: A `Layout`, or anything that has the updates' layout. By default, the reference.
        roster: The clients' public identities. A client is known by its index in this list.
        key_holders: The key holders' public identities.
        degrees: The clients' sample counts, if the aggregator knows them.
        max_degree: In place of `degrees`, the largest sample count that a client may state.
        min_clients: The fewest updates that a result may rest on. By default it is the largest of
            3, a majority of the roster, and `colluding` + 2 if a key holder is on the roster. A
            coordinate-wise rule needs no majority, and a sum without privacy needs every client.
        allow_dominance: Release a mean even if one client has nearly all of its samples, so that
            it is nearly that client's update. Every party must set this.
        may_reveal: The clients whose updates may be revealed when a round is repeated from the
            same reference without them. Every key holder must name them too.
        plan: The digest of a training plan, which every client must then have.
        label: Any bytes to bind to the round, such as its number.

    The other options are those of `aggregate`.
    """

    def __init__(
        self,
        identity: Identity,
        model: Any = None,
        *,
        roster: Iterable[bytes],
        key_holders: Iterable[bytes],
        colluding: int | None = None,
        degrees: Iterable[int] | None = None,
        max_degree: int | None = None,
        reference: Any = None,
        rule: RuleLike | None = None,
        bound: Bound | None = None,
        max_norm: float | None = None,
        bits: int | None = None,
        min_clients: int | None = None,
        allow_dominance: bool = False,
        may_reveal: Iterable[bytes] = (),
        kinds: Mapping[Any, str] | None = None,
        privacy: Privacy | None = None,
        plan: bytes | None = None,
        label: bytes = b"",
        engine: str = Configuration.engine,
        threads: int | None = None,
        spool: PathLike | None = None,
        executor: Executor | None = None,
    ) -> None:
        self._committee = committee = Committee.of(key_holders, colluding)
        clients = public_identities(roster)
        configuration = Configuration.for_committee(
            committee,
            clients,
            rule=as_rule(rule),
            degrees=as_degrees(degrees),
            max_degree=max_degree,
            bound=bound,
            max_norm=max_norm,
            bits=bits,
            min_clients=min_clients,
            engine=engine,
            kinds=kinds,
            privacy=privacy,
            allow_dominance=allow_dominance,
            may_reveal=may_reveal,
        )
        if model is None and reference is None:
            raise UsageError("pass a model or a reference, so that the round has a layout")
        reference = None if reference is None else as_weights(reference)
        model = reference if model is None else model
        layout = model if isinstance(model, Layout) else as_weights(model).layout
        layout = layout.unlabelled()  # the clients know only the reference's row labels
        layout = layout if reference is None else layout.like(reference.layout)
        self._role = AggregatorRole(
            identity,
            configuration,
            scheme_for(configuration, layout, len(clients), reference),
            committee,
            clients,
            plan=plan,
            label=label,
            threads=threads,
            spool=spool,
            executor=executor,
        )
        if warning := limits.unused(configuration, False, KEYWORDS):
            warnings.warn(warning, LimitWarning, stacklevel=2)

    @property
    def proposal(self) -> bytes:
        """The message that each key holder begins with."""
        return self._role.proposal

    @property
    def announcement(self) -> bytes:
        """The message that the clients begin with. It is empty until `open`."""
        return self._role.announcement

    @property
    def ranges(self) -> bytes:
        """The message that `Client.upload` needs. It is empty until the statements are settled."""
        return self._role.ranges

    @property
    def awaited(self) -> list[int]:
        """The clients whose statements, or after those whose uploads, are not complete yet."""
        return self._role.awaited

    @property
    def phase(self) -> Phase:
        """One of "proposed", "stating", "ranging", "open", "closed", "selected", "released" and
        "failed". Only a round that waits for statements has the second and the third."""
        return self._role.phase

    @property
    def senders(self) -> list[int]:
        """The clients whose uploads are complete."""
        return self._role.senders

    @property
    def uploads(self) -> dict[int, Progress]:
        """By client, each upload's `attempt`, and how many of its `segments` are `received`.

        It can be read from another thread while the round computes.
        """
        return self._role.uploads

    @property
    def rejected(self) -> dict[int, str]:
        """The invalid updates found so far, with the reasons. A round that fails keeps these."""
        return self._role.rejected

    @property
    def excluded(self) -> dict[bytes, str]:
        """The key holders that the round did not believe, and went on without, with the reasons."""
        return self._role.excluded

    @property
    def outcomes(self) -> list[Outcome]:
        """Each client's outcome, as in `Result`. Until there is a result, it can be "sent"."""
        return self._role.outcomes

    @property
    def result(self) -> Result | None:
        """The round's result, or None until it has released one."""
        return self._role.result

    @property
    def panel(self) -> list[bytes]:
        """The key holders that the pending request is for."""
        return self._role.panel

    def open(self, offers: Iterable[Bytes] | Bytes) -> None:
        """Take the key holders' offers, and make the announcement.

        A key holder whose offer is not among them is left out of the round.
        """
        given: Any = offers.values() if isinstance(offers, Mapping) else offers
        several = isinstance(given, Iterable) and not isinstance(given, Bytes | str)
        self._role.open(list(given) if several else [given])

    def receive(self, segment: Bytes, *, sender: bytes | None = None) -> bool:
        """Take one segment of a client's statement or upload, in any order and from any thread.

        Returns whether that one is now complete. A refused segment changes nothing. If your
        transport knows who is calling, pass that identity as `sender` to refuse anyone else's.
        """
        return self._role.receive(segment, sender=sender)

    def close(self) -> None:
        """Go on with the complete statements, or after those with the complete uploads.

        If they are too few, this raises and stays open.
        """
        self._role.close()

    def request(self, key_holder: bytes | None = None) -> Iterator[bytes]:
        """Return the messages for `KeyHolder.answer` at this member of the `panel`.

        They stay the same until answers are accepted. A panel of one need not be named.
        """
        return self._role.request(self._named(key_holder))

    def accept(self, answer: Mapping[bytes, Iterable[Bytes]] | Iterable[Bytes]) -> None:
        """Take the panel's answers, by key holder. Then there is another request, or `ranges`, or
        a `result`.

        Leave out the key holders that gave none. If the round cannot do without them, or an answer
        is refused, this raises and changes nothing. A panel of one may pass its bare answer.
        """
        given = answer.items() if isinstance(answer, Mapping) else [(None, answer)]
        self._role.accept({self._named(h): each for h, each in given if each is not None})
        self._conclude()

    def settle(self, ask: Ask | Mapping[bytes, Ask]) -> bytes:
        """Close the statements, and return the `ranges` that follow from them.

        `ask` is as in `finish`. A round that takes no statements returns no bytes.
        """
        return self._role.settle(self._asks(ask))

    def finish(self, ask: Ask | Mapping[bytes, Ask]) -> Result:
        """Close the round and run each exchange. `ask` has each `KeyHolder.answer`, by identity.

        If it can, the round does without a key holder that is missing there, or that raises a
        secagg error, an `OSError` or an `EOFError`. A lone key holder's `answer` needs no dict.
        """
        asks = self._asks(ask)
        self._role.require_settled()
        if self.result is not None:
            return self.result
        if self.phase is Phase.OPEN:
            self.close()
        while self.result is None and not isinstance(ask, Mapping):  # its errors are the round's
            self._role.accept({self._named(None): ask(self.request())})
        result = self._role.finish(asks)
        self._conclude()
        return result

    def release(self) -> list[bytes]:
        """Return the messages from which `Client.result` verifies and computes the result."""
        return list(self._role.release())

    def abort(self) -> None:
        """Delete the uploads. Unless the round has released a result, it never will."""
        self._role.abort()

    def _asks(self, ask: Ask | Mapping[bytes, Ask]) -> Mapping[bytes, Ask]:
        holders = self._committee.members
        asks = ask if isinstance(ask, Mapping) else {holders[0]: ask}
        is_named = isinstance(ask, Mapping) or len(holders) == 1
        if not (is_named and all(h in holders and callable(each) for h, each in asks.items())):
            raise UsageError(
                "pass each key holder's `answer` method, in a dict by its Identity.public"
            )
        return asks

    def _named(self, key_holder: object) -> bytes:
        if key_holder is not None:
            return public_identity("key_holder", key_holder)
        if len(panel := self.panel) > 1:
            raise UsageError(
                "this round has a committee; make a request for each key holder in `panel`, and "
                "pass the answers as a dict by identity"
            )
        return panel[0]

    def _conclude(self) -> None:
        """Warn of the noise in any result."""
        if self.result is None:
            return
        senders = len(self.result.selected)
        if warning := precision.of_noise(self._role.parameters, senders, KEYWORDS):
            warnings.warn(warning, PrecisionWarning, stacklevel=3)


class Client:
    """Check a round's announcement, encrypt an update for it, and verify its result.

    The client joins only a round that agrees with its own options, which have the meanings and
    defaults of `Aggregator`'s. The round must come from this `aggregator`, and have these
    `key_holders` and `colluding`, this `reference`, `plan` and `privacy`, these sample counts and
    limits, and at least this `min_clients`. It must also have any `label` and `kinds` that are
    given, and may allow dominance only if the client does. Of the `rule`, a client can check what
    it measures and decrypts, but not the weights that it chooses.

    With a `roster`, every client of the round must be among those identities. Without one, the
    client relies on one honest key holder to know them.
    """

    def __init__(
        self,
        identity: Identity,
        announcement: Bytes,
        *,
        aggregator: bytes,
        key_holders: Iterable[bytes],
        roster: Iterable[bytes] | None = None,
        colluding: int | None = None,
        degrees: Iterable[int] | None = None,
        max_degree: int | None = None,
        reference: Any = None,
        rule: RuleLike | None = None,
        bound: Bound | None = None,
        max_norm: float | None = None,
        bits: int | None = None,
        min_clients: int | None = None,
        allow_dominance: bool = False,
        kinds: Mapping[Any, str] | None = None,
        privacy: Privacy | None = None,
        plan: bytes | None = None,
        label: bytes | None = None,
        engine: str = Configuration.engine,
        threads: int | None = None,
    ) -> None:
        committee = Committee.of(key_holders, colluding)
        announced = Announcement.verified(announcement, aggregator)
        if roster is not None:
            agreement.require_known(announced.proposal, public_identities(roster))
        configuration = Configuration.for_committee(
            committee,
            announced.proposal.roster,
            rule=as_rule(rule),
            degrees=as_degrees(degrees),
            max_degree=max_degree,
            bound=bound,
            max_norm=max_norm,
            bits=bits,
            min_clients=min_clients,
            engine=engine,
            kinds=kinds,
            privacy=privacy,
            allow_dominance=allow_dominance,
        )
        self._role = ClientRole(
            identity,
            announced,
            configuration,
            committee,
            reference=reference,
            plan=plan,
            label=label,
            threads=threads,
        )

    @property
    def layout(self) -> Layout:
        """The names, shapes and dtypes that an update must have."""
        return self._role.parameters.layout

    @property
    def label(self) -> bytes:
        """Whatever the aggregator has bound to the round, such as its number."""
        return self._role.announcement.proposal.label

    @property
    def states_degree(self) -> bool:
        """Whether `upload` needs the client's sample count. Otherwise the round has fixed it."""
        return self._role.parameters.declared

    @property
    def segment_count(self) -> int:
        """How many segments `upload` gives. That may change when it is given the `ranges`."""
        return self._role.segment_count

    def statement(
        self, update: Any, *, degree: int | None = None, clip: bool = False, attempt: int = 0
    ) -> Iterator[bytes]:
        """Check the whole update, and return the segments from which the round sets its ranges.

        The options are those of `upload`. There are no segments if the round needs none, as under
        a `bound`, a `max_norm` or `privacy`. A higher `attempt` replaces an earlier statement.
        """
        if self._role.is_left_out(degree):
            return iter(())
        return self._role.statement(update, degree, flag("clip", clip), attempt)

    def upload(
        self,
        update: Any,
        *,
        ranges: Bytes = b"",
        degree: int | None = None,
        clip: bool = False,
        attempt: int = 0,
    ) -> Iterator[bytes]:
        """Check the whole update now, and then encrypt it segment by segment.

        After a `statement`, pass the same update, unchanged, with the `ranges`. Pass the sample
        count as `degree` if the round lets clients state theirs. With a count of 0 there are no
        segments. `clip` cuts what is beyond a `bound` or a `max_norm`, in place of raising. A
        higher `attempt` replaces an upload that was left unfinished. A private round always clips,
        and there a count of 0, or an update with NaN, sends zero plus noise.
        """
        clip, role = flag("clip", clip), self._role
        if role.is_left_out(degree):
            return iter(())
        if role.parameters.noise and isinstance(update, Weights):  # its norm must stay as it is
            update = copy(update)
        checked, segments = role.upload(update, degree, clip, attempt, ranges=ranges)
        for warning in limits.of_upload(role, checked, clip, KEYWORDS):
            warnings.warn(warning, LimitWarning, stacklevel=2)
        return segments

    def result(self, release: Iterable[Bytes]) -> Weights:
        """Verify `Aggregator.release()`, and compute the result from it.

        A result that is not the sum of the clients' signed uploads raises `MessageError`, with the
        code "false-result". Only the values of a coordinate-wise rule cannot be checked. The
        `reference` must still be as it was.

        This also raises if the `ranges` were too small for the client's statement. It has then
        logged an error and sent noise, since a refusal would have told the aggregator too much.
        """
        return self._role.result(release)


class KeyHolder:
    """Accept a proposal, hold a share of each client's key, and help to decrypt one aggregate.

    The proposal must come from `aggregator`, name these `key_holders` and `colluding`, have no
    client outside `roster`, promise at least this `min_clients`, and waive no more than this
    `allow_dominance` and `may_reveal`. The key holder deletes its key at the first call after
    `lifetime` seconds, which by default is a week.

    It remembers who was in each sum, and refuses a later one on the same reference if their
    difference could reveal an update. It keeps that in the folder `state`, by default beside the
    identity's key file. An identity that has no file remembers for as long as it exists.
    """

    def __init__(
        self,
        identity: Identity,
        proposal: Bytes,
        *,
        aggregator: bytes,
        roster: Iterable[bytes],
        key_holders: Iterable[bytes],
        colluding: int | None = None,
        min_clients: int | None = None,
        allow_dominance: bool = False,
        may_reveal: Iterable[bytes] = (),
        state: PathLike | None = None,
        lifetime: float | None = None,
        threads: int | None = None,
    ) -> None:
        agreed = HolderConfiguration(
            aggregator=aggregator,
            roster=roster,
            committee=Committee.of(key_holders, colluding),
            min_clients=min_clients,
            allow_dominance=allow_dominance,
            may_reveal=may_reveal,
        )
        memory = SumMemory.of(own_identity(identity), state)
        self._role = KeyHolderRole.accept(
            identity, proposal, agreed, memory, lifetime=lifetime, threads=threads
        )

    @property
    def proposal(self) -> bytes:
        """The proposal that this round began with."""
        return self._role.proposal

    @property
    def offer(self) -> bytes:
        """This key holder's message for `Aggregator.open`."""
        return self._role.offer

    @property
    def phase(self) -> Phase:
        """The round's phase, as far as the aggregator's requests have shown it."""
        return self._role.phase

    def answer(self, request: Iterable[Bytes]) -> Iterator[bytes]:
        """Answer the messages of `Aggregator.request`. A repeated request gets the same answer."""
        return self._role.answer(request)

    def abort(self) -> None:
        """Delete the key and the shares. Call this when the round ends, also after a release.

        Until then, the key holder stays ready to give the same sum to another panel.
        """
        self._role.abort()
