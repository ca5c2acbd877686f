"""However messages are shuffled, lost or repeated, each is refused or leads to the right result."""

from contextlib import suppress

import numpy as np
import pytest
from support import Parties, seeded

from secagg import SecAggError, rules
from secagg.errors import MessageError
from secagg.wire.envelope import REQUESTS, Message, Subject

VALUES = [1.0, 10.0, 30.0, 55.0]  # no two subsets have the same mean


def mangled(rng, messages):
    messages = list(messages)
    while messages and rng.random() < 0.2:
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
@seeded(4)
def test_a_round_is_right_or_refused_and_releases_once(rule, seed):
    rng = np.random.default_rng(seed)
    updates = [{"w": np.full(300, value / 10), "running_mean": np.zeros(2)} for value in VALUES]
    parties = Parties(updates[0], 4, 2, colluding=0, rule=rule)
    aggregator, asks = parties.aggregator, parties.asks()
    statements = [s for i, update in enumerate(updates) for s in parties.statement(i, update)]
    uploads, accepted, answered = {}, set(), {h: set() for h in asks}
    requests, answers = ({h: [[]] for h in asks} for _ in range(2))

    def pick(series):
        return mangled(rng, series[-1] if rng.random() < 0.7 else series[rng.integers(len(series))])

    def upload(holder):
        if (index := int(rng.integers(4))) not in uploads:
            uploads[index] = parties.upload(index, updates[index])
        aggregator.receive(segment := uploads[index][rng.integers(len(uploads[index]))])
        accepted.add(segment)

    def answer(holder):
        request = pick(requests[holder if rng.random() < 0.9 else parties.publics[0]])
        answers[holder].append(list(asks[holder](request)))
        answered[holder].add((Message.parse(request[0], *REQUESTS).subject, *answers[holder][-1]))

    steps = [
        lambda holder: aggregator.close(),
        lambda holder: requests[holder].append(list(aggregator.request(holder))),
        answer,
        lambda holder: aggregator.accept({h: pick(answers[h]) for h in asks}),
        lambda holder: aggregator.open([each.offer for each in parties.holders]),
        lambda holder: aggregator.settle({}),
        *[lambda holder: aggregator.receive(statements[rng.integers(len(statements))])] * 3,
        *[upload] * 4,
    ]
    for _ in range(6000):
        with suppress(SecAggError):
            steps[rng.integers(len(steps))](parties.publics[rng.integers(2)])
        if aggregator.result and rng.random() < 0.05:
            break
    assert (result := aggregator.result), "every attempt to release was refused"
    complete = [i for i in sorted(uploads) if accepted.issuperset(uploads[i])]
    assert result.selected == complete
    expected = np.mean([VALUES[i] / 10 for i in complete])
    assert result.weights["w"] == pytest.approx(expected, abs=result.error_bound)
    once_each = sorted(
        REQUESTS if rule else [Subject.SHARES, Subject.SUM] * 2
    )  # with the statements
    assert [sorted(subject for subject, *_ in own) for own in answered.values()] == [once_each] * 2
    release, client = aggregator.release(), parties.client(0)
    for attempt in [release[::-1], pick(answers[parties.publics[0]]), release[:1], release * 2]:
        with pytest.raises(MessageError):
            client.result(attempt)
    assert client.result(release) == result.weights
