"""Closing a kernel into a kernel, and the kernels into a program with its launch plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looptir.intrin.ptx.sync import GRID_DEPENDENCY_LAUNCH, GRID_DEPENDENCY_WAIT, WARP_UNIFORM
from looptir.ir import make
from looptir.ir.analysis.access import Site, accesses, by_buffer, size_variables
from looptir.ir.analysis.coverage import is_overwritten
from looptir.ir.arith import Ranges
from looptir.ir.dtype import INT32, INT64
from looptir.ir.expr import Address, Buffer, Call, Const, Expr, Load, Var
from looptir.ir.function import IN_PLACE, PrimFunc
from looptir.ir.lowered.kernel import Argument, Assumption, Kernel, Needs, Program, SharedBuffer
from looptir.ir.stmt import Declare, For, Invoke, Let, Stmt, Store, seq
from looptir.ir.visit import buffers_written, loads, own_exprs, variables, variables_in, walk
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.memory.flatten import flat_buffer
from looptir.lowering.threads import WARP
from looptir.lowering.walks import buffers_in
from looptir.lowering.widths import with_exact_plan

_GRID_LIMITS = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}
_THREAD_INDICES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


def _index(name: str) -> Expr:
    return Call(name, (), INT32)


def close_kernel(kernel: KernelIR) -> Kernel:
    waits = [Invoke(GRID_DEPENDENCY_WAIT), Invoke(GRID_DEPENDENCY_LAUNCH)]
    body = seq([kernel.setup, *(waits if kernel.dependent_launch else ()), kernel.body])
    body = _with_block_indices(kernel, _with_thread_indices(kernel, body))
    bound = {node.var for node in walk(body) if isinstance(node, For | Let)}
    handles = {tensor_map.var for tensor_map in kernel.tensor_maps}
    scalars = sorted(variables_in(body) - bound - handles, key=lambda var: var.name)
    order = [kernel.needs.flat.get(param) for param in kernel.func.buffers]
    arrays = [buffer for buffer in buffers_in(body) if buffer.scope == "global"]
    arrays.sort(key=lambda buffer: order.index(buffer) if buffer in order else len(order))
    error_word = kernel.needs.flat.get(kernel.needs.error_word)
    shared = (
        SharedBuffer(buffer, offset, (make.constant_of(buffer.shape[0]) or 0) * buffer.dtype.bytes)
        for buffer, offset in sorted(kernel.offsets.items(), key=lambda place: place[1])
    )
    return Kernel(
        kernel.name,
        (*kernel.tensor_maps, *arrays, *scalars),
        kernel.written.union(b for b in arrays if b is error_word),
        body,
        _grid(kernel),
        _block(kernel),
        kernel.cluster.size if kernel.cluster else 1,
        tuple(shared),
        kernel.min_blocks_per_sm,
        kernel.dependent_launch,
        kernel.repeats,
    )


def _is_flat(kernel: KernelIR) -> bool:
    """Whether the thread block is launched along x alone."""
    threads = kernel.threads
    return bool(threads.producers) or any(a.name not in _THREAD_INDICES for a in threads.axes)


def _block(kernel: KernelIR) -> tuple[int, int, int]:
    threads = kernel.threads
    if _is_flat(kernel):
        return threads.count + threads.producers, 1, 1
    sizes = {axis.name: axis.size for axis in threads.axes}
    x, y, z = (sizes.get(name, 1) for name in _THREAD_INDICES)
    return x, y, z


def _with_thread_indices(kernel: KernelIR, body: Stmt) -> Stmt:
    threads, used = kernel.threads, variables_in(body)
    below = threads.count
    for axis in reversed(threads.axes):
        below //= axis.size
        if axis.var not in used:
            continue
        if not _is_flat(kernel):
            body = Let(axis.var, _index(axis.name), body)
            continue
        value = _index("threadIdx.x")
        value = make.binary("truncdiv", value, below) if below > 1 else value
        if axis is not threads.axes[-1]:
            value = make.binary("truncmod", value, axis.size)
        if below % WARP == 0:
            body = _uniform(axis.var, value, (threads.count + threads.producers) // below, body)
        else:
            body = Let(axis.var, value, body)
    return body


def _uniform(var: Var, value: Expr, count: int, body: Stmt) -> Stmt:
    """Told that a warp agrees on a value, the compiler keeps what follows from it off the lanes."""
    held = Buffer(f"{var.name}_of_warp", (), INT32, "local")
    share = Invoke(WARP_UNIFORM, (Address(held, ()),))
    # The mask changes nothing, and shows the printer that sums of the value cannot overflow.
    bounded = make.binary("&", Load(held, ()), (1 << count.bit_length()) - 1)
    return Declare(held, seq([Store(held, (), value), share, Let(var, bounded, body)]))


def _with_block_indices(kernel: KernelIR, body: Stmt) -> Stmt:
    drawn = {node.var for node in walk(body) if isinstance(node, Let)}  # as a scan's tile is
    used = variables_in(body) - drawn
    for axis in reversed(kernel.grid):
        value = _index("blockIdx.x" if axis.name == "cluster.x" else axis.name)
        if kernel.cluster and axis.name.endswith(".x"):
            is_rank = axis.name == "cluster.x"
            value = make.binary("truncmod" if is_rank else "truncdiv", value, kernel.cluster.size)
        if axis.var in used:
            body = Let(axis.var, Const(0) if axis.extent == 1 else value, body)
    return body


def _grid(kernel: KernelIR) -> tuple[Expr, Expr, Expr]:
    extents = {axis.name: make.cast(INT64, axis.extent) for axis in kernel.grid}
    sizes = [extents.get(name, Const(1, INT64)) for name in _GRID_LIMITS]
    sizes[0] = make.mul(sizes[0], extents.get("cluster.x", 1))
    for size, (name, limit) in zip(sizes, _GRID_LIMITS.items(), strict=True):
        if not variables(size).isdisjoint(dict(kernel.repeats)):
            continue  # Each launch is checked as it is planned.
        if not isinstance(size, Const):
            reason = f"a grid has at most {limit:,} thread blocks along {name}"
            kernel.needs.assumptions[make.binary("<=", size, limit)] = reason
        elif int(size) > limit:
            why = (
                f"the grid has {int(size):,} thread blocks along {name}, and the limit is {limit:,}"
            )
            raise kernel.error(None, why, 'fuse the loops and bind them to "blockIdx.x"')
    return sizes[0], sizes[1], sizes[2]


def _loaded_first(body: Stmt) -> set[Buffer]:
    """The buffers that are loaded ahead of any store to them, in the order of the text."""
    loaded: set[Buffer] = set()
    stored: set[Buffer] = set()
    for node in walk(body):
        loaded |= {load.buffer for load in loads(*own_exprs(node))} - stored
        if isinstance(node, Store):
            stored.add(node.buffer)
    return loaded


def close_program(func: PrimFunc, kernels: Sequence[Kernel], needs: Needs) -> Program:
    written = buffers_written(func.body)
    named = dict(func.attrs).get(IN_PLACE)
    kept = (x for x in func.buffers if isinstance(named, tuple) and x.name in named)
    updated = _loaded_first(func.body).union(kept).intersection(written)
    ranges = Ranges(sizes=size_variables(func))

    def argument(param: Buffer | Var) -> Argument:
        if isinstance(param, Var):
            return Argument(param.name, param.dtype, param)
        flat = needs.flat.get(param) or flat_buffer(param, ranges)
        alignment = max(needs.alignment.get(param, 1), param.dtype.bytes)
        layout = (param.shape, param.strides, alignment)
        uses = (param in written, param in updated)
        return Argument(param.name, param.dtype, flat, *layout, *uses, facts=param.facts)

    assumptions = func.reasons | needs.assumptions
    given = (*func.params, needs.error_word)
    program = Program(
        func.name,
        tuple(map(argument, func.params)),
        tuple(kernels),
        tuple(flat for buffer, flat in needs.flat.items() if buffer not in given),
        tuple(Assumption(condition, reason) for condition, reason in assumptions.items()),
        needs.flat.get(needs.error_word),
        tuple(needs.checks),
        tuple(needs.unordered),
    )
    return with_exact_plan(program, ranges)


def with_overwritten(program: Program, func: PrimFunc) -> Program:
    """Marks the outputs that a caller need not initialise."""
    found = by_buffer(accesses(func.body, Site.of(func)))
    arguments = (
        replace(argument, overwritten=is_overwritten(func, found[param]))
        if isinstance(param, Buffer) and argument.written and not argument.updated
        else argument
        for param, argument in zip(func.params, program.arguments, strict=True)
    )
    return replace(program, arguments=tuple(arguments))
