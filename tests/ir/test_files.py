from pathlib import Path

import pytest

from looptir.ir.errors import ArgumentError
from looptir.ir.files import write_text


def test_a_write_goes_through_a_link_and_keeps_the_mode(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    write_text(link, "α\r\n")
    assert link.is_symlink() and real.read_bytes() == "α\r\n".encode()
    assert real.stat().st_mode & 0o777 == 0o600


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fail(self, target):
        raise OSError(28, "No space left on device")

    write_text(tmp_path / "file", "old")
    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(ArgumentError, match="No space left"):
        write_text(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["missing/file", ".", "nul\0"])
def test_a_path_that_cannot_be_a_file_is_refused(name, tmp_path):
    with pytest.raises(ArgumentError, match="cannot write"):
        write_text(tmp_path / name, "text")
