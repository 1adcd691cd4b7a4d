"""Reading text of a bounded size, and writing files so that no reader sees only a part."""

from __future__ import annotations

import codecs
import contextlib
import os
from pathlib import Path

from looptir.ir.errors import ArgumentError, ScriptError

MAX_TEXT_BYTES = 8 << 20


def read_text(path: str | os.PathLike[str]) -> str:
    """A script's or a trace's file, in UTF-8 or, with a byte order mark, UTF-16."""
    _check_path(path)
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)  # A device or a pipe may never end.
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f"cannot read {name!r}: {reason}") from error
    if len(data) > MAX_TEXT_BYTES:
        raise ScriptError(f"{name} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ScriptError(f"{name}, line {line}: the text is not UTF-8") from None


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file at `path` in one step. Its folder must exist."""
    _check_path(path)
    try:
        _replace(Path(path), data)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f"cannot write {os.fspath(path)!r}: {reason}") from error


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Like `write_bytes`, in UTF-8 and with line ends as they are."""
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"a path is a string or a Path, not {type(path).__name__}")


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
