"""`infer_blocks`: loops that were written without blocks get some, so that steps can name them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from looptir.ir import make, visit
from looptir.ir.analysis.access import common_loops, size_variables
from looptir.ir.analysis.coverage import private_depth
from looptir.ir.analysis.gemm import inline_lets, is_gemm_update, unwidened
from looptir.ir.analysis.reducers import as_update
from looptir.ir.atomics import fetched_from
from looptir.ir.expr import Binary, Buffer, Call, Cast, Const, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    NOTHING,
    Assert,
    Axis,
    AxisKind,
    Block,
    For,
    If,
    Let,
    Seq,
    Stmt,
    Store,
    is_marked,
    seq,
    statements,
    while_condition,
)
from looptir.schedule.analysis import nests
from looptir.schedule.analysis.locate import find_block, require_unsealed
from looptir.schedule.analysis.nest_index import accesses_to, buffers_used, nests_with
from looptir.schedule.analysis.scatters import plain_scatters


@dataclass(frozen=True, slots=True)
class _Piece:
    """What becomes one block. Pieces of one nest share their outer loops until then."""

    loops: tuple[For, ...]
    body: Stmt
    init: Store | None = None


def infer_blocks(
    func: PrimFunc,
    scope: int,
    part_updates: bool = False,
    ragged: bool = False,
    scatters: bool = False,
) -> PrimFunc:
    """Put every statement of the scope that has no block of its own into one.

    Always legal: statements change their order only where they touch different elements, or are
    terms of one sum. With `part_updates`, a reduction also leaves a loop that it shares with other
    statements, an `if` around a store becomes a select, and scratch beside a GEMM may grow.
    """
    found = find_block(func, scope)
    require_unsealed(found.path)
    taken = {node.name for node in visit.walk(func.body) if isinstance(node, Block)}
    sizes = {*size_variables(func), *(param for param in func.params if isinstance(param, Var))}
    old = statements(found.node.body)
    new: list[Stmt] = []
    buffers: list[Buffer] = []
    for stmt in old:
        if ragged and _is_ragged(stmt, sizes):
            new.append(_with_inner_blocks(stmt, sizes, taken))
        elif scatters and (parts := plain_scatters(stmt)):
            new += (x for part in parts for x in _with_blocks(part, sizes, taken, part_updates))
        elif found.node is func.body and (
            plain := _as_plain_gemms(func, stmt, sizes, part_updates)
        ):
            new += (_nest_of(piece, taken) for piece in plain[0])
            buffers += plain[1]
        else:
            new += _with_blocks(_with_plain_body(stmt), sizes, taken, part_updates)
    if len(new) == len(old) and all(a is b for a, b in zip(old, new, strict=True)):
        return func
    result = found.replaced_by(replace(found.node, body=seq(new)))
    dropped = set(visit.buffers_written(func.body)).difference(visit.buffers_written(result.body))
    allocs = (*(buffer for buffer in result.body.allocs if buffer not in dropped), *buffers)
    return replace(result, body=replace(result.body, allocs=allocs))


def _as_plain_gemms(
    func: PrimFunc, nest: Stmt, sizes: set[Var], part_updates: bool
) -> tuple[list[_Piece], list[Buffer]] | None:
    """The pieces of a nest that holds a GEMM, and the buffers that they need.

    None unless that leaves every GEMM alone in its loops.
    """
    if not isinstance(nest, For) or any(map(_is_claimed, visit.walk(nest))):
        return None
    nest, rows = _with_own_rows(func, nest, sizes) if part_updates else (nest, [])
    nest = visit.rewrite(_respelled(nest), _term_by_term)
    count = sum(map(is_gemm_update, visit.walk(nest)))
    if not count:
        return None
    nest, buffers = _with_own_elements(func, nest)
    pieces = _joined(_pieces((), nest, sizes, part_updates, parts_sums=True), part_updates)
    is_plain = sum(is_gemm_update(piece.body) for piece in pieces) == count
    is_steady = all(_is_steady(size, sizes) for buffer in buffers for size in buffer.shape)
    return (pieces, [*rows, *buffers]) if is_plain and is_steady else None


def _is_claimed(stmt: Stmt) -> bool:
    return isinstance(stmt, Block) or (isinstance(stmt, For) and is_marked(stmt))


def _with_plain_body(nest: Stmt) -> Stmt:
    """A block in plain loops whose body is only another spelling of one update, with that."""
    if isinstance(nest, For) and not is_marked(nest):
        return visit.map_children(nest, _with_plain_body)
    if not isinstance(nest, Block) or nest.annotations:
        return nest
    body = _respelled(nest.body)
    if body is nest.body or not is_gemm_update(body):
        return nest
    order = tuple(buffer for buffer in nest.read_order if buffer in visit.buffers_read(body))
    return replace(nest, body=body, read_order=order)


def _is_ragged(stmt: Stmt, sizes: set[Var]) -> bool:
    loops = (x for x in visit.walk(stmt) if isinstance(x, For) and not while_condition(x))
    return not isinstance(stmt, Block) and not all(_is_steady(x.extent, sizes) for x in loops)


def _with_inner_blocks(stmt: Stmt, sizes: set[Var], taken: set[str]) -> Stmt:
    has_loops = any(isinstance(node, For) for node in visit.walk(stmt))
    opens = _is_ragged(stmt, sizes) or (has_loops and isinstance(stmt, Let | Seq | If))
    if opens and not fetched_from(stmt) and not while_condition(stmt):
        return visit.map_children(stmt, lambda child: _with_inner_blocks(child, sizes, taken))
    return seq(_with_blocks(stmt, sizes, taken, False))


def _with_blocks(
    stmt: Stmt, sizes: set[Var], taken: set[str], part_updates: bool
) -> Iterator[Stmt]:
    if isinstance(stmt, Let) and not visit.loads(stmt.value):
        for member in statements(visit.substitute(stmt.body, {stmt.var: stmt.value})):
            yield from _with_blocks(member, sizes, taken, part_updates)
    elif any(isinstance(node, Block) for node in visit.walk(stmt)):
        yield stmt if isinstance(stmt, For | Block) else _nest_of(_Piece((), stmt), taken)
    else:
        pieces = _joined(_pieces((), stmt, sizes, part_updates), part_updates)
        yield from (_nest_of(piece, taken) for piece in pieces)


def _pieces(
    loops: tuple[For, ...],
    body: Stmt,
    sizes: set[Var],
    part_updates: bool,
    parts_sums: bool = False,
) -> Iterator[_Piece]:
    """With `parts_sums`, the terms that one loop adds may get nests of their own."""
    if isinstance(body, For) and _is_steady(body.extent, sizes):
        yield from _pieces((*loops, body), body.body, sizes, part_updates, parts_sums)
    elif isinstance(body, Seq) and body.stmts and _can_part(loops, body, part_updates):
        for member in body.stmts:
            yield from _pieces(loops, member, sizes, part_updates, parts_sums)
    elif parts_sums and (sums := _sums(loops, statements(body))):
        yield from sums
    else:
        yield _Piece(loops, body)


def _sums(loops: tuple[For, ...], members: Sequence[Stmt]) -> list[_Piece] | None:
    """A piece for each update, if there is nothing else but the starts of their sums."""
    starts = list(itertools.takewhile(lambda member: isinstance(member, If), members))
    updates = [update for update in map(as_update, members) if update and update.op == "+"]
    if len(starts) + len(updates) < len(members):
        return None
    pieces = [_Piece(loops, update.store) for update in updates]
    inputs = [x for update in updates for x in (update.operand, *update.store.indices)]
    for branch in starts:
        assert isinstance(branch, If)
        for start in statements(branch.then):
            if branch.otherwise is not None or not isinstance(start, Store):
                return None
            own = [n for n, update in enumerate(updates) if update.store.buffer is start.buffer]
            if not own or any(updates[n].store.indices != start.indices for n in own):
                return None
            if pieces[own[0]].init or not _is_first_term(branch.condition, loops, start):
                return None
            pieces[own[0]] = replace(pieces[own[0]], init=start)
            inputs.append(start.value)
    sums = {update.store.buffer for update in updates}
    return None if any(load.buffer in sums for load in visit.loads(*inputs)) else pieces


def _is_first_term(condition: Expr, loops: tuple[For, ...], start: Store) -> bool:
    """Whether it holds just where an init would run, before all terms of the element."""
    variables = {loop.var for loop in loops}
    reduced = variables.difference(start.indices)
    tests = set(make.conjuncts(condition))
    is_bare = variables.isdisjoint(visit.variables(*(set(start.indices) - variables)))
    return is_bare and tests == {make.equal(var, 0) for var in reduced}


def _is_steady(extent: Expr, sizes: set[Var]) -> bool:
    return not visit.loads(extent) and visit.variables(extent) <= sizes


def _can_part(loops: tuple[For, ...], body: Seq, part_updates: bool) -> bool:
    """Whether each iteration has its own elements of all that is written, by a bare index."""
    if any(map(is_marked, loops)):
        return False
    has_loops = any(isinstance(node, For) for node in visit.walk(body))
    if not has_loops and any(isinstance(member, Assert) for member in body.stmts):
        return False  # It would cost a kernel, and a pass over what it reads.
    touched: list[Load | Store] = [node for node in visit.walk(body) if isinstance(node, Store)]
    touched += [node for node in visit.exprs_in(body) if isinstance(node, Load)]
    for buffer in visit.buffers_written(body):
        users = _users(body.stmts, buffer)
        if part_updates and len(users) == 1 and as_update(users[0]):
            continue  # Its own updates keep their order.
        dimensions = list(zip(*(x.indices for x in touched if x.buffer is buffer), strict=True))
        if not all(any(set(used) == {loop.var} for used in dimensions) for loop in loops):
            return False
    return True


def _joined(pieces: Iterable[_Piece], part_updates: bool) -> list[_Piece]:
    """A store that starts a reduction becomes the init of the updates that follow it."""
    joined: list[_Piece] = []
    for piece in pieces:
        if part_updates:
            _bring_start(joined, piece)
            piece = _as_select(_without_if(piece, joined[-1]), joined[-1]) if joined else piece
        if joined and isinstance(first := joined[-1].body, Store) and _starts(joined[-1], piece):
            joined[-1] = replace(piece, init=first)
        else:
            joined.append(piece)
    return joined


def _bring_start(earlier: list[_Piece], piece: _Piece) -> None:
    """A constant store to the piece's output goes last, if nothing since has touched that."""
    written = visit.buffers_written(piece.body)
    used = (buffers_used(other.body) | buffers_used(other.init or NOTHING) for other in earlier)
    users = [place for place, buffers in enumerate(used) if buffers.intersection(written)]
    if users and isinstance(start := earlier[users[-1]].body, Store):
        is_constant = isinstance(start.value, Const) and not visit.loads(*start.indices)
        if is_constant and start.buffer in written:
            earlier.append(earlier.pop(users[-1]))


