"""The sums field: alone, in a key holder's memory, and where each role acts on it."""

import tempfile
from pathlib import Path

import secagg
from parsers.common import MODEL, ROSTER, SERVER, SITES, named, target
from parsers.requests import answer, asked
from parsers.rounds import HOLDERS, PUBLICS, Played, fresh
from secagg._util.binary import Reader
from secagg.protocol.messages.framing import SignedBody, flags
from secagg.protocol.repeats import LINEAR, ServedSum, read_sums, sums_to_bytes
from secagg.roles import SumMemory
from secagg.wire.envelope import NOTHING, Message, Subject

ALIKE, OTHERS = dict.fromkeys(ROSTER, 1), dict.fromkeys([SERVER.public, *PUBLICS[:2]], 7)
SUMS = {
    ServedSum.of(LINEAR, ALIKE),
    ServedSum.of(LINEAR, OTHERS),
    ServedSum.of("parameters", ALIKE),
}
FIELD = sums_to_bytes(SUMS)


@target(FIELD, sums_to_bytes([]))
def sums(data):
    parsed = read_sums(reader := Reader(data, "it"))
    reader.end()
    assert sums_to_bytes(parsed) == data


FOLDER = tempfile.TemporaryDirectory()
(MEMORY := SumMemory(Path(FOLDER.name))).add(NOTHING, SUMS, lambda served: None)
ENTRY = (FILE := Path(FOLDER.name, NOTHING.hex(), "1")).read_bytes()


@target(ENTRY)
def sum_memory(data):
    FILE.write_bytes(data)
    [parsed] = MEMORY.recall(NOTHING)
    assert ENTRY.removesuffix(FIELD) + sums_to_bytes(parsed) == data


def repeat_targets(name, **options):
    """The round has a topic, and a min_clients at which earlier sums can expose a client."""
    model = {"w": MODEL["é"]}
    played = Played(model, secagg.Weights(model), min_clients=2, **options)
    first, *measuring, last = played.steps

    @named(f"{name}_at_holder", FIELD)
    def at_holder(data):
        start = asked(played, -1).removesuffix(sums_to_bytes([]))
        answer(fresh(last.holders[0]), played, Subject.SUM, start, data)

    @named(f"{name}_at_aggregator", FIELD)
    def at_aggregator(data):
        """Every key holder reports these sums, so the aggregator has to go by them."""
        reports, opened = {}, flags(range(len(SITES)), len(SITES))
        for holder in HOLDERS:
            request = Message.parse(first.answers[holder.public][0], Subject.ANSWER).series
            frame = holder, Subject.ANSWER, played.round_id
            reports[holder.public] = SignedBody.of(*frame, opened, data, answers=request).messages
        aggregator = played.before(first)
        for answers in reports, *(step.answers for step in measuring):
            aggregator.accept(answers)
        aggregator.request(PUBLICS[0])


repeat_targets("linear_repeat")
repeat_targets("robust_repeat", rule=secagg.rules.GeometricMedian(), max_norm=8.0)
