"""`Aggregator`, `Client` and `KeyHolder`: their members, and what a user can read off them."""

import inspect

import pytest
from committee import Committee
from support import Parties, model, refused

import secagg
from secagg import rules
from secagg.errors import RoundError

# A member that is added here is a promise to users, and belongs in the manual.
MEMBERS = {
    "Aggregator": "proposal announcement ranges phase awaited senders uploads rejected excluded "
    "outcomes result panel open receive close request accept settle finish release abort",
    "Client": "layout label states_degree segment_count statement upload result",
    "KeyHolder": "proposal offer phase answer abort",
}


@pytest.mark.parametrize("name", MEMBERS)
def test_a_public_class_has_exactly_the_documented_members(name):
    parties = Parties([0.0])
    made = {"Aggregator": parties.aggregator, "Client": parties.client(0)}
    role = made.get(name, parties.holders[0])
    members = {member for member in dir(role) if not member.startswith("_")}
    assert (type(role), members) == (getattr(secagg, name), set(MEMBERS[name].split()))
    assert all(inspect.getdoc(getattr(type(role), member)) for member in members)
    assert not {"key_holder", "journal", "ledger"} & set(inspect.signature(type(role)).parameters)


def test_uploads_show_each_clients_progress_and_cannot_be_changed():
    parties = Parties(model(0)).ready([model(1)] * 3).send([None, None, model(1)])
    parties.deliver(parties.upload(0, model(1), attempt=4)[:1])
    aggregator = parties.aggregator
    seen = {client: (u.attempt, u.received, u.segments) for client, u in aggregator.uploads.items()}
    assert list(seen.items()) == [(0, (4, 1, 2)), (2, (0, 2, 2))]
    assert (parties.stated[0].segment_count, aggregator.awaited) == (2, [0, 1])
    aggregator.uploads.clear()
    aggregator.rejected[2] = "for no reason"
    with pytest.raises(AttributeError):
        aggregator.uploads[0].received = 2
    assert aggregator.outcomes == ["absent", "absent", "sent"]


def test_a_round_that_is_only_proposed_has_nothing_to_show():
    aggregator = Parties([0.0]).proposed()
    shown = aggregator.phase, aggregator.announcement, aggregator.senders, aggregator.uploads
    assert (*shown, aggregator.result) == ("proposed", b"", [], {}, None)
    assert (aggregator.ranges, aggregator.awaited) == (b"", [])


def test_the_aggregator_and_the_result_agree_on_the_outcomes():
    parties = Committee([0.0], 7, rule=rules.MultiKrum(1))
    updates = [[1.0], [1.1], [1.2], [1.3], [50.0]]
    result = parties.ready([*updates, [1.0]]).send(updates).send_integers(5, [2**50]).finish()
    expected = ["selected"] * 4 + ["outvoted", "rejected", "absent"]
    assert result.outcomes == parties.aggregator.outcomes == expected
    linear = Parties([0.0], min_clients=2).send([[1.0], None, [2.0]])
    expected = ["selected", "absent", "selected"]
    assert linear.finish().outcomes == linear.aggregator.outcomes == expected


def test_a_round_that_fails_still_says_who_was_rejected():
    parties = Committee([0.0], rule=rules.GeometricMedian(), min_clients=2)
    parties.ready([[1.0]] * 2).send([[1.0]])
    with pytest.raises(RoundError, match="needs 2"):
        parties.send_integers(1, [2**50]).finish()
    assert parties.aggregator.outcomes == ["sent", "rejected", "absent"]
    assert "range probe" in parties.aggregator.rejected[1]


def test_a_client_knows_whether_it_states_its_sample_count():
    assert Parties([0.0], max_degree=9).client(0).states_degree
    assert not Parties([0.0], degrees=[1, 2, 3]).client(0).states_degree


def test_a_lone_key_holder_need_not_be_named():
    parties = Parties([0.0])
    aggregator = parties.aggregator = parties.proposed()
    holder = parties.holder(0, aggregator.proposal)
    aggregator.open(holder.offer)
    parties.send([[1.0], [1.5], [2.0]]).aggregator.close()
    aggregator.accept(holder.answer(aggregator.request()))
    assert aggregator.finish(holder.answer).weights.unboxed() == pytest.approx([1.5], abs=1e-6)
    assert holder.proposal == aggregator.proposal


def test_offers_may_come_by_identity_and_a_silent_key_holder_as_none():
    parties = Parties([0.0], k=4)
    aggregator = parties.aggregator = parties.proposed()
    parties.holders = [parties.holder(h, aggregator.proposal) for h in range(4)]
    aggregator.open(dict(zip(parties.publics, (h.offer for h in parties.holders), strict=True)))
    parties.send([[1.0]] * 3).aggregator.close()
    answers = {h: ask(aggregator.request(h)) for h, ask in parties.asks().items()}
    aggregator.accept(answers | {parties.publics[0]: None})
    assert aggregator.panel == parties.publics[1:]


def test_a_message_of_envelope_version_1_is_refused_with_a_remedy():
    parties = Parties([0.0], min_clients=2).send([[1.0], [2.0]])
    aggregator, [holder], client = parties.aggregator, parties.holders, parties.client(2)
    known = {"aggregator": parties.server.public, "key_holders": parties.publics}

    def assert_refused(read, message):
        assert message[:5] == b"SAMG\2"
        with refused("version", "version 1, .* reads version 2; upgrade secagg .* every party"):
            read(b"SAMG\1" + message[5:])

    assert_refused(lambda data: parties.holder(0, data), aggregator.proposal)
    assert_refused(parties.proposed().open, holder.offer)
    assert_refused(lambda x: secagg.Client(parties.members[0], x, **known), aggregator.announcement)
    assert_refused(aggregator.receive, next(client.upload([3.0])))
    aggregator.close()
    assert_refused(lambda data: holder.answer([data]), request := next(aggregator.request()))
    assert_refused(lambda data: aggregator.accept([data]), next(holder.answer([request])))
    parties.finish()
    assert_refused(lambda data: client.result([data]), aggregator.release()[0])
