import os

import pytest

from ipukeras.compiler_core.kernels import cache, native
from tests.support.training import notices


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("IPUKERAS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_truncated_library_is_built_again(folder, monkeypatch):
    monkeypatch.setattr(native, "_libraries", {})
    assert native.library("hashing")
    (file,) = folder.iterdir()
    whole = file.stat().st_size
    os.truncate(file, whole // 2)
    native._libraries.clear()
    assert native.library("hashing").hash_positions
    assert file.stat().st_size == whole


def test_code_is_read_only_under_its_own_key_on_its_own_machine(monkeypatch):
    first, second = cache.Entry(b"first"), cache.Entry(b"second")
    first.write(b"code")
    second.path.write_bytes(first.path.read_bytes())
    assert (first.read(), second.read()) == (b"code", None)
    monkeypatch.setattr(cache, "machine", lambda: "another")
    assert cache.Entry(b"first").read() is None


def test_nothing_is_loaded_from_where_others_can_write(folder):
    entry = cache.Entry(b"key")
    entry.write(b"code")
    entry.path.chmod(0o666)
    assert entry.read() is None
    entry.write(b"code")
    folder.chmod(0o777)
    with notices() as said:
        assert (entry.read(), entry.read()) == (None, None)
    assert len(said) == 1 and "others can write" in said[0]


def test_the_longest_unused_code_goes_first_and_no_other_file(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    entries = [cache.Entry(bytes([number])) for number in range(3)]
    for number, entry in enumerate(entries[:2]):
        entry.write(bytes(1000))
        os.utime(entry.path, (number, number))
    (folder / "mine.code").write_bytes(bytes(5000))
    entries[0].read()
    entries[2].write(bytes(1000))
    assert [entry.path.exists() for entry in entries] == [True, False, True]
    assert (folder / "mine.code").exists()
