import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from looptir.target import nvrtc
from looptir.target.cache import cache_entries, cache_folder, cached_file, clear_cache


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


def test_a_full_disk_warns_and_leaves_nothing_behind(folder, monkeypatch):
    def copy_until_full(source, destination, copy=shutil.copy):
        copy(source, destination)
        if folder in destination.parents:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "copy", copy_until_full)
    with pytest.warns(UserWarning, match="No space left"):
        assert cached_file([str(folder)], ".bin", Writer()).read_bytes() == b"contents"
    assert not files_in(folder)


def run_script(text, scratch):
    head = "import os, shutil, signal\nfrom looptir.target.cache import cached_file\n"
    environment = {**os.environ, "TMPDIR": str(scratch)}
    return subprocess.run([sys.executable, "-c", head + text], env=environment).returncode


def test_a_kill_in_mid_write_leaves_only_a_part_that_clearing_removes(folder, tmp_path):
    script = """
def die_half_way(source, destination):
    destination.write_bytes(b"cont")
    os.kill(os.getpid(), signal.SIGKILL)
shutil.copy = die_half_way
cached_file(["key"], ".bin", lambda path: path.write_bytes(b"contents"))
"""
    assert run_script(script, tmp_path) == -signal.SIGKILL
    entry = cached_file(["key"], ".bin", Writer())
    assert entry.read_bytes() == b"contents"
    (stranger := entry.with_name("notes.txt")).write_text("not ours")
    assert sorted(each.size for each in cache_entries()) == [4, 8]
    assert len(clear_cache()) == 2 and files_in(folder) == [stranger]


def test_eight_processes_share_it(folder, tmp_path):
    script = """
for _ in range(8):
    if os.fork() == 0:
        for key in range(30):
            data = bytes([key]) * 100_000
            entry = cached_file([str(key)], ".bin", lambda path: path.write_bytes(data))
            assert entry.read_bytes() == data
        os._exit(0)
assert not any(os.wait()[1] for _ in range(8))
"""
    assert run_script(script, tmp_path) == 0 and len(files_in(folder)) == 30


def test_a_cubins_key_covers_all_that_it_depends_on(monkeypatch):
    runs = []

    def pretend_to_compile(*inputs):
        runs.append(inputs)
        return dict.fromkeys(("cubin", "ptx", "log"), b"")

    monkeypatch.setattr(nvrtc, "_run", pretend_to_compile)
    for compiler in (nvrtc._nvrtc_build(), "a later one", "a later one"):
        monkeypatch.setattr(nvrtc, "_nvrtc_build", lambda compiler=compiler: compiler)
        for text, arch, line_info in [("a", 80, 0), ("b", 80, 0), ("a", 89, 0), ("a", 80, 1)]:
            nvrtc.compile_cuda(text, f"sm_{arch}", line_info=bool(line_info))
    assert len(runs) == 8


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
