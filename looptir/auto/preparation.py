"""Before the rules: make each nest an operator, and inline what is cheaper to compute again."""

from __future__ import annotations

from looptir.auto.patterns.contraction import is_padding, moved_load, read_contraction
from looptir.auto.patterns.operator import (
    Operator,
    as_operator,
    blocks_in,
    elements,
    leading_loops,
    operations,
)
from looptir.auto.rules.gemm.grouped import pad_ragged_gemms
from looptir.auto.rules.scan import with_scans
from looptir.auto.state import State, accepted
from looptir.ir import make, visit
from looptir.ir.analysis.gemm import factors_of, is_gemm_update, unwidened
from looptir.ir.errors import ScheduleError
from looptir.ir.expr import Binary, Buffer, Expr, Load, Var
from looptir.ir.index_map import IndexMap
from looptir.ir.stmt import Block, Stmt, is_marked, statements
from looptir.schedule.analysis.locate import position_of, top_blocks
from looptir.schedule.analysis.scatters import plain_scatters

# In simple operations for each element: what a round trip through memory costs.
_ROUND_TRIP = {"gpu": 24, "cpu": 8}
_LARGEST_EXPRESSION = 300  # nodes; `x * x` doubles them with each block of a chain


def prepared(state: State) -> tuple[State, list[str]]:
    """Also returns the names of the operators that it inlined."""
    plain, inlined = _prepared(state, part_updates=False)
    # A loop that both stores and sums is the faster for it, unless it hides a chain.
    has_gemm = any(map(is_gemm_update, visit.walk(plain.sch.func.body)))
    if has_gemm and len(plain.open_operators()) < len(plain.nests()):
        parted = _prepared(state, part_updates=True)
        if _count_chains(parted[0]) > _count_chains(plain):
            return parted
    return plain, inlined


def _count_chains(state: State) -> int:
    return sum(state.chain(op) is not None for op in state.open_operators())


def _prepared(state: State, part_updates: bool) -> tuple[State, list[str]]:
    trial = state.fork()
    if any(map(plain_scatters, statements(state.sch.func.body.body))):
        trial.sch.infer_blocks(part_updates=part_updates, scatters=True)
    elif part_updates:
        trial.sch.infer_blocks(part_updates=True)
    else:
        trial.sch.infer_blocks()
    # The trace gets no step that does nothing.
    state = state.fork() if trial.sch.func is state.sch.func else trial
    for nest in state.nests():
        _restore_plain_loops(state, nest)
    state = with_scans(state)
    pad_ragged_gemms(state)  # after the scans, which would search its tables in vain
    _move_passed_buffers_to_global(state)
    for op in state.open_operators():
        if op.block.init is None and read_contraction(op):
            state = _with_own_accumulator(state, op)
    state = _without_updates_in_place(state)
    inlined = _inline_cheap_operators(state)
    _split_grouped_axes(state)
    _drop_unit_axes(state)
    return state, inlined


def _drop_unit_axes(state: State) -> None:
    """An axis of one value may or may not appear in an index, which hides that accesses match."""
    for op in state.open_operators():
        # A GEMM's own rules keep track of its spatial axes, and may want a single row.
        droppable = op.reduced if read_contraction(op) else tuple(op.extents)
        units = [axis for axis in droppable if op.extents[axis] == 1]
        if op.block.init is not None and set(op.reduced) <= set(units):
            units = [axis for axis in units if axis not in op.reduced]
        kept = [position for position, axis in enumerate(op.extents) if axis not in units]
        if units and kept:
            accepted(_keep_axes, state, op.block, kept)


