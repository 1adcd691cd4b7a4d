"""A built module: what `lt.build` and `lt.load` return."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from looptir.driver.export import StoredModule, decode, encode, read_module
from looptir.driver.lowered import LoweredModule
from looptir.driver.repeatable import Function, Unordered
from looptir.driver.report import Profile, Report, make_report
from looptir.ir.errors import ArgumentError
from looptir.ir.files import encoded, write_bytes, write_together
from looptir.ir.lowered.kernel import Program
from looptir.runtime.devices import CPU, Device
from looptir.runtime.export.c_launcher import emit_launcher
from looptir.runtime.gpu.function import GpuFunction
from looptir.runtime.gpu.raw import RawLaunch, raw_launches, raw_module
from looptir.runtime.host import CpuLibrary, HostFunction, Prepare
from looptir.runtime.timing import Timing
from looptir.target import Target
from looptir.target.host_compiler import compile_cpu
from looptir.target.nvrtc import CudaBinary, compile_cuda, has_nvrtc
from looptir.target.simulator import compile_simulation

# Whoever asks for one of these expects another format, or has named a source by mistake.
_FOREIGN_SUFFIXES = (".a", ".c", ".cc", ".cpp", ".cubin", ".cuh", ".h", ".o", ".ptx", ".py", ".so")
_EXPORTED = b"// Exported by looptir."  # how a .cu file and its header start


def _refuse_hand_written(path: Path) -> None:
    if not os.path.isfile(path):
        return
    try:
        with path.open("rb") as file:
            start = file.read(len(_EXPORTED))
    except OSError as error:
        raise ArgumentError(f"cannot write {str(path)!r}: {error.strerror}") from error
    if start not in (_EXPORTED, b""):
        raise ArgumentError(
            f"{str(path)!r} is not from an export, and would be overwritten; "
            "move it, or export under another name"
        )


class Module:
    """Compiled functions. Call it, or `module[name]`, with arrays: outputs are written in place."""

    def __init__(
        self,
        lowered: LoweredModule,
        *,
        aliases: Mapping[str, str] | None = None,
        line_info: bool = False,
        binary: CudaBinary | None = None,
    ) -> None:
        """`binary` is the source already compiled, which spares NVRTC."""
        self._lowered, self._line_info, self._compiled = lowered, line_info, binary
        self._functions: dict[str, Function] = {
            name: Unordered(run, plan) if (plan := lowered.programs[name]).unordered else run
            for name, run in self._compile().items()
        }
        self._names = {**(aliases or {}), **{name: name for name in self._functions}}
        if len(self._functions) == 1:
            self._names["main"] = next(iter(self._functions))
        self._entry = self._functions.get(self.entry_name)

    def _compile(self) -> dict[str, GpuFunction | HostFunction]:
        lowered = self._lowered
        plans = {name: (lowered.programs[name], lowered.symbols[name]) for name in lowered.programs}
        if self.target.kind == "cuda":
            return {name: GpuFunction(*plan, self._binary) for name, plan in plans.items()}
        prepare: Prepare
        if self.target.kind == "c":
            library = compile_cpu(lowered.source.text, line_info=self._line_info)
            prepare = CpuLibrary(library).prepare
        else:
            self._simulation = compile_simulation(lowered.source)
            prepare = self._simulation.prepare
        return {name: HostFunction(*plan, self.device, prepare) for name, plan in plans.items()}

    @property
    def _binary(self) -> CudaBinary:
        if self._compiled is None:
            text = self._lowered.source.text
            self._compiled = compile_cuda(text, self.target.arch, line_info=self._line_info)
        return self._compiled

    @property
    def target(self) -> Target:
        """What it was built for."""
        return self._lowered.target

    @property
    def device(self) -> Device:
        """Where to put `lt.nd` arrays for this module."""
        kind = self.target.kind
        return CPU if kind == "c" else Device(kind)

    @property
    def entry_name(self) -> str:
        """The function that calling the module runs: its only one, or "main"."""
        return self._names.get("main", "main")

    @property
    def imported_modules(self) -> list[Module]:
        """TVM keeps a GPU's code in a module apart. Here that is the module itself."""
        return [] if self.target.kind == "c" else [self]

    imports = imported_modules

    def __call__(self, *args: object) -> None:
        (self._entry or self["main"]).run(args)

    def __getitem__(self, name: str) -> Function:
        return self._functions[self._key(name)]

    def _key(self, name: str) -> str:
        if not isinstance(name, str) or name not in self._names:
            raise ArgumentError(
                f"no function {name!r} in the module; it has {list(self._functions)}"
            )
        return self._names[name]

    def program(self, name: str | None = None) -> Program:
        """A function's launch plan, whose `arguments` say what a call takes."""
        return self._lowered.programs[self._key(self.entry_name if name is None else name)]

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `lt.load` reads.

        If `path` ends in ".cu", write the kernels with a C launcher, and a ".h" beside it. Those
        two replace only what an export wrote.
        """
        suffix = Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else ""
        if suffix in _FOREIGN_SUFFIXES:
            raise ArgumentError(
                f"a module is not exported as {suffix}; name it .ltm for lt.load, or .cu for a "
                "C launcher and header. Its text is in get_source(), and `looptir show --as source`"
            )
        if suffix == ".cu":
            self._export_source(Path(path))
        else:
            write_bytes(path, self._encoded())

    def _encoded(self) -> bytes:
        binary = self._binary if self.target.kind == "cuda" else None
        return encode(StoredModule(self._lowered, self._names, self._line_info, binary))

    def __reduce__(self) -> tuple[Callable[[bytes], Module], tuple[bytes]]:
        """Loaded code cannot be pickled, so another process gets the exported file's bytes."""
        return decode_module, (self._encoded(),)

    def __deepcopy__(self, memo: object) -> Module:
        """Nothing in it changes, so copies of a model can share it."""
        return self

    def _export_source(self, path: Path) -> None:
        self._require_kernels("a .cu file holds")
        if not path.stem.isprintable() or {'"', "\\"} & set(path.stem):
            raise ArgumentError(f"C++ cannot include a header named {path.stem!r}; choose another")
        lowered = self._lowered
        header, text = emit_launcher(
            lowered.programs, lowered.symbols, lowered.source, self.target.arch, path.stem
        )
        files = {path.with_suffix(".h"): encoded(header), path: encoded(text)}
        for each in files:
            _refuse_hand_written(each)
        write_together(files)

    def get_source(self, fmt: str = "") -> str:
        """The C++ or CUDA text. With "ptx", what NVRTC made of it."""
        formats = ("c", "cpp") if self.target.kind == "c" else ("cu", "cuda", "ptx")
        if fmt not in ("", *formats):
            raise ArgumentError(
                f"a {self.target.kind} module's source is in {formats}, not {fmt!r}"
            )
        return self._binary.ptx if fmt == "ptx" else self._lowered.source.text

    def get_cubin(self) -> bytes:
        """The kernels' machine code, for `target.arch`. It needs no GPU."""
        self._require_kernels("a cubin holds")
        return self._binary.cubin

    def as_raw_module(self) -> Any:
        """The cubin as a `cupy.RawModule`, loaded on CuPy's current GPU. See `get_launches`."""
        self._require_kernels("a cupy.RawModule holds")
        programs, symbols = self._lowered.programs, self._lowered.symbols
        pairs = (zip(symbols[name], programs[name].kernels, strict=True) for name in programs)
        return raw_module(self._binary, itertools.chain.from_iterable(pairs))

    def get_launches(self, *args: object, name: str | None = None) -> list[RawLaunch]:
        """What a call on these CuPy arrays and numbers would launch, in order and in CuPy's terms.

        It checks the arguments, works out the grids, builds the tensor maps and allocates the
        workspace, and launches nothing. `report()` describes the launches without any arguments.
        """
        self._require_kernels("CuPy launches")
        key = self._key(self.entry_name if name is None else name)
        return raw_launches(self._lowered.programs[key], self._lowered.symbols[key], args)

    def _require_kernels(self, subject: str) -> None:
        if self.target.kind == "c":
            raise ArgumentError(f'{subject} GPU kernels; build for "cuda" or "cuda-sim"')

    def time_evaluator(
        self,
        func_name: str | None = None,
        dev: Device | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
    ) -> Callable[..., Timing]:
        """A function that takes the arguments, and times `repeat` batches of `number` calls.

        A batch grows until it lasts `min_repeat_ms`. Copying NumPy arrays is not timed.
        """
        function = self[func_name or self.entry_name]
        on_cpu = self.target.kind == "c"
        if dev is not None and (not isinstance(dev, Device) or (dev.kind == "cpu") != on_cpu):
            raise ArgumentError(f"this module runs on {self.device}, not {dev!r}")
        for label, count in (("number", number), ("repeat", repeat)):
            if not isinstance(count, int) or count < 1:
                raise ArgumentError(f"{label} is a positive integer, not {count!r}")
        if not isinstance(min_repeat_ms, int | float) or not 0 <= min_repeat_ms < math.inf:
            raise ArgumentError(f"min_repeat_ms is a number from 0, not {min_repeat_ms!r}")
        return lambda *args: function.time(args, number, repeat, min_repeat_ms)

    def report(self, *args: object) -> Report:
        """What each kernel takes of the hardware.

        With arguments, a cuda-sim module also runs, and counts bank conflicts and wasted sectors.
        """
        self._require_kernels("a report describes")
        profile = self._profile(args) if args else {}
        log = self._binary.log if self._compiled or has_nvrtc() else ""
        return make_report(self._lowered, log, profile)

    def _profile(self, args: tuple[object, ...]) -> Profile:
        function = self[self.entry_name]
        if not isinstance(function, HostFunction):
            raise ArgumentError(
                "only the simulator counts memory accesses; call report() without arguments, "
                'or build with target="cuda-sim"'
            )
        with function.launches(args, copy_all=True) as launches:
            return {launch.entry: self._simulation.run(launch, profile=True) for launch in launches}

    def __repr__(self) -> str:
        return f"<Module {', '.join(self._functions)} for {self.target}>"


def with_only(mod: Module, name: str) -> Module:
    """A module of that one function, from the same compiled code."""
    key, whole = mod._key(name), mod._lowered
    lowered = replace(whole, programs={key: whole.programs[key]}, symbols={key: whole.symbols[key]})
    return Module(lowered, line_info=mod._line_info, binary=mod._compiled)


def decode_module(data: bytes) -> Module:
    """Pickles name this function, so it must not move."""
    lowered, aliases, line_info, binary = decode(data)
    return Module(lowered, aliases=aliases, line_info=line_info, binary=binary)


def load(path: str | os.PathLike[str]) -> Module:
    """The module that `Module.export` wrote. Its code will run, so load only what you would import.

    A GPU's code needs only the driver. For "c" and "cuda-sim", the source is compiled here.
    """
    return read_module(path, decode_module)
