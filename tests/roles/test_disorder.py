"""However messages are shuffled, lost or repeated, each is refused or leads to the right result."""

from contextlib import suppress

import numpy as np
import pytest
from support import Parties, seeded

from secagg import SecAggError, rules
from secagg.errors import MessageError
from secagg.protocol.v1.messages import ENVELOPE
from secagg.wire.envelope import Subject

VALUES = [1.0, 10.0, 30.0, 55.0]  # no two subsets have the same mean


def mangled(rng, messages):
    messages = list(messages)
    while messages and rng.random() < 0.4:
        one, other = rng.integers(len(messages), size=2)
        match rng.integers(3):
            case 0:
                del messages[one]
            case 1:
                messages.insert(other, messages[one])
            case 2:
                messages.insert(other, messages.pop(one))
    return messages


@pytest.mark.parametrize("rule", [None, rules.NormClip(200)], ids=repr)
@seeded(15)
def test_a_round_is_right_or_refused_and_releases_once(rule, seed):
    rng = np.random.default_rng(seed)
    updates = [{"w": np.full(3, value), "running_mean": np.zeros(2)} for value in VALUES]
    parties = Parties(updates[0], 4, rule=rule)
    aggregator, holder = parties.aggregator, parties.holder
    uploads = [
        (i, segment) for i, update in enumerate(updates) for segment in parties.upload(i, update)
    ]
    accepted, requests, answers = set(), [[]], [[]]

    def upload():
        index, segment = uploads[rng.integers(len(uploads))]
        aggregator.receive(segment)
        accepted.add((index, segment))

    def pick(series):
        return mangled(rng, series[-1] if rng.random() < 0.6 else series[rng.integers(len(series))])

    steps = [
        aggregator.close,
        lambda: requests.append(list(aggregator.request())),
        lambda: answers.append(list(holder.answer(pick(requests)))),
        lambda: aggregator.accept(pick(answers)),
        lambda: aggregator.open(holder.announcement),
        *[upload] * 4,
    ]
    for _ in range(3000):
        with suppress(SecAggError):
            steps[rng.integers(len(steps))]()
        if aggregator.result and rng.random() < 0.05:
            break
    assert aggregator.result, "every attempt to release was refused"
    complete = [i for i in range(4) if sum(index == i for index, _ in accepted) == 2]
    assert aggregator.result.selected == complete
    expected = np.mean([VALUES[i] for i in complete])
    assert aggregator.result.weights["w"] == pytest.approx([expected] * 3, abs=2e-5)
    subjects = Subject.VERDICT, Subject.RELEASE
    distinct = [
        ENVELOPE.parse(answer[0], *subjects).subject for answer in set(map(tuple, answers[1:]))
    ]
    assert sorted(distinct) == ([Subject.RELEASE] if rule is None else list(subjects))
    release, client = aggregator.release(), parties.client(0)
    for attempt in [release, release[::-1], *(pick(answers) for _ in range(10))]:
        if attempt == release:
            assert client.result(attempt) == aggregator.result.weights
        else:
            with pytest.raises(MessageError):
                client.result(attempt)
