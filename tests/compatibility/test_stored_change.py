"""A change to the federation file that one of three sites has accepted, as it was stored."""

from contextlib import closing

import pytest
from support import unpacked

from secagg import Identity
from secagg.errors import StorageError
from secagg.federation.file import Federation
from secagg.federation.watched import Watched
from secagg.net.server.approval import ApprovedFile
from secagg.net.site.consent import Consent
from secagg.storage.store import Store


@pytest.fixture
def folder(tmp_path):
    return unpacked("file-change-v1", tmp_path)


def test_the_aggregators_version_in_effect_and_its_acceptances(folder, caplog):
    old, new = (folder / "fingerprints.txt").read_text().split()
    identity, written = Identity.load(folder / "aggregator.key"), folder / "federation.toml"
    with closing(Store(folder / "aggregator.state", identity)) as store:
        in_effect, pending = ApprovedFile(Federation.load(written), store).standing
        assert (in_effect, pending.federation.fingerprint) == (old, new)
        assert list(pending.awaited.values()) == ["東京病院", "007"]
        store.put("file/text", [b"damaged"])
        assert ApprovedFile(Federation.load(written), store).standing == (new, None)
        assert "in effect as it is" in caplog.text


def test_a_sites_note_of_the_version_in_effect(folder):
    own, path = Federation.load(folder / "federation.toml"), folder / "site" / "consent.json"
    consent, text = Consent(Watched(own), path.parent), path.read_text()
    fingerprints = [version.fingerprint for version in consent.versions(own)]
    assert fingerprints == (folder / "fingerprints.txt").read_text().split()
    for damaged in ("", "[]", text[:-9], text.replace('"in_effect": "', '"in_effect": "AAAA')):
        path.write_text(damaged)
        assert consent.versions(own) == [own]
    path.write_text(text.replace('"version": 1', '"version": 2'))
    with pytest.raises(StorageError, match="upgrade secagg"):
        consent.versions(own)
