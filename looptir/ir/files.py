"""Writing files so that a reader sees the old contents or the new, never a part."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from looptir.ir.errors import ArgumentError


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file at `path` in one step. Its folder must exist."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"a path is a string or a Path, not {type(path).__name__}")
    try:
        _replace(Path(path), data)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f"cannot write {os.fspath(path)!r}: {reason}") from error


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Like `write_bytes`, in UTF-8 and with line ends as they are."""
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def _replace(path: Path, data: bytes) -> None:
    path = Path(os.path.realpath(path))  # Write through a link, not over it.
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
        with contextlib.suppress(FileNotFoundError):
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
