"""looptir: schedule a loop nest into a fast kernel.

Every name loads on first use. That keeps `import looptir` quick, and lets the command line catch a
Ctrl-C while the rest loads.
"""

import importlib
from typing import TYPE_CHECKING

from looptir.version import __version__ as __version__

if TYPE_CHECKING:
    from looptir.auto import FusionWarning, ParallelismWarning, TensorCoreWarning, auto_schedule
    from looptir.auto.compile import compile
    from looptir.auto.precision import with_precision
    from looptir.auto.tuning import Space, tune
    from looptir.driver.build import build, draw_layouts, lower
    from looptir.driver.interpret import interpret
    from looptir.driver.module import Module, load
    from looptir.driver.schedule import Schedule
    from looptir.ir import IRModule, PrimFunc
    from looptir.ir.errors import (
        ArgumentError,
        BoundsError,
        BuildError,
        CheckError,
        LooptirError,
        ScheduleError,
        ScriptError,
        SimulationError,
    )
    from looptir.ir.layout import Picture
    from looptir.runtime.devices import cpu, cuda, device
    from looptir.schedule import Trace
    from looptir.target import Target
    from looptir.target.cuda_driver import DeviceError

    from . import intrin, ir, layout, nd, ops, runtime, script, target, te, testing, tir, transform

    TVMError = LooptirError

__all__ = [
    "ArgumentError",
    "BoundsError",
    "BuildError",
    "CheckError",
    "DeviceError",
    "FusionWarning",
    "IRModule",
    "LooptirError",
    "Module",
    "ParallelismWarning",
    "Picture",
    "PrimFunc",
    "Schedule",
    "ScheduleError",
    "ScriptError",
    "SimulationError",
    "Space",
    "TVMError",
    "Target",
    "TensorCoreWarning",
    "Trace",
    "auto_schedule",
    "build",
    "compile",
    "cpu",
    "cuda",
    "device",
    "draw_layouts",
    "interpret",
    "intrin",
    "ir",
    "layout",
    "load",
    "lower",
    "nd",
    "ops",
    "runtime",
    "script",
    "target",
    "te",
    "testing",
    "tir",
    "transform",
    "tune",
    "with_precision",
]

_ERRORS = (
    *("ArgumentError", "BoundsError", "BuildError", "CheckError", "LooptirError"),
    *("ScheduleError", "ScriptError", "SimulationError"),
)
_DEFINED_IN = {
    **dict.fromkeys(_ERRORS, "looptir.ir.errors"),
    **dict.fromkeys(("build", "draw_layouts", "lower"), "looptir.driver.build"),
    **dict.fromkeys(("cpu", "cuda", "device"), "looptir.runtime.devices"),
    **dict.fromkeys(("IRModule", "PrimFunc"), "looptir.ir.function"),
    **dict.fromkeys(
        ("auto_schedule", "FusionWarning", "ParallelismWarning", "TensorCoreWarning"),
        "looptir.auto",
    ),
    **dict.fromkeys(("Space", "tune"), "looptir.auto.tuning"),
    "DeviceError": "looptir.target.cuda_driver",
    **dict.fromkeys(("Module", "load"), "looptir.driver.module"),
    "Picture": "looptir.ir.layout",
    "Schedule": "looptir.driver.schedule",
    "Target": "looptir.target.target",
    "Trace": "looptir.schedule",
    "compile": "looptir.auto.compile",
    "interpret": "looptir.driver.interpret",
    "with_precision": "looptir.auto.precision",
}
_SUBMODULES = (
    *("intrin", "ir", "runtime", "schedule", "script", "target", "te", "testing"),
    *("auto", "layout", "ops", "torch"),
    *("nd", "s_tir", "tir", "tirx", "transform"),  # TVM's paths
)


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name == "TVMError":
        return __getattr__("LooptirError")
    if name not in _DEFINED_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_DEFINED_IN[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
