"""Compiled kernels, and their runs. Each run is a process of its own, so none can harm Python."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal

from looptir.ir.errors import SimulationError
from looptir.target.launch import Launch
from looptir.target.simulator import build
from looptir.target.simulator.plan import GlobalMemory, global_buffers, write_plan
from looptir.target.simulator.validate import Signature, read_signatures, validate
from looptir.target.source import Source

# The engine leaves these placeholders in a fault's text, since only Python has the source.
_PLACEHOLDER = re.compile(r"\{(line|code|array):(\d+)(?::(\d+))?\}")


@dataclass(frozen=True, slots=True)
class MemoryCounts:
    """One buffer's traffic. A request is one warp's load or store instruction.

    A transaction is a wavefront in shared memory and a 32-byte sector in global memory. The ideal
    is what the same requests would take with no bank conflict, or fully coalesced.
    """

    space: Literal["global", "shared"]
    load_requests: int = 0
    load_transactions: int = 0
    ideal_load_transactions: int = 0
    store_requests: int = 0
    store_transactions: int = 0
    ideal_store_transactions: int = 0

    @property
    def excess_loads(self) -> int:
        """Bank conflicts in shared memory; sectors wasted in global memory."""
        return self.load_transactions - self.ideal_load_transactions

    @property
    def excess_stores(self) -> int:
        return self.store_transactions - self.ideal_store_transactions

    def __add__(self, other: MemoryCounts) -> MemoryCounts:
        pairs = zip(astuple(self)[1:], astuple(other)[1:], strict=True)
        return MemoryCounts(self.space, *(mine + theirs for mine, theirs in pairs))


def compile_simulation(source: Source) -> Simulation:
    """Compile every kernel of `source` for the simulator."""
    signatures = read_signatures(source.kernels)
    unit = build.translation_unit(source, signatures)
    build.engine_program()
    build.kernel_library(unit)
    return Simulation(source, signatures, unit)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Simulation:
    source: Source
    _signatures: Mapping[str, Signature]
    _unit: str

    def prepare(self, launch: Launch) -> Callable[[], object]:
        return lambda: self.run(launch)

    def run(self, launch: Launch, profile: bool = False) -> dict[str, MemoryCounts]:
        """Run a kernel on host addresses. After a fault, none of its writes take effect.

        With `profile`, the result has every buffer's counts by name; otherwise it is empty.
        """
        signature = self._signatures.get(launch.entry)
        if signature is None:
            known = ", ".join(self._signatures)
            raise SimulationError(f"there is no kernel {launch.entry}; the source has {known}")
        validate(launch, signature)
        library = build.kernel_library(self._unit)  # Asked for again in case it was evicted.
        try:
            with tempfile.TemporaryFile() as file:
                memory = GlobalMemory(global_buffers(launch), file.fileno())
                plan = write_plan(launch, signature, memory, profile)
                output = _run_engine(library, launch.entry, plan, memory.file)
                for number, pointer in enumerate(memory.pointers):
                    if pointer.is_error_word:
                        memory.copy_out(number, 0, pointer.size)
                if output.startswith("fault "):
                    fault = output.removeprefix("fault ")
                    raise SimulationError(_explain(fault, launch.entry, self.source.text, library))
                return _collect(output, launch, memory)
        except OSError as error:
            raise SimulationError(f"cannot simulate {launch.entry}: {error}") from error


def _run_engine(library: Path, kernel: str, plan: str, file: int) -> str:
    # `run` kills the engine if an exception such as KeyboardInterrupt ends the wait.
    result = subprocess.run(
        [build.engine_program(), library, build.entry_symbol(kernel)],
        input=plan,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        pass_fds=[file],
        check=False,
    )
    if result.returncode:
        cause = result.stderr.strip() or "it may have run out of memory"
        raise SimulationError(
            f"the simulation of {kernel} ended with status {result.returncode}: {cause}"
        )
    print(result.stderr, end="")  # what the kernel printed
    return result.stdout


def _collect(output: str, launch: Launch, memory: GlobalMemory) -> dict[str, MemoryCounts]:
    names = [pointer.name for pointer in memory.pointers] + [place.name for place in launch.shared]
    counts: dict[str, MemoryCounts] = {}
    for line in output.splitlines():
        kind, *words = line.split()
        buffer, *numbers = map(int, words)
        if kind == "wrote":
            memory.copy_out(buffer, *numbers)
            continue
        new = MemoryCounts("global" if buffer < len(memory.pointers) else "shared", *numbers)
        name = names[buffer]
        counts[name] = counts[name] + new if name in counts else new
    return counts


def _explain(fault: str, kernel: str, text: str, library: Path) -> str:
    """The engine's account of a fault, with the lines of source that it concerns."""
    lines = text.split("\n")
    quoted: set[int] = set()

    def resolve(placeholder: re.Match[str]) -> str:
        kind, value = placeholder[1], int(placeholder[2])
        number = _line_of_code(library, value) if kind == "code" else value
        if number is None or not 1 <= number <= len(lines):
            return "an unknown line (addr2line, from binutils, could not find it)"
        quoted.add(number)
        if kind == "array":
            return _indexed_array(lines[number - 1], int(placeholder[3]))
        return f"line {number}"

    kind, _, account = _PLACEHOLDER.sub(resolve, fault.strip()).partition(": ")
    quotes = "".join(f"\n{number:6} | {lines[number - 1].strip()}" for number in sorted(quoted))
    return f"{kind} in kernel {kernel}: {account}{quotes}"


def _line_of_code(library: Path, offset: int) -> int | None:
    """The outermost line of those that were inlined into each other at this instruction."""
    command = ["addr2line", "--inlines", "--exe", str(library), hex(offset)]
    try:
        frames = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except OSError:
        return None
    numbers = re.findall(rf"{re.escape(build.SOURCE_NAME)}:(\d+)", frames)
    return int(numbers[-1]) if numbers else None


def _indexed_array(line: str, column: int) -> str:
    """The array whose subscript a compiler points at: GCC at its `]`, clang at its name."""
    if name := re.match(r"(\w+)\[", line[column - 1 :]):
        return name[1]
    opened: list[int] = []
    for position, character in enumerate(line[: column - 1]):
        if character == "[":
            opened.append(position)
        elif character == "]" and opened:
            opened.pop()
    name = re.search(r"\w+$", line[: opened[-1]]) if opened else None
    return name[0] if name else "local"
