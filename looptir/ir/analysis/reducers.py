"""Recognising reductions: updates by one operator, and reducers over tuples of values."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from looptir.ir import make
from looptir.ir.analysis.access import Access, Site
from looptir.ir.analysis.combiner import Combiner, assigned, changes, choosing, operands
from looptir.ir.analysis.combiner import identity as identity
from looptir.ir.analysis.dependence import agreement, init_comes_first, outer_loops
from looptir.ir.analysis.derive_combiner import Derived, derive
from looptir.ir.analysis.verdict import PROVED, Refuted, Unknown, Verdict, reworded
from looptir.ir.arith import Agreement, Ranges, Sum, normalize, substitute_sum
from looptir.ir.arith.normal import Atom, parts
from looptir.ir.dtype import FLOAT32, INT32, INT64, DType
from looptir.ir.expr import (
    TRUE,
    Binary,
    BinaryOp,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    Var,
)
from looptir.ir.memo import by_identity
from looptir.ir.stmt import NOTHING, AxisKind, Block, If, Let, Seq, Stmt, Store, statements
from looptir.ir.visit import (
    loads,
    rewrite_expr,
    substitute,
    substitute_expr,
    variables,
    walk,
    walk_expr,
    with_operands,
)
from looptir.ir.visit import operands as parts_of

_LARGEST_EXPRESSION = 4000  # nodes; a name that is used twice doubles those of its value
REDUCERS: tuple[BinaryOp, ...] = ("+", "*", "min", "max", "and", "or", "&", "|", "^")


@dataclass(frozen=True, slots=True)
class Update:
    """A store that means `element = element op operand`, for a commutative, associative `op`."""

    store: Store
    op: BinaryOp
    operand: Expr  # does not read the buffer

    @property
    def identity(self) -> Const:
        return identity(self.op, self.store.buffer.dtype)


def as_update(stmt: Stmt) -> Update | None:
    """`C[i] = C[i] + x` in any arrangement, such as `x + C[i] + y` or `C[i] - x`.

    `C[i] = select(c, C[i] + x, C[i])` has the operand `select(c, x, 0)`, which is as lazy.
    """
    if not isinstance(stmt, Store) or not isinstance(stmt.value, Binary | Select):
        return None
    found = _op_and_operand(stmt.value, Load(stmt.buffer, stmt.indices))
    if found is None or any(x.buffer is stmt.buffer for x in loads(found[1], *stmt.indices)):
        return None
    return Update(stmt, *found)


def _op_and_operand(value: Expr, element: Load) -> tuple[BinaryOp, Expr] | None:
    if isinstance(value, Select):
        sides = (value.if_true, value.if_false)
        found = {side: _op_and_operand(side, element) for side in sides if side != element}
        if None in found.values() or len(ops := {x[0] for x in found.values() if x}) != 1:
            return None
        op = ops.pop()
        terms = (x[1] if (x := found.get(side)) else identity(op, element.dtype) for side in sides)
        return op, make.select(value.condition, *terms)
    if not isinstance(value, Binary):
        return None
    op = "+" if value.op == "-" else value.op
    others = _other_operands(value, op, element) if op in REDUCERS else None
    return (op, functools.reduce(lambda a, b: make.binary(op, a, b), others)) if others else None


def _other_operands(expr: Expr, op: BinaryOp, element: Load) -> list[Expr] | None:
    """What a chain of `op` combines `element` with; None if `element` is not in the chain."""
    if expr == element:
        return []
    if not isinstance(expr, Binary):
        return None
    if expr.op == "-" and op == "+":
        left = _other_operands(expr.a, op, element)
        return None if left is None else [*left, make.negate(expr.b)]
    if expr.op != op:
        return None
    if (left := _other_operands(expr.a, op, element)) is not None:
        return [*left, expr.b]
    if op in ("and", "or"):  # Only here is the order of evaluation part of the meaning.
        return [expr.a] if expr.b == element else None
    right = _other_operands(expr.b, op, element)
    return None if right is None else [expr.a, *right]


@dataclass(frozen=True)
class Reducer:
    """Where `condition` holds, a block does `elements = combiner(elements, terms)`.

    The combiner may have more places than there are elements. Those start at its identity.
    """

    elements: tuple[Load, ...]
    combiner: Combiner
    terms: tuple[Expr, ...]  # none reads an element
    condition: Expr = TRUE
    reorders: bool = True  # whether the block as it is written takes its terms in any order
    update: Update | None = None  # if it is one

    def step(self, state: Sequence[Load]) -> Stmt:
        """What takes the term into `state`, which has an element for each place."""
        # A literal gets a name, by which it is known for a term when the block is read again.
        names = {
            Var(f"term{place}", term.dtype): place
            for place, term in enumerate(self.terms[: len(self.elements)])
            if isinstance(term, Const) and not self.combiner.is_operator and not self.update
        }
        terms = dict(enumerate(self.terms)) | {place: name for name, place in names.items()}
        values = self.combiner(state, list(terms.values()))
        body = assigned(state, choosing(self.condition, state, values))
        for name, place in reversed(names.items()):
            body = Let(name, self.terms[place], body)
        return body

    def merged(self, state: Sequence[Expr], later: Sequence[Expr]) -> tuple[Expr, ...]:
        """The elements' new values, from theirs and a later partial result."""
        count = len(self.elements)
        return self.combiner([*state, *self.combiner.identity[count:]], later)[:count]

    def with_positions(self, block: Block) -> tuple[Reducer, int] | None:
        """A choice with a place that says which term it chose, counted along the reduce axes."""
        if self.combiner.choice is None:
            return None
        axes = [axis for axis in block.axes if axis.kind is AxisKind.REDUCE]
        position: Expr = axes[0].var
        sizes = [make.constant_of(axis.extent) or INT32.highest for axis in axes]
        for axis in axes[1:]:
            dtype = INT32 if math.prod(sizes) < INT32.highest else INT64
            position = make.add(make.mul(make.cast(dtype, position), axis.extent), axis.var)
        starts = starts_of(block)
        for place, (element, term) in enumerate(zip(self.elements, self.terms, strict=False)):
            start = starts.get(element.buffer)
            holds = term.dtype.kind == "int" and position.dtype.bits <= term.dtype.bits
            is_first = isinstance(start, Const) and start.value <= 0
            if holds and is_first and term == make.cast(term.dtype, position):
                return self, place
        combiner = self.combiner.carrying(make.const(0, position.dtype))
        return replace(self, combiner=combiner, terms=(*self.terms, position)), len(self.terms)


