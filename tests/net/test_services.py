"""The services and the site API, over TLS on loopback."""

import dataclasses
import json
import socket
import threading
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from proxies import certificate
from support import model, refused
from trial import Trial, wait_for

import secagg
from secagg import Identity, Weights
from secagg.audit import models
from secagg.errors import LimitWarning, RangeError, RoundError, UnreachableError, UsageError
from secagg.net.http import auth, service, serving, tls
from secagg.net.http.link import Link

pytestmark = pytest.mark.system


@pytest.fixture
def trial(tmp_path):
    with Trial(tmp_path, model(0, 5)) as running:
        yield running


def mean_of(trial, number=1):
    return trial.mean(number, within=2e-5)


def test_each_result_is_the_next_reference(tmp_path):
    def site(name, step, degree, state):
        with trial.connect(name) as connection:
            for current in connection.rounds(state):
                state["w"][:] += step
                current.submit(state, degree=degree)

    states = [model(99, 300), Weights(model(99, 300))]
    with Trial(tmp_path, model(0, 300), 2, rounds=3) as trial:
        jobs = zip(trial.sites, (1, 5), (300, 100), states, strict=True)
        threads = [threading.Thread(target=site, args=job) for job in jobs]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    for state in states:
        np.testing.assert_allclose(state["w"], 6, atol=1e-5)


def test_a_deadline_closes_or_fails_a_round_and_the_next_opens(tmp_path):
    with (
        Trial(tmp_path, model(0, 5), rounds=2, min_clients=2) as trial,
        trial.connect("site-3") as late,
    ):
        trial.submit("site-1", model(9, 5))
        trial.pass_the_deadline()
        assert "needs 2 valid updates and has 1" in trial.record(1)["reason"]
        assert [trial.submit(f"site-{k}", model(k, 5)) for k in (1, 2)] == [2, 2]
        missed = next(late.rounds())
        trial.pass_the_deadline()
        assert mean_of(trial, 2) == 1.5
        assert missed.submit(model(50, 5), degree=1) is False
        assert [site["outcome"] for site in trial.record(2)["sites"]] == [
            "selected",
            "selected",
            "absent",
        ]


def test_the_deadline_is_the_files(tmp_path):
    with Trial(tmp_path, model(0, 5), deadline=0.05) as trial:
        trial.connect("site-1").fetch(0)  # with which it joins, and the round's time begins
        assert "needs 3 valid updates" in trial.record(1)["reason"]


class Caller:
    """Raw requests, so that each part of one can be wrong."""

    def __init__(self, trial):
        self.server = trial.federation.aggregator
        self.http = httpx.Client(
            base_url=self.server.url, verify=tls.client_context(self.server), trust_env=False
        )
        self.epoch = self.http.get("/v1/epoch").headers[auth.EPOCH_HEADER]

    def header(self, identity, method, path):
        return auth.authorization(identity, self.server.identity, self.epoch, method, path)

    def code(self, header, method, path, body=None):
        response = self.http.request(method, path, content=body, headers={"authorization": header})
        return "ok" if response.is_success else response.json()["code"]

    def stalled(self, identity, path, length, start=b"x"):
        raw = socket.create_connection(self.server.address, timeout=30)
        connection = tls.client_context(self.server).wrap_socket(raw)
        framing = f"content-length: {length}" if length else "transfer-encoding: chunked"
        signed = self.header(identity, "POST", path)
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\nauthorization: {signed}\r\n{framing}\r\n\r\n"
        connection.sendall(head.encode() + start)
        return connection


UPLOADS = "/v1/rounds/1/uploads"


def segments_of(current, update):
    return current._joined.client.upload(update, degree=1)[1]


