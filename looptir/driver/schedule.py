"""The public `Schedule`, which can write its whole history to a folder."""

from __future__ import annotations

import os
import re
from pathlib import Path

import looptir.schedule
from looptir.driver.code import functions_of, lower_functions
from looptir.ir.errors import ArgumentError, LooptirError
from looptir.ir.files import write_text
from looptir.target import Target

_MANIFEST = ".looptir-dump"  # lists the files of the last dump, so that the next removes only those
_OWN_NAME = re.compile(r"\d+_\w+\.py|trace\.py|kernel\.(cu|cpp)|no_kernel\.txt")


class Schedule(looptir.schedule.Schedule):
    __doc__ = looptir.schedule.Schedule.__doc__

    get_sblock = looptir.schedule.Schedule.get_block  # TVM's later spelling

    def dump(self, folder: str | os.PathLike[str], target: str | Target | None = None) -> None:
        """Write the script after each step, the trace, and the source for `target`.

        If the schedule cannot be built yet, `no_kernel.txt` says why. The files of an earlier dump
        go, and all others in the folder stay.
        """
        digits = max(2, len(str(len(self.history) - 1)))
        files = {
            f"{number:0{digits}}_{re.sub(r'[^0-9A-Za-z]+', '_', step)}.py": _ended(mod.script())
            for number, (step, mod) in enumerate(self.history)
        }
        files["trace.py"] = _ended(str(self.trace))
        files.update(_source_or_note(self, Target(target)))
        _replace_dump(folder, files)


def _ended(text: str) -> str:
    return text if text.endswith("\n") else f"{text}\n"


def _source_or_note(sch: Schedule, target: Target) -> dict[str, str]:
    try:
        source = lower_functions(functions_of(sch), target).source
    except LooptirError as error:
        return {"no_kernel.txt": f"This schedule does not build for {target} yet:\n\n{error}\n"}
    return {"kernel.cpp" if target.kind == "c" else "kernel.cu": source.text}


def _replace_dump(folder: str | os.PathLike[str], files: dict[str, str]) -> None:
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentError(f"the folder is a string or a Path, not {type(folder).__name__}")
    root = Path(folder)
    manifest = root / _MANIFEST
    try:
        root.mkdir(parents=True, exist_ok=True)
        listed = manifest.read_text("utf-8", "replace").split() if manifest.is_file() else []
        stale = [name for name in listed if _OWN_NAME.fullmatch(name) and name not in files]
        write_text(manifest, "\n".join([*files, *stale, ""]))  # So that a crash orphans nothing.
        for name, text in files.items():
            write_text(root / name, text)
        for name in stale:
            (root / name).unlink(missing_ok=True)
        write_text(manifest, "\n".join([*files, ""]))
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot dump into {os.fspath(folder)!r}: {error}") from error