def _without_if(piece: _Piece, first: _Piece) -> _Piece:
    """`if c: M = max(M, x)` as `M = max(M, x if c else -inf)`, if `first` stores that element."""
    body = piece.body
    if not isinstance(body, If) or body.otherwise or not (update := as_update(body.then)):
        return piece
    store, term = update.store, make.select(body.condition, update.operand, update.identity)
    value = make.binary(update.op, Load(store.buffer, store.indices), term)
    plain = replace(piece, body=replace(store, value=value))
    return plain if _starts(first, plain) else piece


def _as_select(piece: _Piece, last: _Piece) -> _Piece:
    """`if c: S = x` as `S = x if c else S`, if `last` has just stored every such element."""
    match piece.body, last.init or last.body:
        case If(condition, Store() as store, None), Store(buffer, indices):
            own = [loop.var for loop in piece.loops]
            is_same = own == [loop.var for loop in last.loops[: len(own)]] == list(indices)
            if is_same and (store.buffer, store.indices) == (buffer, indices):
                value = make.select(condition, store.value, Load(buffer, indices))
                return replace(piece, body=replace(store, value=value))
    return piece


def _starts(first: _Piece, rest: _Piece) -> bool:
    start, update = first.body, as_update(rest.body)
    if first.init or rest.init or update is None or not isinstance(start, Store):
        return False
    outer, inner = rest.loops[: len(first.loops)], rest.loops[len(first.loops) :]
    return (
        [loop.var for loop in outer] == [loop.var for loop in first.loops]
        and (start.buffer, start.indices) == (update.store.buffer, update.store.indices)
        and start.buffer not in visit.buffers_read(start)
        and bool(inner)
    )


