"""The table of the aggregator's states, and that its service goes by that table."""

from itertools import product

import pytest
from studying import COORDINATOR, Study
from trial import wait_for

from secagg.net.server.history import History
from secagg.net.server.states import TRANSITIONS, Event, State

# A dot marks an event that cannot end that state.
EXPECTED = """
             DONE       PROPOSED   RESUMED WITHDRAWN ROLLBACK     FAILED    STOP
PLANNING     IDLE       ANNOUNCING OPENING .         ROLLING_BACK .         STOPPED
IDLE         PLANNING   .          .       .         .            .         .
ANNOUNCING   OPENING    .          .       PLANNING  .            .         STOPPED
OPENING      COLLECTING .          .       .         .            RECORDING .
STATING      RANGING    .          .       .         ROLLING_BACK RECORDING STOPPED
RANGING      COLLECTING .          .       .         ROLLING_BACK RECORDING STOPPED
COLLECTING   DECRYPTING .          .       .         ROLLING_BACK RECORDING STOPPED
DECRYPTING   AVERAGING  .          .       .         ROLLING_BACK RECORDING STOPPED
AVERAGING    RECORDING  .          .       .         ROLLING_BACK .         STOPPED
RECORDING    PLANNING   .          .       .         .            .         .
ROLLING_BACK PLANNING   .          .       .         .            .         .
RECOVERING   PLANNING   .          .       .         .            .         .
STOPPED      .          .          .       .         .            .         .
"""
REPLAYED = {"UNSTATED": "STATING", "STATED": "RANGING", "CLOSED": "DECRYPTING"}  # from OPENING


def test_every_pair_of_a_state_and_an_event():
    events, *rows = map(str.split, EXPECTED.strip().splitlines())
    expected = {name: dict(zip(events, row, strict=True)) for name, *row in rows}
    for name, row in expected.items():
        row["REPLACED"] = "RECORDING" if name in ("STATING", "RANGING", "COLLECTING") else "."
        row["FAULT"] = "." if name == "STOPPED" else "RECOVERING"
        row |= REPLAYED if name == "OPENING" else dict.fromkeys(REPLAYED, ".")
    for state, event in product(State, Event):
        following = TRANSITIONS.get((state, event))
        assert (following.name if following else ".") == expected[state.name][event.name]


@pytest.fixture
def taken(monkeypatch):
    """The pairs that the service looks up in the table, as text."""

    class Noting(dict):
        def __getitem__(self, pair):
            pairs.append(f"{pair[0].name} {pair[1].name}")
            return super().__getitem__(pair)

    pairs = []
    monkeypatch.setattr("secagg.net.server.rounds.TRANSITIONS", Noting(TRANSITIONS))
    return pairs


@pytest.mark.system
def test_a_round_that_meets_a_fault_is_replayed_by_the_table(tmp_path, monkeypatch, taken):
    real = History.stepped

    def fail_once(*_):
        monkeypatch.setattr(History, "stepped", real)
        raise OSError("a passing fault")

    monkeypatch.setattr(History, "stepped", fail_once)
    with Study(tmp_path) as study:
        assert study.play(1, 1, 1)["outcome"] == "released"
    assert ", ".join(taken).startswith(
        "PLANNING PROPOSED, ANNOUNCING DONE, OPENING DONE, COLLECTING DONE, DECRYPTING DONE, "
        "AVERAGING DONE, RECORDING FAULT, RECOVERING DONE, PLANNING RESUMED, OPENING CLOSED, "
        "DECRYPTING DONE, AVERAGING DONE, RECORDING DONE, PLANNING "
    )
    assert taken[-1] == "PLANNING STOP"


@pytest.mark.system
def test_a_rollback_ends_a_wait_for_a_key_holder(tmp_path, run, taken):
    with Study(tmp_path, rounds=2, grace=0.1) as study:
        study.play(1, 1, 1)
        rounds = study.opened()
        study.stop("holder-1")
        for current in rounds:
            current.submit(current.weights, degree=100)
        wait_for(lambda: study.services["aggregator"].rounds.state is State.DECRYPTING)
        assert run(f"rollback {COORDINATOR} --to 0 --json")["round"] == 2
        wait_for(lambda: study.services["aggregator"].rounds.state is State.ANNOUNCING)
        run(f"pause {COORDINATOR}")
    assert {"DECRYPTING ROLLBACK", "ROLLING_BACK DONE", "ANNOUNCING WITHDRAWN"} <= set(taken)


@pytest.mark.system
def test_a_round_that_cannot_be_reopened_fails_and_the_next_opens(tmp_path):
    """As if a later release derived other parameters from the round's federation file."""
    with Study(tmp_path) as study:
        study.opened()
        stored = study.store.get_bytes("open/federation")
        edited = stored.replace(b"[round]", b"[round]\nbound = 3")
        study.services["aggregator"].rounds.stored.write("open/federation", edited)
        study.stop("aggregator"), study.start("aggregator")
        assert "does not fit its parameters" in study.ended(1)["reason"]
        assert study.play(1, 1, 1)["round"] == 2