def starts_of(block: Block) -> dict[Buffer, Expr]:
    """What its init stores to each buffer."""
    return {x.buffer: x.value for x in statements(block.init or NOTHING) if isinstance(x, Store)}


class _Irregular(Exception):
    """The block does more than give new values to one element of each of its outputs."""


def _new_values(block: Block) -> tuple[dict[Load, Expr], dict[Var, Expr]]:
    """What the body leaves in each element, from what they held; and its names for literals."""
    constants: dict[Var, Expr] = {}

    def run(stmt: Stmt, known: dict[Expr, Expr]) -> dict[Expr, Expr]:
        def value(expr: Expr) -> Expr:
            new = _resolved(expr, known) if known else expr
            if len(known) > 1 and any(itertools.islice(walk_expr(new), _LARGEST_EXPRESSION, None)):
                raise _Irregular("its formulas are too long")
            return new

        match stmt:
            case Store(buffer, indices):
                return known | {Load(buffer, tuple(map(value, indices))): value(stmt.value)}
            case Seq(stmts):
                return functools.reduce(lambda state, each: run(each, state), stmts, known)
            case Let(var, Const() as literal, body):
                constants[var] = literal
                return run(body, known)
            case Let(var, bound, body):
                return run(body, known | {var: value(bound)})
            case If(condition, then, otherwise):
                test, yes, no = value(condition), run(then, known), run(otherwise or NOTHING, known)
                sides = {x: (yes.get(x, x), no.get(x, x)) for x in yes | no if isinstance(x, Load)}
                changed = {x: make.select(test, a, b) for x, (a, b) in sides.items() if a is not b}
                if not all(_exists(element, block) for element in changed):
                    raise _Irregular("an `if` may be what keeps one of its stores in bounds")
                return known | changed
        raise _Irregular("it holds more than stores, names and conditions")

    values = {x: value for x, value in run(block.body, {}).items() if isinstance(x, Load)}
    outputs = {element.buffer for element in values}
    indices = [index for element in values for index in element.indices]
    if (
        not values
        or len(outputs) < len(values)
        or any(x.buffer in outputs for x in loads(*indices))
    ):
        raise _Irregular("it does not store to one element of each output")
    if any(x.buffer in outputs and x not in values for x in loads(*values.values())):
        raise _Irregular("it reads an output at another element than the one that it stores")
    if block.init is not None:
        inits = statements(block.init)
        stores = [stmt for stmt in inits if isinstance(stmt, Store)]
        if len(inits) != len(values) or {Load(x.buffer, x.indices) for x in stores} != set(values):
            raise _Irregular("its init does not store to just the elements that it updates")
        if any(x.buffer in outputs for x in loads(*(store.value for store in stores))):
            raise _Irregular("its init reads an output")
    return values, constants