def _nest_of(piece: _Piece, taken: set[str]) -> Stmt:
    stores = [node for node in visit.walk(piece.body) if isinstance(node, Store)]
    headers, axes = [], []
    for loop in piece.loops:
        headers.append(replace(loop, var=Var(loop.var.name, loop.var.dtype)))
        if all(loop.var in visit.variables(*store.indices) for store in stores):
            kind = AxisKind.SPATIAL
        else:
            kind = AxisKind.REDUCE if as_update(piece.body) else AxisKind.OPAQUE
        var = Var(f"v{loop.var.name}", loop.var.dtype)
        axes.append(Axis(var, kind, loop.extent, headers[-1].var))
    values = {loop.var: axis.var for loop, axis in zip(piece.loops, axes, strict=True)}
    name = stem = stores[-1].buffer.name if stores else "nothing"
    number = 0
    while name in taken:
        name = f"{stem}_{(number := number + 1)}"
    taken.add(name)
    init = visit.substitute(piece.init, values) if piece.init else None
    body = visit.substitute(piece.body, values)
    return nests.nested(headers, Block(name, tuple(axes), body, init))


def _respelled(stmt: Stmt) -> Stmt:
    """With values in place of local names, and `+` in place of an fma whose product is exact."""
    return visit.rewrite(inline_lets(stmt, most_nodes=1000), _without_fma)


