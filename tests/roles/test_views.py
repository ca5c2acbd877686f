"""What a driver can read off the roles, and what every driver shares."""

import pytest
from support import Parties, model, refused

from secagg import Identity, rules
from secagg.errors import RoundError, UsageError
from secagg.roles import Aggregator, LocalLink, Settings, conclude, jobs, request_id
from secagg.weights import Weights


def test_uploads_show_each_clients_progress_and_cannot_be_changed():
    parties = Parties(model(0)).send([None, None, model(1)])
    parties.deliver(parties.upload(0, model(1), attempt=4)[:1])
    aggregator = parties.aggregator
    seen = {client: (u.attempt, u.received, u.segments) for client, u in aggregator.uploads.items()}
    assert list(seen.items()) == [(0, (4, 1, 2)), (2, (0, 2, 2))]
    assert parties.client(0).segment_count == 2
    aggregator.uploads.clear()
    aggregator.rejected[2] = "for no reason"
    with pytest.raises(AttributeError):
        aggregator.uploads[0].received = 2
    assert aggregator.outcomes == ["absent", "absent", "sent"]


def test_the_aggregator_and_the_result_agree_on_the_outcomes():
    parties = Parties([0.0], 7, rule=rules.MultiKrum(1))
    parties.send([[1.0], [1.1], [1.2], [1.3], [50.0]]).raw_upload(5, [2**50])
    result = parties.finish()
    expected = ["selected"] * 4 + ["outvoted", "rejected", "absent"]
    assert result.outcomes == parties.aggregator.outcomes == expected
    plain = Parties([0.0]).send([[1.0], None, [2.0]])
    assert (
        plain.finish().outcomes == plain.aggregator.outcomes == ["selected", "absent", "selected"]
    )


def test_a_round_that_fails_still_says_who_was_rejected():
    parties = Parties([0.0], rule=rules.GeometricMedian()).send([[1.0]])
    parties.raw_upload(1, [2**50])
    with pytest.raises(RoundError, match="needs 2"):
        parties.finish()
    assert parties.aggregator.outcomes == ["sent", "rejected", "absent"]
    assert "range probe" in parties.aggregator.rejected[1]


def test_a_caller_may_send_only_its_own_upload():
    parties = Parties([0.0])
    [segment] = parties.upload(0, [1.0])
    with refused("stranger", "only its own"):
        parties.aggregator.receive(segment, sender=parties.roster[1])
    with pytest.raises(UsageError, match="sender must be a public identity"):
        parties.aggregator.receive(segment, sender=parties.roster[0].hex())
    assert not parties.aggregator.uploads
    assert parties.aggregator.receive(segment, sender=parties.roster[0])


def test_a_client_knows_whether_it_states_its_degree():
    assert Parties([0.0], max_degree=9).client(0).states_degree
    assert not Parties([0.0], degrees=[1, 2, 3]).client(0).states_degree


def test_the_key_holders_models_are_read_only_and_its_answer_can_be_had_again():
    parties = Parties([0.0], 2, reference=[1.0]).send([[2.0], [4.0]])
    parties.aggregator.close()
    holder, request = parties.holder, list(parties.aggregator.request())
    assert holder.result is holder.stored_answer(request_id(request[0])) is None
    answer = list(holder.answer(request))
    assert [*holder.reference[0], *holder.result[0]] == pytest.approx([1, 3], abs=1e-6)
    for view in (holder.reference, holder.result):
        with pytest.raises(ValueError, match="read-only"):
            view[0][:] = 9
    assert list(holder.stored_answer(request_id(request[0]))) == answer


def test_a_local_link_answers_only_between_its_announcement_and_its_abort():
    parties, start = Parties([0.0], 2), Weights([0.0])
    job, holder = jobs.make_job(Settings(), start.layout, 2, None), parties.holder_id
    link = LocalLink(holder, parties.server.public, parties.roster, None)
    parties.send([[1.0], [3.0]])
    with pytest.raises(RoundError, match="no round"):
        conclude(parties.aggregator, link)
    parties.aggregator = aggregator = Aggregator.for_job(
        parties.server, job, key_holder=holder.public, roster=parties.roster
    )
    aggregator.open(link.announce(aggregator.proposal, None))
    parties.send([[1.0], [3.0]])
    link.abort()
    with pytest.raises(RoundError, match="key is deleted"):
        conclude(aggregator, link)


def test_a_job_needs_a_roster_of_its_own_size():
    job = jobs.make_job(Settings(), Weights([0.0]).layout, 2, None)
    holder, *roster = (Identity.generate().public for _ in range(4))
    with pytest.raises(UsageError, match="has 3 members, and the job 2"):
        Aggregator.for_job(Identity.generate(), job, key_holder=holder, roster=roster)
