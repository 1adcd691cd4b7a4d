"""What is being tuned, as data that can travel to another process or machine."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from looptir.auto.tuning.arguments import Values
from looptir.target import Target
from looptir.target.cuda_driver import require_gpu


@dataclass(frozen=True)
class Problem:
    script: str
    target: str
    values: Values = field(default_factory=dict)
    tolerance: float | None = None
    imports: tuple[str, ...] = ()  # modules that register the intrinsics of its schedules
    timeout: float = 60.0  # seconds to check and time one schedule

    @functools.cached_property
    def setting(self) -> str:
        """The values in words, with a digest for each array."""
        return ", ".join(f"{name}={_shown(self.values[name])}" for name in sorted(self.values))

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.script, self.target, self.setting


def digest(data: str | bytes) -> str:
    encoded = data.encode("utf-8", "backslashreplace") if isinstance(data, str) else data
    return hashlib.sha256(encoded).hexdigest()[:32]


def _shown(value: object) -> str:
    array = np.asarray(value)
    return f"array {array.shape} {digest(array.tobytes())[:8]}" if array.ndim else str(value)


def device_name(target: str) -> str:
    """What runs the target's code on this machine."""
    kind = Target(target).kind
    if kind != "c":
        return require_gpu(0).name if kind == "cuda" else "the simulator"
    description = Path("/proc/cpuinfo")
    text = description.read_text(errors="replace") if description.is_file() else ""
    model = re.search(r"model name\s*: (.*)", text)
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