def _without_fma(stmt: Stmt) -> Stmt:
    match stmt:
        case Store(buffer, indices, Call("fma", (a, b, old))) if old == Load(buffer, indices):
            if all(2 * _source(factor).dtype.bits <= a.dtype.bits >= 32 for factor in (a, b)):
                return replace(stmt, value=make.add(old, make.mul(a, b)))
    return stmt


def _source(factor: Expr) -> Expr:
    factor = unwidened(factor)
    return factor.value if isinstance(factor, Cast) and factor.value.dtype.bits == 8 else factor


def _term_by_term(stmt: Stmt) -> Stmt:
    """`C += a * b + c * d` as two updates."""
    update = as_update(stmt)
    if update is None or update.op != "+":
        return stmt
    store = update.store
    element = Load(store.buffer, store.indices)
    stores = [replace(store, value=make.add(element, term)) for term in _terms(update.operand)]
    return seq(stores) if len(stores) > 1 and any(map(is_gemm_update, stores)) else stmt


def _terms(total: Expr) -> list[Expr]:
    match total:
        case Binary("+", a, b):
            return [*_terms(a), *_terms(b)]
        case Binary("-", a, b):
            return [*_terms(a), *map(make.negate, _terms(b))]
        case Call("neg", (Binary("+" | "-") as inner,)):
            return list(map(make.negate, _terms(inner)))
    return [total]


def _with_own_elements(func: PrimFunc, nest: Stmt) -> tuple[Stmt, list[Buffer]]:
    """The nest with a new buffer for each one-element accumulator, and those buffers.

    Each iteration that starts the accumulator afresh gets an element of its own. The nest is one
    of the root block's.
    """
    buffers = []
    stores = [node for node in visit.walk(nest) if isinstance(node, Store)]
    for old in dict.fromkeys(store.buffer for store in stores if is_gemm_update(store)):
        is_scratch = old in func.body.allocs and all(extent == 1 for extent in old.shape)
        if not is_scratch or not _always_starts(func.body, old):
            continue
        loops = _loops_to_start(nest, old)
        if loops and not any(visit.loads(loop.extent) for loop in loops):
            new = Buffer(old.name, tuple(_size(loop.extent) for loop in loops), old.dtype)
            nest = _at_element(nest, old, new, loops)
            buffers.append(new)
    return nest, buffers


def _with_own_rows(func: PrimFunc, nest: Stmt, sizes: set[Var]) -> tuple[Stmt, list[Buffer]]:
    """Scratch that passes no value along outer loops gets a dimension for each of them."""
    buffers, alone = [], nest
    for old in (x for x in visit.buffers_written(nest) if x in func.body.allocs):
        found = accesses_to(func, [old])
        is_plain = old.strides is None and old.layout is None and old.scope == "global"
        if not is_plain or list(nests_with(func, old)) != [alone]:
            continue
        private = common_loops(found)[: private_depth(found)]
        loops = list(itertools.takewhile(lambda loop: _is_steady(loop.extent, sizes), private))
        if loops and not all(any(x.var in a.written_indices for a in found) for x in loops):
            new = Buffer(old.name, (*(_size(x.extent) for x in loops), *old.shape), old.dtype)
            nest = visit.redirect(
                nest, old, new, partial(operator.add, tuple(x.var for x in loops))
            )
            buffers.append(new)
    return nest, buffers


def _size(extent: Expr) -> Expr:
    return extent if isinstance(extent, Const | Var) else make.binary("max", extent, 0)


def _at_element(nest: Stmt, old: Buffer, new: Buffer, loops: Sequence[For]) -> Stmt:
    return visit.redirect(nest, old, new, lambda _: tuple(loop.var for loop in loops))


def _users(stmts: Sequence[Stmt], buffer: Buffer) -> list[Stmt]:
    return [stmt for stmt in stmts if buffer in buffers_used(stmt)]


def _sets(stmt: Stmt, buffer: Buffer) -> bool:
    is_set = isinstance(stmt, Store) and stmt.buffer is buffer
    return is_set and buffer not in visit.buffers_read(stmt)


def _always_starts(stmt: Stmt, buffer: Buffer) -> bool:
    """Whether nothing here reads a value that the buffer held before, or that a loop left in it."""
    if any(load.buffer is buffer for load in visit.loads(*visit.own_exprs(stmt))):
        return False
    users = _users(statements(stmt.body), buffer) if isinstance(stmt, For) else []
    if users and _sets(users[0], buffer):
        return True
    return all(_always_starts(child, buffer) for child in visit.children(stmt))


def _loops_to_start(nest: Stmt, buffer: Buffer) -> list[For]:
    """The loops around every use of the buffer, if the first of those sets it."""
    loops = []
    while isinstance(nest, For):
        loops.append(nest)
        nest, *others = _users(statements(nest.body), buffer)
        if _sets(nest, buffer):
            return loops
        if others:
            break
    return []