def test_bad_callers_are_refused_and_the_round_is_unchanged(tmp_path):
    with Trial(tmp_path, model(0, 5)) as trial:
        first, second = trial.identities["site-1"], trial.identities["site-2"]
        with trial.connect("site-1") as site:
            segment, *_ = segments_of(next(site.rounds()), model(50, 5))
        caller = Caller(trial)
        post = "POST", UPLOADS
        claimed = caller.header(second, *post).replace(second.public.hex(), first.public.hex())
        assert caller.code("", *post, segment) == "unauthenticated"
        assert caller.code(caller.header(Identity.generate(), *post), *post, segment) == "stranger"
        assert caller.code(claimed, *post, segment) == "unauthenticated"
        assert caller.code(caller.header(second, *post), *post, segment) == "stranger"
        assert (
            caller.code(caller.header(first, "GET", "/v1/status"), *post, segment)
            == "unauthenticated"
        )
        assert caller.code("", "GET", "/metrics") == "unauthenticated"

        for_another_service = auth.authorization(first, second.public, caller.epoch, *post)
        assert caller.code(for_another_service, *post, segment) == "unauthenticated"
        once = caller.header(first, "GET", "/v1/status")
        assert [caller.code(once, "GET", "/v1/status") for _ in range(2)] == ["ok", "replay"]
        caller.epoch, current = "0" * 32, caller.epoch
        assert caller.code(caller.header(first, *post), *post, segment) == "stale"
        caller.epoch = current

        with caller.stalled(first, UPLOADS, 10**12) as connection:  # refused by its stated length
            assert connection.recv(100).startswith(b"HTTP/1.1 413")
        with caller.stalled(
            first, UPLOADS, None, b"500000\r\n" + bytes(4 * 2**20 + 1)
        ) as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 413")

        assert not trial.services["aggregator"].rounds.current.aggregator.uploads
        for number in (1, 2, 3):
            trial.submit(f"site-{number}", model(number, 5))
        assert mean_of(trial) == 2


def test_a_wrong_certificate_is_refused_at_once(trial):
    """The caller expects another identity at this address. Any retry would take for ever."""
    impostor = dataclasses.replace(trial.federation.aggregator, identity=Identity.generate().public)
    with pytest.raises(UnreachableError, match="wrong certificate"):
        Link(impostor, trial.identities["site-1"], patience=1e9).call("GET", "/v1/status")


def test_a_certificate_with_the_right_issuer_and_the_wrong_signer_is_refused(tmp_path, monkeypatch):
    real = tls.server_context

    def forged(identity, folder, own):
        (other := Identity.generate()).public = identity.public
        return real(other, folder, own)

    monkeypatch.setattr(tls, "server_context", forged)
    with (
        Trial(tmp_path, model(0, 5)) as trial,
        pytest.raises(UnreachableError, match="wrong certificate"),
    ):
        trial.connect("site-1").status()


def test_a_certificate_from_another_authority(tmp_path):
    own = certificate(tmp_path, "own")
    with (
        Trial(tmp_path, model(0, 5), start=()) as trial,
        trial.running("aggregator", own_certificate=own),
    ):
        with pytest.raises(UnreachableError, match="wrong certificate"):
            trial.connect("site-1").status()
        trial.path.write_text(
            trial.path.read_text().replace("[aggregator]", '[aggregator]\ncertificate = "own.pem"')
        )
        trial.start("holder-1")
        assert trial.submit("site-1", model(1, 5)) == 1


def test_stalled_callers_hold_up_nobody(trial):
    caller, slow = (
        Caller(trial),
        trial.identities["aggregator"],
    )  # the round needs none of its calls
    with ExitStack() as stack:
        for _ in range(50):
            stack.enter_context(socket.create_connection(caller.server.address))
        for _ in range(service.IN_FLIGHT):
            stack.enter_context(caller.stalled(slow, UPLOADS, 1000))
        status = "GET", "/v1/status"
        wait_for(
            lambda: trial.services["aggregator"].app._in_flight[slow.public] == service.IN_FLIGHT
        )
        assert caller.code(caller.header(slow, *status), *status) == "busy"
        for number in (1, 2, 3):
            trial.submit(f"site-{number}", model(number, 5))
        assert trial.record(1, "site-1")["outcome"] == "released"
    assert mean_of(trial) == 2


def test_stalled_callers_are_cut_off(trial, monkeypatch):
    caller = Caller(trial)
    monkeypatch.setattr(service, "IDLE_SECONDS", 0.1)
    with caller.stalled(trial.identities["site-1"], UPLOADS, 1000) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
    monkeypatch.setattr(serving, "HEADER_SECONDS", 0.1)
    raw = socket.create_connection(caller.server.address, timeout=30)
    with tls.client_context(caller.server).wrap_socket(raw) as connection:
        connection.sendall(b"GET /v1/status HTTP/1.1\r\nhost")
        assert connection.recv(100) == b""