def _resolved(expr: Expr, known: dict[Expr, Expr]) -> Expr:
    new = with_operands(expr, [_resolved(part, known) for part in parts_of(expr)])
    return known.get(new, new) if isinstance(expr, Var | Load) else new


def _exists(element: Load, block: Block) -> bool:
    """Whether every instance of the block may touch it."""
    starts = (x for x in statements(block.init or NOTHING) if isinstance(x, Store))
    extents: dict[Expr, Expr] = {axis.var: axis.extent for axis in block.axes}
    return any(element == Load(x.buffer, x.indices) for x in starts) or all(
        extents.get(index) == size or (index == 0 and (make.constant_of(size) or 0) > 0)
        for index, size in zip(element.indices, element.buffer.shape, strict=True)
    )


def _as_updates(values: dict[Load, Expr], constants: dict[Var, Expr]) -> tuple[Update, ...] | None:
    stores = (Store(x.buffer, x.indices, value) for x, value in values.items())
    updates = tuple(filter(None, (as_update(substitute(x, constants)) for x in stores)))
    is_apart = not any(load in values for update in updates for load in loads(update.operand))
    return updates if is_apart and len(updates) == len(values) else None


def block_updates(block: Block) -> tuple[Update, ...] | None:
    """The updates of a block that only reduces, each into a buffer that no other one touches.

    Its init, if it has one, stores to exactly the elements that they update.
    """
    try:
        return _as_updates(*_new_values(block))
    except _Irregular:
        return None


@by_identity
def block_reducers(block: Block) -> tuple[Reducer, ...] | Refuted | Unknown:
    """The reducers of a block that only reduces. Outputs that read one another share one."""
    template = f'the terms of block "{block.name}" cannot be regrouped: {{}}'
    try:
        values, constants = _new_values(block)
    except _Irregular as why:
        return reworded(Unknown(str(why)), template)
    values = {element: _narrowed(value, block) for element, value in values.items()}
    groups = linked_groups(values)
    found = [_reducer({x: values[x] for x in group}, constants) for group in groups]
    for fault in (each for each in found if not isinstance(each, Reducer)):
        # To merge `h = h * a + b` takes the product of the `a`, which `h` itself does not read.
        is_whole = len(groups) > 1 and isinstance(whole := _reducer(values, constants), Reducer)
        return (whole,) if is_whole else reworded(fault, template)  # type: ignore[return-value]
    return tuple(found)  # type: ignore[arg-type]


def linked_groups(values: dict[Load, Expr]) -> list[tuple[Load, ...]]:
    """The elements, in groups whose new values read no element of another."""
    groups: list[set[Load]] = []
    for element, value in values.items():
        linked = {element, *(load for load in loads(value) if load in values)}
        joined = linked.union(*(group for group in groups if group & linked))
        groups = [*(group for group in groups if not group & linked), joined]
    return [tuple(x for x in values if x in group) for group in groups]


def new_values(block: Block) -> dict[Load, Expr]:
    """Each output's new value in terms of the old; none, unless it has one element of each."""
    try:
        values, constants = _new_values(block)
    except _Irregular:
        return {}
    return {element: substitute_expr(value, constants) for element, value in values.items()}


