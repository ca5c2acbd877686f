"""State on volumes that lack hard links or `fsync`, on macOS, and in a read-only container."""

import errno
import fcntl
import os
import signal
import stat
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from support import ROOT, overtaking
from trial import free_ports, kill

from secagg._util import files
from secagg.errors import StorageError


def failing(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


def write(path, data):
    with files.atomic(path, replace=False) as file:
        file.write(data)
    return path.read_bytes()


def test_of_two_writers_one_wins_without_hard_links(tmp_path, monkeypatch):
    """The rival comes between the first writer's look for the file and its renaming."""
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    with overtaking(Path, "rename", lambda: write(tmp_path / "1", b"rival")) as futures:
        first = write(tmp_path / "1", b"first")
    assert first == futures[0].result() == b"first"
    assert sorted(os.listdir(tmp_path)) == [".lock", "1"]


@pytest.mark.system
def test_a_writer_that_is_killed_leaves_no_entry_and_no_lock(tmp_path):
    if not (child := os.fork()):
        with files.atomic(tmp_path / "1", replace=False) as file:
            file.write(b"half")
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert not (tmp_path / "1").exists()
    assert write(tmp_path / "1", b"whole") == b"whole"


def test_a_folder_that_cannot_be_synced_serves_and_a_failing_one_does_not(tmp_path, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(code)()

    monkeypatch.setattr(os, "fsync", sync)
    code = errno.EINVAL
    files.write_once(tmp_path / "joined" / "1", b"note")
    code = errno.EIO
    with pytest.raises(StorageError, match="Input/output error"):
        files.write_once(tmp_path / "joined" / "2", b"note")


def test_macos_flushes_the_drive_before_and_after_a_file_gets_its_name(tmp_path, monkeypatch):
    def control(descriptor, command):
        flushed.append((command, stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))

    flushed, path = [], tmp_path / "1"
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    write(path, b"entry")
    files.create(tmp_path / "key", b"key", private=True)
    assert flushed == [(51, False, False), (51, True, True), (51, False, True), (51, True, True)]
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOTSUP))  # as a network share answers
    assert write(tmp_path / "2", b"entry") == b"entry"


def test_a_read_only_disk_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "unlink", failing(errno.EROFS))
    monkeypatch.setattr(Path, "open", failing(errno.EROFS))
    with pytest.raises(StorageError, match="Read-only file system"), files.atomic(tmp_path / "out"):
        pass


def test_a_missing_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "gettempdir", failing(errno.ENOENT))
    with pytest.raises(StorageError, match="name a folder with spool=, or set TMPDIR"):
        files.temporary_folder()


# In a mount namespace of its own, every file system becomes read-only, except the volume.
CONTAINER = """
set -e
mount --bind "$VOLUME" "$VOLUME"
findmnt -rno TARGET | grep -v -e ^/proc -e ^/sys -e "^$VOLUME" | while read -r place; do
    mount -o remount,bind,ro "$place"
done
for place in . ~ /tmp /var/tmp /dev/shm; do [ ! -w $place ] || exit 9; done
export NUMBA_CACHE_DIR=$VOLUME/kernels
as() { name=$1; shift; secagg "$@" -i $name.key --state "$VOLUME/$name"; }
as aggregator serve aggregator federation.toml &
for site in 1 2 3; do as site-$site serve key-holder federation.toml & done
for round in 1 2 3; do
    (for site in 1 2 3; do
        as site-$site submit federation.toml model.safetensors --degree 9 --patience 300 &
    done; wait)
    as site-1 fetch federation.toml --after $round -o "$VOLUME/result.safetensors"
done
as site-1 verify federation.toml --export "$VOLUME/audit.zip"
as site-1 report federation.toml -o "$VOLUME/report.html"
secagg verify federation.toml --bundle "$VOLUME/audit.zip"
"""


@pytest.mark.system
@pytest.mark.long
def test_a_federation_runs_in_a_read_only_container_with_one_volume(run, tmp_path):
    namespace = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*namespace, "true"]).returncode:
        pytest.skip("this system gives a user no mount namespace")
    run(f"init secrets --port {free_ports(1)[0]}")
    path = tmp_path / "secrets" / "federation.toml"
    path.write_text("keep_models = 0\n" + path.read_text())  # so that models are deleted too
    (volume := tmp_path / "volume").mkdir()
    own = {"VOLUME": str(volume), "PYTHONPATH": str(ROOT)}
    own["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    with (volume / "log").open("w") as log:
        options = {"stdout": log, "stderr": log, "cwd": path.parent, "env": os.environ | own}
        shell = subprocess.Popen([*namespace, "bash", "-c", CONTAINER], process_group=0, **options)
    try:
        assert shell.wait(600) == 0, (volume / "log").read_text()
    finally:
        kill(shell)
    assert (volume / "log").read_text().count("verifies up to round 3") == 2
    assert list(volume.glob("kernels/**/*.nbc"))