def test_an_upload_resumes_at_its_segment_after_a_restart(tmp_path):
    with Trial(tmp_path, model(0, 300), 2, start=["holder-1"]) as trial, ExitStack() as stack:
        stack.enter_context(trial.running("aggregator"))

        def restart(sent, total):
            if sent == 1:
                stack.close()
                stack.enter_context(trial.running("aggregator"))

        trial.submit("site-2", model(2, 300))
        trial.hand_in(
            next(trial.connect("site-1").rounds()), model(1, 300), degree=1, progress=restart
        )
        assert mean_of(trial) == 1.5


def test_a_segment_that_cannot_be_stored_is_not_acknowledged(trial):
    with trial.connect("site-1", patience=0.2) as site:
        current, uploads = next(site.rounds()), trial.folder / "aggregator.state" / "uploads"
        uploads.rmdir()
        with pytest.raises(UnreachableError, match="cannot write"):
            current.submit(model(1, 5), degree=1)
        assert site.status()["upload"] is None
        uploads.mkdir()
        assert current.submit(model(1, 5), degree=1)
        with pytest.raises(RoundError, match="already"):
            current.submit(model(1, 5), degree=1)


def test_a_site_verifies_the_parameters_and_every_model(tmp_path):
    with Trial(tmp_path, model(0, 5), 2) as trial:
        wait_for(lambda: trial.services["aggregator"].rounds.current)
        store, text = trial.services["aggregator"].store, trial.path.read_text()
        (own := tmp_path / "own.toml").write_text(text.replace("[round]", "[round]\nbound = 3"))
        with (
            secagg.connect(own, identity=trial.identities["site-1"]) as site,
            refused("policy", "sets its own ranges.*the limit 3.0"),
        ):
            next(site.rounds())
        real = store.get("models/0/model")
        store.put("models/0/model", Weights(model(7, 5)).for_remote().to_segments())
        with refused("altered", "on record"):
            trial.connect("site-1").fetch()
        store.put("models/0/model", real)
        for name in trial.sites:
            trial.submit(name, model(1, 5))
        assert mean_of(trial) == 1
        *rest, part = store.get("models/1/model")
        store.put("models/1/model", [*rest, part[:-1] + bytes([part[-1] ^ 1])])
        with refused("altered"):
            trial.connect("site-1").fetch()


NAMES = ["Zürich 病院", "007", '[red]a"b\\c}[/]', "../../x", "true"]


def test_records_and_metrics_say_who_and_why(tmp_path, monkeypatch):
    options = {"rule": "multi-krum(f=1)", "max_norm": 256}  # a limit that the last site breaks
    with Trial(tmp_path, model(0, 5), 6, names=[*NAMES, "last"], **options) as trial:
        for name, value in zip(trial.sites, [1, 1.1, 1.2, 1.3, 90], strict=False):
            trial.submit(name, model(value, 5))
        with trial.connect("site-6") as site:
            current = next(site.rounds())
            # A client with its own check removed.
            monkeypatch.setattr("secagg.encoding.robust._NORM_SLACK", 1e18)
            current.submit(model(1e5, 5))
        sites = trial.record(1)["sites"]
        assert [site["name"] for site in sites[:5]] == NAMES
        assert [site["outcome"] for site in sites] == ["selected"] * 4 + ["outvoted", "rejected"]
        assert "range probe" in sites[5]["reason"]
        assert sites[4]["groups"]["parameters"]["norm"] == pytest.approx(90 * 5**0.5)
        # A site could work out the result's own change.
        assert "norm" not in json.dumps(trial.record(1, "site-1") | {"change": None})
        link = trial.connect("aggregator")._aggregator.link
        assert json.loads(link.call("GET", "/health"))["healthy"]
        families = text_string_to_metric_families(link.call("GET", "/metrics").decode())
        samples = [
            s.labels for f in families for s in f.samples if s.name == "secagg_updates_total"
        ]
        assert [labels["site"] for labels in samples[:5]] == NAMES
    with trial.running("aggregator"):
        assert trial.record(1)["sites"] == sites
    assert not [path for path in tmp_path.rglob("*") if "Zürich" in path.name or path.name == "x"]