def _split_grouped_axes(state: State) -> None:
    """An axis that one factor sees only as `axis // n` is a batch of `n` rows or columns.

    So are the filters of a grouped convolution, and heads that share their keys.
    """
    for op in state.open_operators():
        factors = factors_of(op.block) or ()
        shared = [a for a in op.spatial if all(a in op.axes_of(x) for x in factors)]
        divisors = {a: n for a in shared for x in factors if (n := _only_divisor(op, x, a))}
        if divisors:
            inputs = {axis: Var(axis.name, axis.dtype) for axis in op.extents}
            outputs: list[Expr] = []
            for axis, var in inputs.items():
                n = divisors.get(axis)
                outputs += (make.floordiv(var, n), make.floormod(var, n)) if n else (var,)
            index_map = IndexMap(tuple(inputs.values()), tuple(outputs))
            accepted(state.sch.transform_block_layout, state.handle(op.block), index_map)


def _only_divisor(op: Operator, factor: Expr, axis: Var) -> int | None:
    nodes = list(visit.walk_expr(factor))
    divisions = [n.b for n in nodes if isinstance(n, Binary) and n.op == "//" and n.a is axis]
    if len(set(divisions)) != 1 or len(divisions) != sum(node is axis for node in nodes):
        return None
    divisor = make.constant_of(divisions[0]) or 1
    divides = op.is_constant([axis]) and divisor > 1 and op.size([axis]) % divisor == 0
    return divisor if divides else None


def _keep_axes(state: State, block: Block, kept: list[int]) -> None:
    inputs = tuple(Var(axis.var.name) for axis in block.axes)
    index_map = IndexMap(inputs, tuple(inputs[position] for position in kept))
    state.sch.transform_block_layout(state.handle(block), index_map)


def _restore_plain_loops(state: State, nest: Stmt) -> None:
    """Splits and fuses of plain loops would only stand in the way of the rules' own."""
    loops, block = leading_loops(nest)
    if not isinstance(block, Block) or any(map(is_marked, loops)) or as_operator(nest):
        return
    if block.axes and not visit.children(block.body):
        accepted(_keep_axes, state, block, list(range(len(block.axes))))


def _move_passed_buffers_to_global(state: State) -> None:
    """Only global memory outlives a kernel."""
    for buffer in state.sch.func.body.allocs:
        users = {id(nest) for nest in (*state.readers(buffer), *state.writers(buffer))}
        if buffer.scope != "global" and len(users) > 1 and state.writers(buffer):
            blocks = blocks_in(state.writers(buffer)[0])
            writer = next(block for block in blocks if buffer in visit.block_writes(block))
            index = visit.block_writes(writer).index(buffer)
            if buffer.layout is not None:  # It may suit only its old scope.
                accepted(state.sch.set_layout, state.handle(writer), ("write", index), None)
            accepted(state.sch.set_scope, state.handle(writer), index, "global")


def _with_own_accumulator(state: State, op: Operator) -> State:
    """`C += A * B` with no init becomes a GEMM from zero, and an epilogue that adds it to C."""
    trial = state.fork()
    try:
        first = trial.loops(op, [*op.spatial, *op.reduced])[len(op.spatial)]
        gemm = trial.adopt(trial.sch.rfactor(trial.sch.split(first, [1, None])[0], 0))
        for handle in (gemm, trial.handle(op.block)):
            block = trial.node(handle)
            _keep_axes(trial, block, [n for n, axis in enumerate(block.axes) if axis.extent != 1])
    except ScheduleError:
        return state
    return trial


def _without_updates_in_place(state: State) -> State:
    """A chain whose stages overwrite their input shows only once each value has its own buffer."""
    updates = [
        op
        for op in state.open_operators()
        if op.is_map and op.element in visit.loads(op.store.value)
    ]
    if not updates or not any(map(read_contraction, state.open_operators())):
        return state
    trial = state.fork()
    for op in updates:
        readers: list[Block] = []
        for nest in trial.nests()[: position_of(trial.nests(), trial.nest_of(op.block))]:
            if op.output in visit.buffers_written(nest):
                readers.clear()
            else:
                readers += (x for x in top_blocks(nest) if op.output in visit.buffers_read(x))
        block = trial.handle(op.block)
        others = [trial.handle(reader) for reader in readers]
        accepted(trial.sch.recompute, block, trial.read_index(block, op.output), others)
    return trial if _count_chains(trial) else state