def _narrowed(value: Expr, block: Block) -> Expr:
    """Without the detour of an int32 index that is compared with an int64 axis, and may take it."""
    short = {x.var for x in block.axes if (make.constant_of(x.extent) or math.inf) <= INT32.highest}

    def narrow(expr: Expr) -> Expr | None:
        if isinstance(expr, Cast) and (expr.dtype, expr.value.dtype) == (INT64, INT32):
            return expr.value
        return make.cast(INT32, expr) if expr in short and expr.dtype == INT64 else None

    def changed(expr: Expr) -> Expr:
        match expr:
            case Binary("<" | ">" | "<=" | ">=" as op, a, b) if loads(expr):
                if (x := narrow(a)) and (y := narrow(b)):
                    return make.binary(op, x, y)
            case Cast(dtype, Select(condition, a, b)) if dtype == INT32:
                if (x := narrow(a)) and (y := narrow(b)):
                    return make.select(condition, x, y)
        return expr

    return rewrite_expr(value, changed) if any(x.dtype == INT64 for x in short) else value


def reducing_stores(block: Block) -> tuple[Store, ...]:
    """If it is a reduction that can be regrouped, each output's new value in terms of the old."""
    has_terms = any(axis.kind is AxisKind.REDUCE for axis in block.axes)
    if not has_terms or not isinstance(block_reducers(block), tuple):
        return ()
    return tuple(Store(x.buffer, x.indices, value) for x, value in new_values(block).items())


def _reducer(values: dict[Load, Expr], constants: dict[Var, Expr]) -> Reducer | Refuted | Unknown:
    elements = tuple(values)
    if len(elements) == 1 and (updates := _as_updates(values, constants)):
        (update,) = updates
        combiner = Combiner.of(update.op, elements[0].dtype)
        return Reducer(elements, combiner, (update.operand,), update=update)
    if len({element.indices for element in elements}) > 1:
        return Unknown("outputs that read one another have different indices")
    if not any(load in values for load in loads(*values.values())):
        return Unknown(f"it overwrites {elements[0].buffer.name}")
    state = operands("a", elements)
    old: dict[Expr, Expr] = dict(zip(elements, state, strict=True))
    new = tuple(_resolved(value, old) for value in values.values())
    conditions: list[Expr] = []
    while change := changes(state, new):
        tests = make.conjuncts(change[0])
        if not (free := [part for part in tests if variables(part).isdisjoint(state)]):
            break
        conditions += free
        new = choosing(make.all_of(x for x in tests if x not in free), state, change[1])
    found = derive(new, constants)
    if isinstance(found, Derived):
        condition = substitute_expr(make.all_of(conditions), constants)
        return Reducer(elements, found.combiner, found.terms, condition, found.reorders)
    names = ", ".join(element.buffer.name for element in elements)
    return reworded(found, f"with the state a = ({names}) and a term b, {{}}")


def commute(a: Access, b: Access) -> bool:
    """Whether both belong to updates of their buffer that may run in either order."""
    first, second = as_update(a.stmt), as_update(b.stmt)
    if first and second and first.store.buffer is a.buffer and second.store.buffer is b.buffer:
        return first.op == second.op
    if not a.site.blocks or not b.site.blocks or a.block.uid != b.block.uid:
        return False
    block = a.block
    if not all(any(x.stmt is stmt for stmt in walk(block.body)) for x in (a, b)):
        return False
    reducers = block_reducers(block)
    return isinstance(reducers, tuple) and any(
        reducer.reorders and any(x.buffer is a.buffer for x in reducer.elements)
        for reducer in reducers
    )


def zero_atoms(site: Site) -> set[Atom]:
    """The loops, and digits of loops, that the conditions at `site` hold at zero, as in an init."""
    ranges = site.loop_ranges
    zeros: set[Atom] = set()
    for condition in site.conditions:
        if isinstance(condition, Binary) and condition.op == "==" and condition.a.dtype.is_integer:
            gap = normalize(condition.a, ranges) - normalize(condition.b, ranges)
            zeros.update(_zero_terms(gap, ranges))
    # Digits that are all zero make the number that they came from zero.
    origin = dict.fromkeys(site.loop_vars, Sum())
    while True:
        values = [Sum.of(a) for a in zeros if substitute_sum(Sum.of(a), origin, ranges) == 0]
        sources = [part for value in values for atom in value.all_atoms() for part in parts(atom)]
        if not sources:
            return zeros
        known = Agreement(values, values, (ranges, ranges))
        more = {
            atom
            for source in sources
            if known.equal(source, source) and substitute_sum(source, origin, ranges) == 0
            for atom in _zero_terms(source, ranges)
        }
        if more <= zeros:
            return zeros
        zeros |= more