def test_a_rounds_key_is_stored_encrypted_and_is_gone_after_the_release(trial):
    def on_disk():
        paths = (trial.folder / "holder-1.state").rglob("*")
        return b"".join(path.read_bytes() for path in paths if path.is_file())

    trial.submit("site-1", model(1, 5))
    worker = trial.services["holder-1"]
    key, sealed = worker._round.role._state.key, worker._store.get_bytes("round")[9:69]
    assert len(key) == 32
    assert (key in on_disk(), sealed in on_disk()) == (False, True)
    for name in trial.sites[1:]:
        trial.submit(name, model(1, 5))
    assert mean_of(trial) == 1
    wait_for(lambda: worker._round.role is None)
    assert sealed not in on_disk()
    wait_for(lambda: not list(trial.folder.glob("aggregator.state/*/????-*")))


def test_a_missing_key_holder_shows_in_the_health_and_then_heals(tmp_path):
    with Trial(tmp_path, model(0, 5), start=["aggregator"]) as trial:
        assert "waits for key holder 'holder-1'" in wait_for(trial.problems)
        with pytest.raises(UnreachableError, match="cannot open a round"):
            trial.connect("site-1", patience=0).fetch()
        with trial.running("holder-1"):
            assert trial.submit("site-1", model(1, 5)) == 1
            assert not trial.problems()


def test_a_stranger_is_told_so(trial):
    with pytest.raises(UsageError, match="not among"):
        next(secagg.connect(trial.path, identity=Identity.generate()).rounds())


def test_a_site_takes_no_older_or_mislabelled_model(tmp_path):
    with Trial(tmp_path, {"w": np.zeros(1)}, 2, rounds=2) as trial, trial.connect("site-1") as site:
        with pytest.raises(UsageError, match="a torch module"):
            next(site.rounds("model"))
        for name in trial.sites:
            trial.submit(name, {"w": np.ones(1)})
        trial.record(1)
        assert site.fetch()["w"] == pytest.approx([1], abs=1e-3)
        with refused("wrong-round", "older"):
            site._models.current(0)
        with pytest.raises(RoundError, match="has not ended"):
            site._aggregator.link.call("GET", "/v1/models/2/0")
        with refused("signature", "not signed as round 2's"):
            stored = trial.services["aggregator"].store.get("models/1/model")
            models.read_model(stored, trial.identities["aggregator"].public, 2)


@pytest.mark.parametrize(("rule", "key"), [("mean", "bound"), ("geometric-median", "max_norm")])
def test_a_site_is_told_only_of_what_it_can_change(tmp_path, rule, key):
    with Trial(tmp_path, model(0, 5), rule=rule, **{key: 64}) as trial:
        current = next(trial.connect("site-1").rounds())
        with pytest.raises(RangeError) as caught:
            current.submit(model(1e3, 5), degree=1)
        remedies = f" raise {key} in every party's federation file, or accept clip=True"
        assert str(caught.value).endswith(remedies)
        assert (caught.value.option, caught.value.tensor) == (key, "w")
        with pytest.warns(LimitWarning, match=r"'w'.* in every party's federation file$"):
            assert current.submit(model(1e3, 5), degree=1, clip=True)


def test_the_service_words_its_refusals_for_sites(trial):
    with trial.connect("site-1") as site:
        current, link = next(site.rounds()), site._aggregator.link
        link.call("POST", UPLOADS, next(segments_of(current, model(1, 5))))
        with refused("attempt", "another upload; let that one finish$"):
            link.call("POST", UPLOADS, next(segments_of(current, model(1, 5))))


def test_a_record_marks_a_site_that_sent_only_a_part(trial):
    with trial.connect("site-1") as site:
        first = next(segments_of(next(site.rounds()), model(1, 5)))
        site._aggregator.link.call("POST", UPLOADS, first)
    trial.pass_the_deadline()
    sites = trial.record(1, "site-2")["sites"]
    assert [(s["outcome"], s.get("partial")) for s in sites[:2]] == [
        ("absent", True),
        ("absent", None),
    ]
