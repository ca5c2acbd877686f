"""One flipped bit in what a party has stored of the open round."""

import shutil
from contextlib import closing, contextmanager
from unittest import mock

import pytest
from studying import Study
from support import model, refused, unpacked
from trial import wait_for

from secagg import Identity
from secagg.errors import StorageError
from secagg.federation.file import Federation
from secagg.federation.watched import Watched
from secagg.net.server.history import History
from secagg.net.server.open_round import REFUSALS, OpenRound
from secagg.net.server.routes import AggregatorService
from secagg.net.server.states import TRANSITIONS, Event, State
from secagg.net.site.key_holder_worker import KeyHolderWorker
from secagg.storage.journals import CheckedJournal, StatedUpdates
from secagg.storage.store import Store

pytestmark = pytest.mark.system
SIZE = 300  # enough values for a round to have statements


def flipped(data, rng):
    data, bit = bytearray(data), rng.integers(8 * len(data))
    data[bit // 8] ^= 1 << bit % 8
    return bytes(data)


def rows(store, like):
    return list(store._db.execute("SELECT name, part FROM items WHERE name LIKE ?", (like,)))


def flip(store, name, part, rng):
    store.set_part(name, part, flipped(store.by_part(name)[part], rng))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A federation that has stopped just before it could record round 2, whose mean is 3."""
    with Study(tmp_path_factory.mktemp("stopped"), model(0, SIZE), 3, 3, min_clients=2) as study:
        study.play(1, 1, 1)
        *senders, idle = study.opened()
        study.site(2)._aggregator.routes.refuse(2, "rule")
        study.hand_in(idle, idle.weights, degree=0)
        with mock.patch.object(History, "stepped", side_effect=OSError("a fault")):
            for current, value in zip(senders, (2, 4), strict=True):
                study.hand_in(current, model(value, SIZE), degree=1, metrics={"loss": 1})
            assert "--drop-round 2" in wait_for(lambda: study.services["aggregator"].rounds._fault)
            shutil.copytree(study.folder / "holder-1.state", study.folder / "holder.copy")
            study.stop("aggregator")
    return study


@contextmanager
def copied(study, tmp_path):
    """Yield the store of a new copy of the aggregator's state."""
    shutil.rmtree(folder := tmp_path / "state", ignore_errors=True)
    shutil.copytree(study.folder / "aggregator.state", folder)
    with closing(Store(folder, study.identities["aggregator"])) as store:
        yield store


def restarted(study, tmp_path, order=None):
    """Run the aggregator alone until it proposes a new round. Return the records, and the model."""
    identity, drop = study.identities["aggregator"], 2 if order == "drop" else None
    service = AggregatorService(study.federation, identity, tmp_path / "state", 1, drop)
    rounds, history = service.rounds, service.rounds.history
    with closing(service.store):
        rounds._recover = lambda: Event.DONE  # without its pause
        rounds.requests._expects = lambda *_: False  # no key holder will come for the metrics
        if order == "rollback":
            history.order_rollback(0, "once")
        for _ in range(20):
            if rounds.state is State.ANNOUNCING and history.checkpoint.rollback is None:
                return history.records(2, 9, ()), float(history._model["w"].mean())
            rounds.state = TRANSITIONS[rounds.state, rounds._work()]
            if rounds.state in (State.PLANNING, State.RECOVERING):
                rounds.current = None
    pytest.fail(f"the aggregator is stuck: {rounds.problem}")


def test_a_round_that_is_intact_releases(stopped, tmp_path):
    with copied(stopped, tmp_path):
        pass
    [record], level = restarted(stopped, tmp_path)
    assert (record["outcome"], level) == ("released", 3)


NEWER = "/digest", "/refusals"
REPEATS = [1, pytest.param(20, marks=pytest.mark.long)]


@pytest.mark.parametrize("repeats", REPEATS)
def test_any_damaged_item_or_segment_fails_the_round_by_itself(stopped, tmp_path, rng, repeats):
    with copied(stopped, tmp_path) as store:
        items = rows(store, "open/%")
        segments = sorted(store.folder.glob("[su][tp]*/[0-9]*"))
    kinds = "announcement answers closed excused federation metrics ranging refusals seed since"
    assert {name.split("/")[1] for name, _ in items} >= {*kinds.split(), "stated", "words"}
    assert {path.parent.name for path in segments} == {"statements", "uploads"}
    for target in [*items, *segments] * repeats:
        with copied(stopped, tmp_path) as store:
            if target in segments:
                target.write_bytes(flipped(target.read_bytes(), rng))
            else:
                flip(store, *target, rng)
        [record], level = restarted(stopped, tmp_path)
        assert (record["outcome"], level) == ("failed", 1), target


@pytest.mark.parametrize("repeats", REPEATS)
@pytest.mark.parametrize("order", [pytest.param("drop", marks=pytest.mark.long), "rollback"])
def test_the_coordinator_ends_a_damaged_round_that_has_no_digests(
    stopped, tmp_path, rng, order, repeats
):
    """An earlier release stored none. A rollback has to wait until the aggregator has started."""
    with copied(stopped, tmp_path) as store:
        items = [row for row in rows(store, "open/%") if not row[0].endswith(NEWER)]
    for name, part in items * repeats:
        with copied(stopped, tmp_path) as store:
            store._db.execute("DELETE FROM items WHERE name LIKE '%/digest' OR name LIKE '%refus%'")
            flip(store, name, part, rng)
        if (order, name) == ("rollback", "open/seed/sealing"):
            with pytest.raises(StorageError, match=r"damaged.*--drop-round 2"):
                restarted(stopped, tmp_path, order)
            continue
        records, level = restarted(stopped, tmp_path, order)
        expected = ("failed", 1) if order == "drop" else ("rolled back", 0)
        assert (records[-1]["outcome"], level) == expected, name


def test_a_key_holder_gives_up_a_round_whose_state_is_damaged(stopped, tmp_path, rng):
    def resumed(row):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(original.parent, folder)
        with closing(Store(folder, identity)) as store:
            found = rows(store, "round%") + rows(store, "metrics%")
            if row:
                flip(store, *row, rng)
        worker = KeyHolderWorker(Watched(stopped.federation), identity, folder)
        with closing(worker._routes.link), closing(worker._opened()) as store:
            return found, worker._round.role, rows(store, "round%")

    identity, folder = stopped.identities["holder-1"], tmp_path / "holder"
    [original] = stopped.folder.glob("holder.copy/*/state.sqlite")
    found, holder, _ = resumed(None)
    assert (len(found), holder.phase) == (4, "released")
    for row in found:
        assert resumed(row)[1:] == (None, [])


def test_rounds_go_on_after_damage_at_every_party(tmp_path, rng, caplog):
    with Study(tmp_path, model(0, SIZE), 2, rounds=2) as study:
        rounds = study.opened()
        flip(study.services["holder-1"]._store, "round", 0, rng)
        study.stop("holder-1"), study.start("holder-1")
        for path in (*tmp_path.glob("site-1.state/*/joined/1"), *tmp_path.glob("*/*/agreed/*")):
            path.write_bytes(b"R" + path.read_bytes()[1:])
        with refused("wrong-round", "note of that is damaged.*can join the next round"):
            next(study.connect("site-1").rounds())
        sent = [study.begin(current, model(9, SIZE), degree=1) for current in rounds]
        assert [each.result(30) for each in sent] == [False, False]
        assert "has lost its key for this round" in study.ended(1)["reason"]
        assert study.play(1, 3, metrics=[{"loss": 1}] * 2)["metrics"]
        study.opened()
        flip(study.services["holder-1"]._store, "metrics/digest", 0, rng)  # while it runs
        assert "damaged" in study.play(1, 3, metrics=[{"loss": 1}] * 2)["metrics_note"]
        assert (study.level(), caplog.text.count("gives up its round")) == (4, 2)


@pytest.mark.parametrize("index", [0, -1], ids=["values", "key shares"])
def test_a_segment_that_is_damaged_later_is_not_blamed_on_a_key_holder(tmp_path, index):
    with Study(tmp_path, model(0, SIZE), 2, rounds=2, bound=8) as study:
        first, second = study.opened()
        assert first.submit(model(1, SIZE), degree=1)
        path = sorted(tmp_path.glob("aggregator.state/uploads/*"))[index]
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
        assert second.submit(model(3, SIZE), degree=1)
        record = study.ended(1)
        assert (record["outcome"], "key holder" in record["reason"]) == ("failed", False)
        assert study.play(1, 3)["outcome"] == "released"


def test_an_optimiser_steps_from_the_model_in_memory(tmp_path, rng):
    with Study(tmp_path, model(0, SIZE), 2, rounds=2, server_optimiser="momentum") as study:
        rounds = study.opened()
        flip(study.store, "models/0/model", 0, rng)
        for current in rounds:
            study.begin(current, model(2, SIZE), degree=1)
        assert (study.ended(1)["outcome"], study.level()) == ("released", 2)


def test_a_database_whose_pages_are_damaged_has_a_remedy(stopped, tmp_path):
    shutil.copytree(stopped.folder / "aggregator.state", state := tmp_path / "state")
    data = (state / "state.sqlite").read_bytes()
    (state / "state.sqlite").write_bytes(data[:100] + bytes(len(data) - 100))
    with pytest.raises(StorageError, match=r"malformed.*restore the folder from a backup"):
        AggregatorService(stopped.federation, stopped.identities["aggregator"], state)


@pytest.mark.parametrize("kept", [slice(5000), slice(1, None)], ids=["truncated", "no database"])
def test_a_key_holder_replaces_a_database_that_cannot_be_read(tmp_path, kept):
    with Study(tmp_path, model(0, SIZE), 2, rounds=3) as study:
        study.play(1, 1)
        rounds = study.opened()
        study.stop("holder-1")
        [path] = tmp_path.glob("holder-1.state/*/state.sqlite")
        path.write_bytes(path.read_bytes()[kept])
        sums = sorted(tmp_path.glob("holder-1.state/*-sums/**/*"))
        (link := tmp_path / "link").hardlink_to(path)
        study.start("holder-1")
        for current in rounds:
            study.begin(current, model(9, SIZE), degree=1)
        assert "has lost its key for this round" in study.ended(2)["reason"]
        assert sums == sorted(tmp_path.glob("holder-1.state/*-sums/**/*")) != []
        assert not any(link.read_bytes())
        assert study.play(1, 3)["outcome"] == "released"


def test_only_the_name_of_a_statements_mark_counts(tmp_path):
    stated = StatedUpdates(tmp_path, Identity.generate(), bytes(32))
    stated.add(mark := stated.mark(b"an update"))
    (tmp_path / "stated" / mark).write_bytes(b"RAST\1")
    stated.add(mark)
    assert stated.marks() == {mark}


def test_the_first_version_of_the_digests_and_refusals_opens(tmp_path):
    """Round 1 is open. Site 1 sits it out, and site 2 has refused it."""
    unpacked("digests-v1", tmp_path)
    identity, holder = (Identity.load(tmp_path / f"{n}.key") for n in ("aggregator", "holder-1"))
    federation = Federation.load(tmp_path / "federation.toml")
    with closing(Store(tmp_path / "aggregator.state", identity)) as store:
        assert store.get("open/announcement/digest")
        assert (stored := OpenRound(store)).announcement.startswith(b"SAMG")
        assert stored.excused == {federation.roster[0]}
        assert stored.read_parts(REFUSALS) == {1: b"parties"}
    [path] = tmp_path.glob("holder-1.state/*/state.sqlite")
    with closing(Store(path.parent, holder)) as store:
        assert store.get("round/digest")
        assert CheckedJournal(store).read("round").startswith(b"SAKH")
