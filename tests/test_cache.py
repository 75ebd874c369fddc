"""The compile cache stays right, private and bounded, whatever happens to its folder."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kgen
from kgen.runtime.cache import cached, entries
from tests.helpers import ROOT, python

SUM = "import kgen; print(kgen.ops.sum([1.0, 2.0]))"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def get(content, key="key"):
    return cached([key], ".cubin", lambda: content)


def test_an_entry_is_built_once_and_kept_private(folder):
    assert (get(b"first"), get(b"second"), get(b"third", "other")) == (b"first", b"first", b"third")
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0] * 3


def test_the_key_has_the_source_the_flags_the_compiler_and_the_architecture(monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    from kgen.runtime import nvrtc

    source = 'extern "C" __global__ void kernel() {}'
    for text, arch in ((source, 90), (source, 90), (source, 80), (source + "\n", 80)):
        nvrtc.cubin(text, arch)
    for name, value in (("FLAGS", (*nvrtc.FLAGS, "-DOTHER")), ("version", lambda: (99, 0))):
        monkeypatch.setattr(nvrtc, name, value)
        nvrtc.cubin(source, 90)
    assert len(entries()) == 5


def test_explaining_again_compiles_nothing(monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    first = kgen.ops.sum.explain([1.0, 2.0])
    monkeypatch.delattr("kgen.runtime.nvrtc.compile_cubin")
    assert "registers" in first and kgen.ops.sum.explain([1.0, 2.0]) == first


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: b"F" + old[1:]])
def test_a_damaged_entry_is_built_again(folder, damage):
    get(b"first")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert get(b"second") == get(b"third") == b"second"


def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    get(b"planted")
    folder.chmod(0o777)
    assert get(b"own") == b"own"


def test_16_processes_start_at_once(folder):
    program = """
from kgen.runtime.cache import cached
print(all(cached([str(n)], ".so", lambda: bytes([n]) * 10**6) == bytes([n]) * 10**6 for n in [*range(9)] * 9))
"""
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda _: python(program, KGEN_CACHE_MB="5"), range(16))) == {"True\n"}
    assert not list(folder.glob("*.part"))


def test_a_writer_that_is_killed_leaves_no_entry(folder):
    program = """
import os, resource, signal
from kgen.runtime.cache import cached
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
cached(["key"], ".cubin", lambda: bytes(10**6))
"""
    assert (
        subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=False).returncode == -signal.SIGXFSZ
    )
    assert [path.stat().st_size for path in folder.iterdir()] == [1000]
    assert get(b"whole") == b"whole"


def test_a_full_disk_costs_only_time(folder):
    program = """
import resource
from kgen.runtime.cache import cached
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
print(len(cached(["key"], ".cubin", lambda: bytes(10**6))))
"""
    assert python(program) == "1000000\n"
    assert not list(folder.iterdir())


def test_an_op_runs_where_no_cache_can_be_made(tmp_path):
    (tmp_path / "file").touch()
    assert python(SUM, KGEN_CACHE_DIR=str(tmp_path / "file/cache")) == "3.0\n"


@pytest.mark.skipif(os.getuid() == 0, reason="root can write anywhere")
def test_a_read_only_cache_is_still_read(folder):
    get(b"first")
    folder.chmod(0o500)
    assert (get(b"second"), get(b"third", "other")) == (b"first", b"third")
    assert len(entries()) == 1


def test_the_least_recently_used_go_first_and_other_files_never(folder, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE_MB", "0.035")
    for age, key in enumerate("abc"):
        get(key.encode() * 10_000, key)
        os.utime(entries()[0][1], (age, age))
    (folder / "notes.txt").write_bytes(bytes(10**5))
    get(b"", "a")
    get(b"d" * 10_000, "d")
    assert [get(b"new", key)[:1] for key in "abcd"] == [b"a", b"n", b"c", b"d"]
    assert (folder / "notes.txt").exists()
    monkeypatch.setenv("KGEN_CACHE_MB", "lots")
    with pytest.raises(kgen.Error, match="KGEN_CACHE_MB takes a number"):
        get(b"", "e")
