"""The files that `Schedule.dump` writes."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from looptir.driver.code import LoweredModule, lower_functions
from looptir.driver.page import Outcome, Stage, render_page
from looptir.driver.pictures import draw_layouts
from looptir.driver.report import make_report
from looptir.ir.errors import ArgumentError, LooptirError
from looptir.ir.files import write_text
from looptir.ir.function import IRModule
from looptir.schedule import Trace
from looptir.target import Target
from looptir.target.nvrtc import compile_cuda, has_nvrtc

_MANIFEST = ".looptir-dump"  # lists the files of the last dump, so that the next removes only those
_OWN_NAME = re.compile(r"\d+_\w+\.py|trace\.py|kernel\.(cu|cpp)|no_kernel\.txt|schedule\.html")

Change = tuple[str, Sequence[str], IRModule]  # a step's name, the calls up to it, and its result


def write_dump(
    folder: str | os.PathLike[str], changes: Sequence[Change], trace: Trace, target: Target
) -> None:
    stages = [Stage(name, calls, mod.script()) for name, calls, mod in changes]
    digits = max(2, len(str(len(stages) - 1)))
    files = {
        f"{number:0{digits}}_{re.sub(r'[^0-9A-Za-z]+', '_', stage.name)}.py": _ended(stage.script)
        for number, stage in enumerate(stages)
    }
    files["trace.py"] = _ended(str(trace))
    _, _, mod = changes[-1]
    outcome = _outcome(mod, target)
    if outcome.source is None:
        files["no_kernel.txt"] = _ended(outcome.report)
    else:
        files["kernel.cpp" if target.kind == "c" else "kernel.cu"] = outcome.source
    title = ", ".join(func.name for func in mod.functions.values())
    files["schedule.html"] = render_page(title, str(target), stages, outcome)
    _replace_dump(folder, files)


def _ended(text: str) -> str:
    return text if text.endswith("\n") else f"{text}\n"


def _outcome(mod: IRModule, target: Target) -> Outcome:
    try:
        lowered = lower_functions(mod.functions, target)
    except LooptirError as error:
        return Outcome(f"This schedule does not build for {target} yet:\n\n{error}")
    if target.kind == "c":
        return Outcome("", lowered.source.text)
    return Outcome(_report(lowered), lowered.source.text, draw_layouts(mod, target))


def _report(lowered: LoweredModule) -> str:
    """A dump is how one looks into a failed build, so the compiler's complaint goes on the page."""
    try:
        log = compile_cuda(lowered.source.text, lowered.target.arch).log if has_nvrtc() else ""
    except LooptirError as error:
        return str(error)
    return str(make_report(lowered, log, {}))


def _would_lose(path: Path, text: str) -> bool:
    return path.exists() and path.read_text("utf-8", "replace") != text


def _replace_dump(folder: str | os.PathLike[str], files: dict[str, str]) -> None:
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentError(f"the folder is a string or a Path, not {type(folder).__name__}")
    root = Path(folder)
    manifest = root / _MANIFEST
    try:
        root.mkdir(parents=True, exist_ok=True)
        listed = manifest.read_text("utf-8", "replace").split() if manifest.is_file() else []
        for name, text in files.items():
            if name not in listed and _would_lose(root / name, text):
                raise ValueError(f"its {name} is not from a dump; move it, or use another folder")
        stale = [name for name in listed if _OWN_NAME.fullmatch(name) and name not in files]
        write_text(manifest, "\n".join([*files, *stale, ""]))  # So that a crash orphans nothing.
        for name, text in files.items():
            write_text(root / name, text)
        for name in stale:
            (root / name).unlink(missing_ok=True)
        write_text(manifest, "\n".join([*files, ""]))
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot dump into {os.fspath(folder)!r}: {error}") from error