def _zero_terms(zero: Sum, ranges: Ranges) -> list[Atom]:
    """The atoms of a sum that equals zero, if none of its terms can be negative."""
    plain = all(c > 0 and ranges.atom_interval(atom)[0] >= 0 for atom, c in zero.terms.items())
    if not plain or zero.const != 0 or zero.reads_memory:
        return []
    # In `i * n`, the size is positive if it is the extent of a loop that is running.
    running = ranges.with_facts(extent - 1 for extent in ranges.extents.values())
    slopes = {loop: zero.coefficient(loop) for loop in zero.variables & ranges.extents.keys()}
    scaled = [loop for loop, slope in slopes.items() if slope and running.proves(slope - 1)]
    return [*zero.terms, *scaled]


def prove_reduction_over(found: Sequence[Access], loop: Var) -> Verdict:
    """The iterations of `loop` only reduce into a buffer, so their results can be combined.

    `found` are the accesses to that buffer under the loop.
    """
    block, name = found[0].block, found[0].buffer.name
    if any(access.block.uid != block.uid or access.stmt is block for access in found):
        return Unknown(f"more than one reduction's update touches {name} under {loop.name}")
    if not isinstance(reducers := block_reducers(block), tuple):
        return reducers
    update = found[-1]
    if any(loop in index.variables or index.reads_memory for index in update.indices):
        return Unknown(f"{loop.name} also chooses which element of {name} is updated")
    reduced = [axis.var for axis in block.axes if axis.kind is AxisKind.REDUCE]
    if loop not in variables(*map(update.site.resolve, reduced)):
        return Unknown(f'{loop.name} feeds no reduce axis of block "{block.name}"')
    if not all(starts_once(init, loop) for init in found if init.site.in_init):
        return Unknown(f"the init of {name} may not run exactly once, before every update")
    return PROVED


def starts_once(init: Access, loop: Var) -> bool:
    """Whether each run of `loop` takes an element through its init once, before any update."""
    fixed, zeros = agreement(init, init, outer_loops(init, loop)), zero_atoms(init.site)
    once = all(var in zeros or fixed.forces(var) for var in init.site.loop_vars)
    return once and init_comes_first(init)


def accumulator_dtype(dtype: DType) -> DType:
    """NumPy and PyTorch add narrow floats in float32."""
    return FLOAT32 if dtype.is_float and dtype.bits < 32 else dtype


def is_float_sum(stmt: Stmt) -> bool:
    if not isinstance(stmt, Store) or not stmt.buffer.dtype.is_float:
        return False
    return added_to(stmt, make.const(1, accumulator_dtype(stmt.buffer.dtype))) is not None


def added_to(store: Store, total: Expr) -> Expr | None:
    """`total` plus what the store adds to its element. None unless that is all that it does."""
    element = Load(store.buffer, store.indices)

    def term(value: Expr) -> Expr:
        return make.cast(total.dtype, value)

    def onto(value: Expr) -> Expr | None:
        match value:
            case Load() if value == element:
                return total
            case Cast(_, inner) if inner.dtype.is_float:
                return onto(inner) if value.dtype.is_float else None
            case Binary("+" | "-" as op, a, b):
                if (left := onto(a)) is not None:
                    return make.binary(op, left, term(b))
                right = onto(b) if op == "+" else None
                return None if right is None else make.add(term(a), right)
            case Call("fma", (a, b, old)) if (rest := onto(old)) is not None:
                return make.call("fma", term(a), term(b), rest)
            case Select(condition, a, b):
                yes, no = onto(a), onto(b)
                return None if yes is None or no is None else make.select(condition, yes, no)
        return None

    value = onto(store.value)
    if value is None or any(x.buffer is store.buffer for x in loads(value, *store.indices)):
        return None
    return value
