"""Removing the intermediate buffers that cost more to store than to compute again."""

from __future__ import annotations

from looptir.auto.products.analysis import moved_load, read_contraction
from looptir.auto.stages import Stage, as_stage, elements
from looptir.auto.work import Work, accepted
from looptir.ir import visit
from looptir.ir.analysis.products import unwidened
from looptir.ir.expr import Binary, Buffer, Call, Expr, Load, Select

# In simple operations for each element: what a round trip through memory costs, and a function
# such as `exp`.
_ROUND_TRIP = {"gpu": 24, "cpu": 8}
_FUNCTION = 30
_LARGEST_EXPRESSION = 300  # nodes; `x * x` doubles them with each block of a chain
_CHEAP_CALLS = ("neg", "not", "abs", "~", "reinterpret", "fma", "floor", "ceil", "trunc", "round")


def inline_cheap_stages(work: Work) -> list[str]:
    """From the last stage back, so that each is weighed against its final readers."""
    after_product, after_reduction = _downstream(work)
    inlined, borders = [], set()
    for stage in reversed(work.open_stages()):
        if not stage.is_map or work.is_parameter(stage.output):
            continue
        readers = [work.open_stage(nest) for nest in work.readers(stage.output)]
        known = [reader for reader in readers if reader is not None]
        if not known or len(known) < len(readers):
            continue
        moves = moved_load(unwidened(stage.store.value)) is not None
        if moves and is_border(stage, known):
            borders.add(stage.output)
            continue
        # What is inlined into a border is computed again for every tap.
        if not moves and any(reader.output in borders for reader in known):
            continue
        pays = _pays(work, stage, known, stage.output in after_product, after_reduction)
        if pays and accepted(work.sch.compute_inline, work.handle(stage.block)):
            inlined.append(stage.name)
    return inlined[::-1]


def is_border(stage: Stage, readers: list[Stage]) -> bool:
    """Zeros around what a window slides over. The rules take them in, each at its own place."""
    value = stage.store.value
    if len(readers) != 1 or not isinstance(value, Select) or moved_load(value) is None:
        return False
    return any(x.buffer is stage.output and readers[0].is_window(x) for x in readers[0].loads)


def _downstream(work: Work) -> tuple[set[Buffer], set[Buffer]]:
    """What could be computed at the end of a product's kernel, and of any reduction's."""
    after_product: set[Buffer] = set()
    after_reduction: set[Buffer] = set()
    for stage in filter(None, map(as_stage, work.nests())):
        sources = {load.buffer for load in stage.loads}
        whole = {buffer for buffer in sources if elements(buffer) >= elements(stage.output)}
        if read_contraction(stage) or (stage.is_map and whole & after_product):
            after_product.add(stage.output)
        if not stage.is_map or sources & after_reduction:
            after_reduction.add(stage.output)
    return after_product, after_reduction


def _pays(
    work: Work, stage: Stage, readers: list[Stage], is_epilogue: bool, after_reduction: set[Buffer]
) -> bool:
    value, buffer = stage.store.value, stage.output
    if any(_nodes_after(reader, stage) > _LARGEST_EXPRESSION for reader in readers):
        return False
    if moved_load(unwidened(value)) is not None:
        return True
    if any(map(read_contraction, readers)):
        # The product's rule can store it again, in the layout that its loads want, unless windows
        # overlap. But the kernel before would store it for nothing.
        reader, *others = readers
        return not others and buffer not in after_reduction and _reach(reader, buffer) <= 1
    if is_epilogue:
        return len(readers) == 1 and readers[0].is_map and _repeats(readers[0], buffer) <= 1
    again = sum(_repeats(reader, buffer) for reader in readers) - 1
    return again * operations(value) <= _ROUND_TRIP["gpu" if work.target.limits else "cpu"]


def _nodes_after(reader: Stage, stage: Stage) -> int:
    nodes = list(visit.walk_expr(reader.store.value))
    uses = sum(isinstance(node, Load) and node.buffer is stage.output for node in nodes)
    return len(nodes) + uses * len(list(visit.walk_expr(stage.store.value)))


def _reach(reader: Stage, buffer: Buffer) -> float:
    """How many values of the reader's axes lead to each element."""
    own = (load for load in reader.loads if load.buffer is buffer)
    return sum(reader.size(reader.axes_of(load)) for load in own) / elements(buffer)


def _repeats(reader: Stage, buffer: Buffer) -> float:
    """How often the reader would compute each element."""
    total = 0.0
    for load in (load for load in reader.loads if load.buffer is buffer):
        axes = [*reader.spatial, *reader.reduced]
        # The compiler hoists a value out of the inner loops that it does not depend on.
        while axes and axes[-1] not in reader.axes_of(load):
            axes.pop()
        total += reader.size(axes) / elements(buffer)
    return total


def operations(value: Expr) -> int:
    """Equal parts are computed once, and indices are nearly free."""
    seen: set[Expr] = set()
    waiting = [value]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += () if isinstance(node, Load) else visit.operands(node)
    return sum(map(_weight, seen))


def _weight(node: Expr) -> int:
    if isinstance(node, Call) and node.op not in _CHEAP_CALLS:
        return _FUNCTION
    if isinstance(node, Binary) and node.op == "/":
        return _FUNCTION // 4
    return int(bool(visit.operands(node)))
