"""Sites that misbehave and parties that fail."""

import json
import shutil

import pytest
from support import model
from trial import Trial, wait_for

import secagg
from secagg.errors import RangeError, RoundError, UnreachableError, UsageError
from secagg.net.http.link import Link
from secagg.roles.uploading import Uploader

pytestmark = pytest.mark.system


@pytest.mark.parametrize("size", [5000, 2**14], ids=["padded", "no padding"])
def test_garbage_fails_the_round_and_the_model_stays(tmp_path, monkeypatch, size):
    def garbled(uploader, index, data):
        """The first upload's ciphertexts, before they are sealed and signed."""
        is_upload = not uploader._opening.is_for_statements
        data = bytes(data)[::-1] if is_upload and index == 0 and next(first, False) else data
        return real(uploader, index, data)

    first, real = iter([True]), Uploader.segment
    monkeypatch.setattr(Uploader, "segment", garbled)
    with Trial(tmp_path, model(7, size)) as trial:
        trial.send(8, 8, 8, size=size)
        record = trial.record(1)
        assert record["outcome"] == "failed"
        assert ("not zero" if size == 5000 else "range") in record["reason"]
        with trial.connect("site-1") as site:
            assert (site.fetch()["w"] == 7).all()
        trial.send(8, 9, 10, size=size)
        assert trial.mean(2) == 9


def test_an_update_that_the_files_bound_would_bury_is_refused(tmp_path):
    with Trial(tmp_path, model(0, 5), bound=64) as trial:
        with pytest.raises(RangeError, match=r"swamp.*leave out bound in every party's federation"):
            trial.send(1e-7)
        assert not trial.services["aggregator"].rounds.current.aggregator.uploads


@pytest.mark.parametrize("size", [5, 1_100_000], ids=["small", "several segments"])
@pytest.mark.parametrize("others", [[], [3]], ids=["open", "the winner closes it"])
def test_of_two_submits_at_once_the_loser_is_refused(tmp_path, monkeypatch, size, others):
    real, won = Link.call, []

    def overtaken(link, method, path, body=b""):
        if link is slow._aggregator.link and path.endswith("/uploads") and not won:
            won.append(trial.submit("site-1", model(1, size)))
        return real(link, method, path, body)

    with (
        Trial(tmp_path, model(0, size), 2, bound=64) as trial,  # so that no site waits
        trial.connect("site-1") as slow,
    ):
        for value in others:
            trial.submit("site-2", model(value, size))
        monkeypatch.setattr(Link, "call", overtaken)
        with pytest.raises(RoundError, match="another process with this site's key"):
            next(slow.rounds()).submit(model(50, size), degree=1)
        if not others:
            trial.submit("site-2", model(3, size))
        assert trial.mean() == 2


def test_a_lost_acknowledgement_is_no_defeat(tmp_path, monkeypatch):
    real = Link.call

    def twice(link, method, path, body=b""):
        if path.endswith("uploads"):
            real(link, method, path, body)
        return real(link, method, path, body)

    monkeypatch.setattr(Link, "call", twice)
    with Trial(tmp_path, model(0, 300), 2) as trial:
        trial.send(1, 3, size=300)
        assert trial.mean() == 2


def health(trial):
    """Return the problem that a monitor sees at /health."""
    with trial.connect("aggregator", patience=0) as own:
        try:
            return json.loads(own._aggregator.link.call("GET", "/health"))["problem"]
        except UnreachableError as error:
            return str(error)


def test_the_health_names_a_dead_key_holder(tmp_path, monkeypatch):
    monkeypatch.setattr("secagg.net.server.request_queue.SILENCE", 0.5)
    monkeypatch.setattr("secagg.net.http.changes.HOLD_SECONDS", 0.05)
    with Trial(tmp_path, model(0, 5)) as trial:
        trial.send(1)
        wait_for(lambda: health(trial) is None)
        trial.stop(trial.holders[0])
        assert "key holder 'holder-1' has not called" in wait_for(lambda: health(trial))
        trial.start(trial.holders[0])
        wait_for(lambda: health(trial) is None)


def test_the_health_names_a_full_disk_and_rounds_that_keep_failing(tmp_path, monkeypatch):
    with Trial(tmp_path, model(0, 5), 2, rounds=2) as trial:
        with monkeypatch.context() as patch:
            usage = shutil.disk_usage(tmp_path)._replace(free=4096)
            patch.setattr(shutil, "disk_usage", lambda _: usage)
            assert "aggregator.state is full" in health(trial)
        for number in (1, 2):
            assert health(trial) is None
            trial.pass_the_deadline(number)
            trial.record(number)
        assert "the last 2 rounds have failed; round 2: " in health(trial)
        trial.send(1, 3)
        assert trial.mean(3) == 2
        assert health(trial) is None


def test_connect_reads_the_passphrase_from_the_environment(tmp_path, monkeypatch):
    with Trial(tmp_path, model(0, 5)) as trial:
        trial.identities["site-1"].save(sealed := tmp_path / "sealed.key", "open sesame")
        with pytest.raises(UsageError, match="passphrase= or SECAGG_PASSPHRASE"):
            secagg.connect(trial.path, identity=sealed)
        monkeypatch.setenv("SECAGG_PASSPHRASE", "open sesame")
        for key in (sealed, tmp_path / "site-2.key"):  # one without a passphrase still opens
            with secagg.connect(trial.path, identity=key) as site:
                assert next(site.rounds()).submit(model(1, 5), degree=1)
