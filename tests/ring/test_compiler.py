"""The kernels' cache, in a copy of the package and across processes."""

import shutil

import pytest
from support import ROOT, run_python

from secagg.ring.compiler import _CacheFiles, inline, kernel

# The sampler, on words whose error is 21 heads less 20 tails.
PROGRAM = """
import numpy as np
from secagg.ring import randomness
out = np.empty((1, 3, 4096), np.int32)
randomness._sample(np.full(8192, 2**42 - 1 - 2**21, np.uint64), out)
print(out[0, 1, 0], sum(randomness._sample.stats.cache_hits.values()))
"""


def sample(folder, before=""):
    """An error that the sampler drew, and whether its code came from the cache."""
    printed = run_python("-B", "-c", before + PROGRAM, cwd=folder, env={"NUMBA_CACHE_DIR": ""})
    error, hits = printed.stdout.split()
    return int(error), hits == "1"


def cached(folder):
    return list(folder.rglob("*.nbc"))


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "secagg", folder / "secagg", ignore=ignore)
    (folder / "secagg" / "__init__.py").write_text("")  # the other layers only slow each process
    assert sample(folder) == (1, False)
    return folder


@pytest.fixture
def installed(warm, tmp_path):
    return shutil.copytree(warm, tmp_path / "installed")


@pytest.mark.system
def test_a_change_to_code_that_a_kernel_inlines_compiles_it_again(installed):
    assert sample(installed) == (1, True)
    simd = installed / "secagg" / "ring" / "simd.py"
    simd.write_text(simd.read_text().replace('(operator.sub, "sub")', '(operator.sub, "add")'))
    assert sample(installed) == (21 + 20, False)
    assert len(cached(installed)) == 1  # the old code is gone


RELOAD = """
import importlib, pathlib
from secagg.ring import {module} as module
source = pathlib.Path(module.__file__)
text = source.read_text()
source.write_text(text.replace({old!r}, {new!r}))
importlib.reload(module)
"""


@pytest.mark.system
def test_a_reloaded_module_neither_reads_the_cache_nor_writes_it(installed):
    edit = RELOAD.format(module="randomness", old="_COINS = 21", new="_COINS = 1")
    [path] = cached(installed)
    code = path.read_bytes()
    assert sample(installed, edit + "source.write_text(text)") == (0, False)
    assert cached(installed) == [path]
    assert path.read_bytes() == code


@pytest.mark.system
def test_nothing_is_cached_once_the_source_has_changed_under_a_process(installed):
    cached(installed)[0].unlink()
    edit = RELOAD.format(module="params", old="NOISE = 240.0", new="NOISE = 1.0")
    assert sample(installed, "import secagg.ring.randomness" + edit) == (1, False)
    assert not cached(installed)


@pytest.mark.system
def test_an_editors_lock_file_is_no_source(installed):
    (installed / "secagg" / "ring" / ".#simd.py").symlink_to("nowhere")
    assert sample(installed) == (1, True)


@pytest.mark.system
def test_a_file_with_one_wrong_bit_of_machine_code_is_made_again(installed):
    [path] = cached(installed)
    data = bytearray(path.read_bytes())
    data[data.index(b"\x7fELF") + 200] ^= 1
    path.write_bytes(data)
    assert [sample(installed) for _ in range(2)] == [(1, False), (1, True)]


def test_a_file_that_is_empty_or_cut_short_counts_as_missing(tmp_path):
    files = _CacheFiles(tmp_path, "kernel")
    files.save("signature", "code")
    [path] = cached(tmp_path)
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        assert files.load("signature") is None
    files.save("signature", "code")
    assert files.load("signature") == "code"


@pytest.mark.system
def test_a_full_disk_does_not_stop_a_kernel(installed):
    [path] = cached(installed)
    path.unlink()
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert sample(installed, no_room) == (1, False)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("decorator", [kernel, inline])
def test_a_kernel_outside_the_source_that_keys_the_cache_is_refused(decorator):
    with pytest.raises(TypeError, match="keys the cache"):
        decorator(sample)
