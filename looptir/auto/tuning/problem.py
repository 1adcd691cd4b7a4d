"""What is being tuned, as data that can travel to another machine, and its arguments."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from looptir.ir import visit
from looptir.ir.analysis.access import Site, accesses, sites
from looptir.ir.dtype import BOOL, Number
from looptir.ir.errors import ArgumentError
from looptir.ir.expr import Buffer, Cast, Expr, Var
from looptir.ir.function import PrimFunc
from looptir.ir.scalar import evaluate
from looptir.ir.stmt import For
from looptir.runtime.views import HostArray, allocate, dense_strides
from looptir.target import Target
from looptir.target.cuda_driver import require_gpu

Values = Mapping[str, Any]  # by name: numbers for sizes and scalars, and arrays
Arguments = list[HostArray | Number]

# Larger arrays repeat this many random values. It is prime, so that no row matches another.
_PERIOD = 1_000_003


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


def bind_variables(func: PrimFunc, values: Values) -> dict[Var, Number]:
    """The value of each size and scalar. Strides that are not given are left out."""
    sizes = visit.variables(*(size for buffer in func.buffers for size in buffer.shape))
    strides = visit.variables(*(step for buffer in func.buffers for step in buffer.strides or ()))
    scalars = {param for param in func.params if isinstance(param, Var)}
    variables = sorted(sizes | strides | scalars, key=lambda var: var.name)
    names = {var.name for var in variables} | {buffer.name for buffer in func.buffers}
    for name in values.keys() - names:
        raise ArgumentError(f"{func.name} has no {name!r}; it has {', '.join(sorted(names))}")
    bound: dict[Var, Number] = {}
    for buffer in (buffer for buffer in func.buffers if buffer.name in values):
        pairs = zip(buffer.shape, np.shape(values[buffer.name]), strict=False)
        bound |= {size: actual for size, actual in pairs if isinstance(size, Var)}
    for var in variables:
        if var.name in values:
            bound[var] = _number(var, values[var.name], is_size=var in sizes)
        elif var not in bound and var.dtype.is_float:
            bound[var] = 0.75
        elif var not in bound and (var in sizes or var in scalars):
            raise ArgumentError(
                f"{func.name} needs a value for {var.name}: pass values={{{var.name!r}: 1024}}, "
                f"or on the command line --set {var.name}=1024"
            )
    return bound


def require_lengths(func: PrimFunc, values: Values) -> None:
    """On random lengths, a trial would be timed and checked on work that no call does."""
    for loop, site in sites(func.body, Site.of(func)):
        if not isinstance(loop, For):
            continue
        for load in visit.loads(site.resolve(loop.extent)):
            if load.buffer in func.params and load.buffer.name not in values:
                raise ArgumentError(
                    f"{load.buffer.name} decides how long loop {loop.var.name} is, so it cannot be "
                    f"random: pass values={{{load.buffer.name!r}: array}}"
                )


def _number(var: Var, value: object, is_size: bool) -> Number:
    number = value.item() if isinstance(value, np.generic) else value
    if isinstance(number, int | float) and var.dtype.is_float:
        return number
    least = 0 if is_size else var.dtype.lowest
    if isinstance(number, int) and least <= number <= var.dtype.highest:
        return number
    role = "size" if is_size else "number"
    raise ArgumentError(f"{var.name} is a {role} that fits {var.dtype}, not {value!r}")


def make_arguments(func: PrimFunc, values: Values, seed: int = 0) -> Arguments:
    """Random arrays, but for those in `values`. Outputs are random too, so a missed write shows."""
    bound = bind_variables(func, values)
    rng = np.random.default_rng(seed)
    limits = _index_limits(func, bound)
    arguments: Arguments = []
    for param in func.params:
        if isinstance(param, Var):
            arguments.append(bound[param])
            continue
        array = _empty(param, bound)
        if param.name not in values and param.facts:
            array[...] = _as_promised(param, array.shape, limits.get(param), rng)
        elif param.name not in values:
            pool = _random(param, min(array.size, _PERIOD), limits.get(param), rng)
            array[...] = np.resize(pool.astype(array.dtype), array.shape)
        elif np.shape(values[param.name]) == array.shape:
            array[...] = values[param.name]
        else:
            found = np.shape(values[param.name])
            raise ArgumentError(f"{param.name} must have shape {array.shape}, not {found}")
        arguments.append(array)
    return arguments


def copied(arguments: Arguments) -> Arguments:
    """Copies with the same strides."""
    copies = list(arguments)
    for position, array in enumerate(arguments):
        if isinstance(array, np.ndarray):
            strides = [stride // array.itemsize for stride in array.strides]
            copies[position] = copy = allocate(array.shape, array.dtype, strides)
            copy[...] = array
    return copies


def written_positions(func: PrimFunc) -> list[int]:
    written = visit.buffers_written(func.body)
    return [position for position, param in enumerate(func.params) if param in written]


def _empty(buffer: Buffer, bound: dict[Var, Number]) -> HostArray:
    shape = tuple(int(evaluate(size, bound)) for size in buffer.shape)
    strides = list(dense_strides(shape))
    for axis, stride in enumerate(buffer.strides or ()):
        for var in visit.variables(stride):
            bound.setdefault(var, strides[axis])
        strides[axis] = int(evaluate(stride, bound))
    try:
        return allocate(shape, buffer.dtype.to_numpy(), strides)
    except (MemoryError, ValueError, OverflowError):
        raise ArgumentError(f"there is no memory for {buffer.name}, of shape {shape}") from None


def _random(buffer: Buffer, count: int, limit: int | None, rng: np.random.Generator) -> HostArray:
    dtype = buffer.dtype
    if limit is not None:
        return rng.integers(0, max(min(limit, int(dtype.highest)), 1), count)
    if dtype.is_float:
        return rng.standard_normal(count, np.float32)
    if dtype == BOOL or dtype.kind == "uint":  # All the bits, as these often pack smaller values.
        return rng.integers(0, int(dtype.highest), count, np.uint64, endpoint=True)
    return rng.integers(-100, 100, count, endpoint=True)


def _as_promised(
    buffer: Buffer, shape: tuple[int, ...], limit: int | None, rng: np.random.Generator
) -> HostArray:
    size = math.prod(shape)
    if buffer.facts == ("sorted",) or not size:
        return np.sort(_random(buffer, size, limit, rng).reshape(shape))
    count = size if "distinct" in buffer.facts else shape[-1]
    choices = min(count if limit is None else limit, int(buffer.dtype.highest) + 1)
    if choices < count:
        raise ArgumentError(
            f"{buffer.name} must be distinct, and no such indices are known to be in range: "
            f"pass values={{{buffer.name!r}: array}}"
        )
    drawn = np.reshape([rng.choice(choices, count, False) for _ in range(size // count)], shape)
    return np.sort(drawn) if "sorted" in buffer.facts else drawn


def _index_limits(func: PrimFunc, bound: Mapping[Var, Number]) -> dict[Buffer, int]:
    """For each array that others are indexed by, the number that its elements must stay below."""
    limits: dict[Buffer, int] = {}
    for access in accesses(func.body, Site.of(func)):
        for index, size in zip(access.exprs, access.buffer.shape, strict=True):
            for load in visit.loads(index):
                is_direct = _uncast(index) is load and visit.variables(size) <= bound.keys()
                limit = int(evaluate(size, bound)) if is_direct else 1
                limits[load.buffer] = int(min(limit, limits.get(load.buffer, math.inf)))
    return limits


def _uncast(expr: Expr) -> Expr:
    return expr.value if isinstance(expr, Cast) else expr
