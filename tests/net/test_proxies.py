"""Slow links, a site's proxy, and a real nginx in front of the aggregator."""

import base64
import shutil
import socket
import sys
from contextlib import contextmanager

import numpy as np
import proxies
import pytest
from support import model
from trial import Trial, free_ports

from secagg.errors import MessageError, RoundError, UnreachableError
from secagg.net.http import serving

pytestmark = pytest.mark.system
needs_nginx = pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")


@pytest.fixture
def through(monkeypatch):
    def use(address):
        monkeypatch.delenv("https_proxy", raising=False)
        monkeypatch.setenv("no_proxy", "elsewhere.invalid")
        monkeypatch.setenv("HTTPS_PROXY", address)

    return use


def test_a_model_arrives_over_a_link_that_is_slower_than_the_idle_limit(
    tmp_path, monkeypatch, through
):
    """4.4 MB at 2 Mbit/s, with the link and the service's limits all 16 times as fast."""
    first, listen = {"w": np.arange(1_100_000, dtype=np.float32) % 7}, serving.listen

    def with_a_small_buffer(*address):  # as a slow link's is
        (listener := listen(*address)).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        return listener

    monkeypatch.setattr(serving, "listen", with_a_small_buffer)
    monkeypatch.setitem(sys.modules, "uvloop", None)  # whose limits are compiled in
    with Trial(tmp_path, first) as trial, proxies.tunnel(seen := [], 4e6) as address:
        monkeypatch.setattr(serving, "HEADER_SECONDS", serving.HEADER_SECONDS / 16)
        monkeypatch.setattr("asyncio.constants.SSL_SHUTDOWN_TIMEOUT", 0.25)  # and this, more so
        through(address)
        with trial.connect("site-1", patience=0) as site:
            assert np.array_equal(site.fetch()["w"], first["w"])
    assert seen


def test_a_whole_round_goes_through_https_proxy(tmp_path, through):
    with proxies.tunnel(seen := []) as address:
        through(f"http://me:secret@{address}")
        with Trial(tmp_path, model(0, 5), holders="sites") as trial:
            trial.send(1, 2, 6)
            assert trial.mean() == 3
    login = "Basic " + base64.b64encode(b"me:secret").decode()
    assert set(seen) == {(trial.federation.aggregator.url.removeprefix("https://"), login)}


@pytest.mark.parametrize(("status", "is_retried"), [(403, False), (429, True), (502, True)])
def test_a_proxys_refusal_is_retried_only_if_it_may_pass(tmp_path, through, status, is_retried):
    trial = Trial(tmp_path, model(0, 5), start=())
    with trial, proxies.tunnel(seen := [], status=status) as address:
        through(address)
        with pytest.raises(UnreachableError, match=str(status)):
            trial.connect("site-1", patience=0).status()
    assert (len(seen) > 1) == is_retried


def test_a_proxy_that_fails_is_named_without_its_password(tmp_path, monkeypatch, through):
    with (
        Trial(tmp_path, model(0, 5)) as trial,
        proxies.tunnel([], status=407) as address,
    ):
        for proxy, words in [(address, "407"), (f"127.0.0.1:{free_ports(1)[0]}", "not answer")]:
            through(f"me:secret@{proxy}")
            with pytest.raises(UnreachableError, match=f"{words}.*HTTPS_PROXY.*NO_PROXY") as caught:
                trial.connect("site-1", patience=0).status()
            assert "secret" not in str(caught.value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with trial.connect("site-1") as site:
            assert site.status()["ended"] == 0


@contextmanager
def behind_nginx(folder, first, setting="", swap=("", ""), trusted=True, **options):
    """`setting` goes into the recipe's location, and `swap` replaces some of its text."""

    def edit(recipe):
        assert swap[0] in recipe
        return recipe.replace(*swap).replace("proxy_pass", f"{setting} proxy_pass")

    trial = Trial(folder, first, start=(), **options)
    own = trial.federation.aggregator
    with proxies.nginx(folder, own.address[1], edit) as port, trial:
        url = f'"https://127.0.0.1:{port}/secagg"' + '\ncertificate = "proxy.pem"' * trusted
        trial.edit(f'"{own.url}"', url)
        trial.start("aggregator", address=own.address)
        for name in trial.holders:
            trial.start(name)
        yield trial


@needs_nginx
@pytest.mark.parametrize(
    "options",
    [
        {"holders": "sites"},
        {"holders": "sites", "rule": "norm-bound(limit=1e4)"},
        {"swap": (":8470/;", ":8470;")},
        {"setting": "gzip on; gzip_types *; gzip_min_length 1; gzip_proxied any;"},
    ],
    ids=["linear", "robust", "the prefix is kept", "compression"],
)
def test_a_round_behind_the_manuals_nginx(tmp_path, monkeypatch, options):
    if "setting" in options:  # as if it compressed unasked
        monkeypatch.setattr("secagg.net.http.link._HEADERS", {"accept-encoding": "gzip"})
    with behind_nginx(tmp_path, model(0, 500_000), **options) as trial:
        trial.send(1, 2, 6, size=500_000)
        assert trial.mean() == 3


ONLY_UPLOADS = "if ($request_uri ~ uploads) {{ return {}; }}"


@needs_nginx
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"swap": ("32m", "1m")}, MessageError, "413.*client_max_body_size"),
        ({"setting": ONLY_UPLOADS.format(429)}, UnreachableError, "429.*limit_req"),
        ({"setting": ONLY_UPLOADS.format("408 late")}, UnreachableError, "408.*body_timeout"),
        ({"setting": 'proxy_set_header Authorization "";'}, MessageError, "Authorization header"),
        ({"setting": "proxy_hide_header secagg-epoch;"}, MessageError, "secagg-epoch header"),
        (
            {"swap": ("location /secagg/", "location / { return 404; } location /other/")},
            MessageError,
            "404.*proxy's location",
        ),
        ({"trusted": False}, UnreachableError, r"proxy ends TLS, `certificate` in \[aggregator\]"),
    ],
)
def test_a_proxys_setting_is_named(tmp_path, options, error, words):
    with (
        behind_nginx(tmp_path, model(0, 500_000), bound=8, **options) as trial,  # so none waits
        trial.connect("site-1", patience=0) as site,
        pytest.raises(error, match=words),
    ):
        next(site.rounds()).submit(model(1, 500_000), degree=1)


@needs_nginx
@pytest.mark.long
def test_a_proxy_that_limits_the_rate_only_slows_a_round(tmp_path):
    zone = "limit_req_zone all zone=z:1m rate=25r/s; limit_req_status 429; server {"
    limited = {"swap": ("server {", zone), "setting": "limit_req zone=z burst=2 nodelay;"}
    with behind_nginx(tmp_path, model(0, 5), sites=2, **limited) as trial:
        trial.send(1, 2)
        assert trial.mean() == 1.5
    assert "limiting requests" in (tmp_path / "nginx.log").read_text()


@needs_nginx
def test_the_refusal_of_a_segment_passes_through_nginx(tmp_path):
    with behind_nginx(tmp_path, model(0, 5)) as trial, trial.connect("site-1", patience=0) as site:
        for _ in range(3):
            with pytest.raises(RoundError, match="round 7 is not open"):
                site._aggregator.routes.send_segment(7, bytes(2**22 - 1000))
            with pytest.raises(MessageError, match="over the limit"):
                site._aggregator.link.call("POST", "/v1/rounds/1/slip", bytes(2**22))