def _inline_cheap_operators(state: State) -> list[str]:
    """From the last operator back, so that each is weighed against its final readers."""
    after_gemm, after_reduction = _downstream(state)
    inlined, padded = [], set()
    for op in reversed(state.open_operators()):
        if not op.is_map or state.is_parameter(op.output):
            continue
        readers = [state.open_operator(nest) for nest in state.readers(op.output)]
        known = [reader for reader in readers if reader is not None]
        if not known or len(known) < len(readers):
            continue
        moves = moved_load(unwidened(op.store.value)) is not None
        if moves and is_padding(op, known):
            padded.add(op.output)
            continue
        # What is inlined into padding is computed again for every tap.
        if not moves and any(reader.output in padded for reader in known):
            continue
        pays = _pays(state, op, known, op.output in after_gemm, after_reduction)
        if pays and accepted(state.sch.compute_inline, state.handle(op.block)):
            inlined.append(op.name)
    return inlined[::-1]


def _downstream(state: State) -> tuple[set[Buffer], set[Buffer]]:
    """What could be computed at the end of a GEMM's kernel, and of any reduction's."""
    after_gemm: set[Buffer] = set()
    after_reduction: set[Buffer] = set()
    for op in filter(None, map(as_operator, state.nests())):
        sources = {load.buffer for load in op.loads}
        whole = {buffer for buffer in sources if elements(buffer) >= elements(op.output)}
        if read_contraction(op) or (op.is_map and whole & after_gemm):
            after_gemm.add(op.output)
        if not op.is_map or sources & after_reduction:
            after_reduction.update(element.buffer for element in op.elements)
    return after_gemm, after_reduction


def _pays(
    state: State,
    op: Operator,
    readers: list[Operator],
    is_epilogue: bool,
    after_reduction: set[Buffer],
) -> bool:
    value, buffer = op.store.value, op.output
    if any(_nodes_after(reader, op) > _LARGEST_EXPRESSION for reader in readers):
        return False
    if moved_load(unwidened(value)) is not None:
        return True
    if any(map(read_contraction, readers)):
        # The GEMM's rule can store it again, in the layout that its loads want, unless windows
        # overlap. But the kernel before would store it for nothing.
        reader, *others = readers
        return not others and buffer not in after_reduction and _reach(reader, buffer) <= 1
    if is_epilogue:
        if any(visit.loads(*x.indices) for x in readers[0].loads if x.buffer is buffer):
            return False  # A gather is no epilogue, so the wide sums would go to memory.
        return len(readers) == 1 and readers[0].is_map and _repeats(readers[0], buffer) <= 1
    again = sum(_repeats(reader, buffer) for reader in readers) - 1
    return again * operations(value) <= _ROUND_TRIP["gpu" if state.target.limits else "cpu"]


def _nodes_after(reader: Operator, op: Operator) -> int:
    nodes = list(visit.walk_expr(reader.store.value))
    uses = sum(isinstance(node, Load) and node.buffer is op.output for node in nodes)
    return len(nodes) + uses * len(list(visit.walk_expr(op.store.value)))


def _reach(reader: Operator, buffer: Buffer) -> float:
    """How many values of the reader's axes lead to each element."""
    own = (load for load in reader.loads if load.buffer is buffer)
    return sum(reader.size(reader.axes_of(load)) for load in own) / elements(buffer)


def _repeats(reader: Operator, buffer: Buffer) -> float:
    """How often the reader would compute each element."""
    total = 0.0
    for load in (load for load in reader.loads if load.buffer is buffer):
        axes = [*reader.spatial, *reader.reduced]
        # The compiler hoists a value out of the inner loops that it does not depend on.
        while axes and axes[-1] not in reader.axes_of(load):
            axes.pop()
        total += reader.size(axes) / elements(buffer)
    return total
