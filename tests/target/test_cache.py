import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from looptir.target.cache import cache_folder, cached_file


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPTIR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Writer:
    def __init__(self, data=b"contents"):
        self.data, self.runs = data, 0

    def __call__(self, path):
        self.runs += 1
        path.write_bytes(self.data)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_each_key_is_produced_once():
    write = Writer()
    paths = [cached_file(key, ".bin", write) for key in (["a", "b"], ["ab"], ["a", "b"])]
    assert write.runs == 2 and paths[0] == paths[2] != paths[1]
    assert paths[0].read_bytes() == write.data


def test_a_damaged_entry_is_produced_again():
    write = Writer()
    cached_file(["key"], ".bin", write).write_bytes(b"contentz")
    assert cached_file(["key"], ".bin", write).read_bytes() == write.data


def test_a_failure_leaves_no_entry(folder):
    def fail(path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_file(["key"], ".bin", fail)
    assert not files_in(folder)


def test_an_unwritable_folder_warns_and_still_works(folder):
    folder.write_text("a file is in the way, which stops root too")
    write = Writer()
    with pytest.warns(UserWarning, match="LOOPTIR_CACHE_DIR"):
        cached_file([str(folder)], ".bin", write)
    assert cached_file([str(folder)], ".bin", write).read_bytes() == write.data
    assert write.runs == 1


def test_racing_writers_each_get_a_whole_file():
    def fetch(number):
        return cached_file(["key"], ".bin", Writer(bytes([number]) * 500_000)).read_bytes()

    with ThreadPoolExecutor(8) as pool:
        assert all(data == data[:1] * 500_000 for data in pool.map(fetch, range(8)))


def test_the_oldest_entries_go_when_it_is_full(folder, monkeypatch):
    monkeypatch.setenv("LOOPTIR_CACHE_MB", "1")
    for number in range(150):
        newest = cached_file([str(number)], ".bin", Writer(bytes(20_000)))
        os.utime(newest, (number, number))
    assert newest.exists()
    assert 500_000 < sum(path.stat().st_size for path in files_in(folder)) <= 1 << 20


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("LOOPTIR_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "looptir"
