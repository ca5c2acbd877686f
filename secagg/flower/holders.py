"""The strategy's way to its key holders: nodes of the grid, or protocol 1's one outside it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from logging import WARNING
from typing import Any

from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.common import log

from secagg._util.files import PathLike
from secagg.errors import RoundError, SecAggError, UnreachableError, UsageError
from secagg.flower import records
from secagg.flower.nodes import Nodes
from secagg.flower.records import CONTROL, MESSAGES
from secagg.roles import (
    Aggregator,
    Committee,
    KeyHolderLink,
    LocalLink,
    Phase,
    conclude,
    hand_in,
)
from secagg.weights import Weights
from secagg.wire.identity import Identity, from_hex

_PATIENCE = 60  # seconds, for the key holder's service
_Answers = Mapping[bytes, list[bytes]]


def public_of(name: str, value: bytes | str) -> bytes:
    return from_hex(name, value.hex() if isinstance(value, bytes) else value)


class Holders(ABC):
    def __init__(self, committee: Committee, nodes: Nodes) -> None:
        self.committee, self.nodes = committee, nodes

    @abstractmethod
    def open(
        self,
        aggregator: Aggregator,
        roster: list[bytes],
        model: Weights,
        key: str,
        arrays: ArrayRecord,
    ) -> None:
        """`arrays` are the model, which Flower's messages have under `key`."""

    @abstractmethod
    def conclude(self, aggregator: Aggregator) -> None: ...

    @abstractmethod
    def abort(self) -> None: ...

    def retire(self) -> None:  # noqa: B027
        """Called after the last round."""


class _InGrid(Holders):
    def __init__(self, committee: Committee) -> None:
        super().__init__(committee, Nodes(committee, None))
        self._key = ""
        self._model: dict[str, ArrayRecord] = {}
        self._have_state = False

    def open(
        self,
        aggregator: Aggregator,
        roster: list[bytes],
        model: Weights,
        key: str,
        arrays: ArrayRecord,
    ) -> None:
        def accept(answers: _Answers) -> None:
            if not answers:
                raise RoundError("no key holder has made a key")
            aggregator.open([offer for offer, *_ in answers.values()])

        # Protocol 1's key holder needs the model, and keeps none.
        self._key, self._model = key, {} if self.committee.size else {key: arrays}
        self._have_state = True
        self._poll("announce", self.committee.members, lambda _: [aggregator.proposal], accept)

    def conclude(self, aggregator: Aggregator) -> None:
        if aggregator.phase is Phase.OPEN:
            aggregator.close()
        while aggregator.result is None:
            self._poll("answer", aggregator.panel, aggregator.request, aggregator.accept)

    def abort(self) -> None:
        self._have_state = False
        self._ask("abort", self.committee.members, lambda _: [b"abort"])

    def retire(self) -> None:
        """Until then, each round's key overwrites the last, which saves an exchange."""
        if self._have_state:
            self.abort()

    def _poll(
        self,
        step: str,
        panel: Iterable[bytes],
        request: Callable[[bytes], Iterable[bytes]],
        accept: Callable[[_Answers], None],
    ) -> None:
        answers, faults = self._ask(step, panel, request)
        hand_in(answers, faults, accept)
        for holder, fault in faults.items():
            log(
                WARNING, "secagg: the round does without key holder %s: %s", holder.hex()[:8], fault
            )

    def _ask(
        self, step: str, panel: Iterable[bytes], request: Callable[[bytes], Iterable[bytes]]
    ) -> tuple[dict[bytes, list[bytes]], dict[bytes, Exception]]:
        """One exchange with them all."""
        online, asked, messages = self.nodes.online(), {}, []
        faults: dict[bytes, Exception] = {}
        for holder in panel:
            if holder not in online:
                faults[holder] = UnreachableError("its node is not connected")
                continue
            faults[holder] = UnreachableError("its node did not answer in time")
            content = RecordDict({} if step == "abort" else dict(self._model))
            content[CONTROL] = records.order(step, self._key)
            content[MESSAGES] = records.carrying(request(holder))
            asked[online[holder]] = holder
            messages.append(Message(content, online[holder], MessageType.TRAIN))
        answers = {}
        for reply in self.nodes.exchange(messages, brief=step == "abort"):
            if (sender := asked.get(reply.metadata.src_node_id)) is not None:
                try:
                    if reply.has_error():
                        raise RoundError(f"its node says: {reply.error.reason}")
                    answers[sender] = records.carried(reply.content)
                    faults.pop(sender, None)
                except SecAggError as error:
                    faults[sender] = error
        return answers, faults


class _Outside(Holders):
    def __init__(
        self,
        key_holder: bytes,
        roster: Iterable[bytes] | None,
        link: Callable[[Any], KeyHolderLink],
    ) -> None:
        """`link` gives the link for a round with some roster."""
        committee = Committee.of(key_holder)
        super().__init__(committee, Nodes(committee, _Anyone() if roster is None else set(roster)))
        self._link_for = link
        self._link: KeyHolderLink

    def open(
        self,
        aggregator: Aggregator,
        roster: list[bytes],
        model: Weights,
        key: str,
        arrays: ArrayRecord,
    ) -> None:
        self._link = self._link_for(roster)
        aggregator.open(self._link.announce(aggregator.proposal, model))

    def conclude(self, aggregator: Aggregator) -> None:
        conclude(aggregator, self._link)

    def abort(self) -> None:
        self._link.abort()


class _Anyone(set[bytes]):
    def __contains__(self, identity: object) -> bool:
        return True


def chosen(
    own: Identity,
    key_holders: Iterable[bytes | str] | str | None,
    colluding: int | None,
    key_holder: bytes | str | None,
    service: PathLike | None,
    in_server: Identity | None,
) -> Holders:
    """From the strategy's keywords."""
    if sum(place is not None for place in (key_holders, key_holder, service, in_server)) != 1:
        raise UsageError(
            "pass key_holders= for the nodes that hold the keys, or else one of protocol 1's "
            "key_holder= and key_holder_service="
        )
    if key_holders is not None:
        named = records.listed(key_holders) if isinstance(key_holders, str) else key_holders
        if isinstance(named, bytes) or not isinstance(named, Iterable):
            raise UsageError(
                "key_holders must be a list of public identities", option="key_holders"
            )
        committee = Committee.of(None, [public_of("a key holder", x) for x in named], colluding)
        committee.require_distrust(own.public)
        return _InGrid(committee)
    Committee.of(own.public, None, colluding)  # which refuses any
    if service is not None:
        from secagg.federation.file import Federation
        from secagg.net.remote_key_holder import RemoteKeyHolder  # this needs the net extra

        federation = Federation.load(service)
        link = RemoteKeyHolder(federation, own, _PATIENCE)
        return _Outside(federation.key_holder_service().identity, federation.roster, lambda _: link)
    if in_server is not None:
        log(WARNING, "secagg: the key is in the ServerApp, which can read every update")
        return _Outside(
            in_server.public, None, lambda roster: LocalLink(in_server, own.public, roster, None)
        )
    return _InGrid(Committee.of(public_of("key_holder", key_holder or "")))
