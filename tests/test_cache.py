import pytest

from kgen.runtime.cache import cached


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_built_once_and_kept_private(folder):
    path = cached(["key"], ".bin", lambda: b"first")
    assert cached(["key"], ".bin", lambda: b"second") == path
    assert path.read_bytes().startswith(b"first")
    assert folder.stat().st_mode & 0o077 == 0


def test_a_damaged_entry_is_built_again():
    cached(["key"], ".bin", lambda: b"first").write_bytes(b"fir")
    assert cached(["key"], ".bin", lambda: b"second").read_bytes().startswith(b"second")


def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    cached(["key"], ".bin", lambda: b"planted")
    folder.chmod(0o777)
    assert cached(["key"], ".bin", lambda: b"own").read_bytes().startswith(b"own")
