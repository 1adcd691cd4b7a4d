"""From tensors to a function with a block for each formula."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.combiner import assigned
from looptir.ir.analysis.reducers import Reducer
from looptir.ir.analysis.validate import find_faults
from looptir.ir.arith import Ranges, simplify_condition
from looptir.ir.builder.operators import Symbolic, describe
from looptir.ir.errors import ScriptError
from looptir.ir.expr import TRUE, Buffer, Expr, Load, Var
from looptir.ir.function import IN_PLACE, PrimFunc, shape_variables
from looptir.ir.stmt import Axis, AxisKind, Block, For, Stmt, seq
from looptir.ir.text.excerpt import excerpt
from looptir.te.reduction import Reduction
from looptir.te.tensor import Computed, Nest, Tensor, expressions_of


def create_prim_func(tensors: Sequence[Tensor | Symbolic]) -> PrimFunc:
    """A function whose parameters are `tensors`. It allocates the other tensors that they need."""
    listed = _parameters(tensors)
    ordered = _producers_first(param for param in listed if isinstance(param, Buffer))
    buffers = _plain_buffers(ordered)
    for source in ordered:
        if not isinstance(source, Computed) and source not in listed:
            raise ScriptError(f"the placeholder {source.name} is read, so it must be in the list")
    updated = _updated_in_place(ordered)
    for source, old in updated.items():
        buffers[source] = buffers[old]
    own = (param for param in listed if param not in updated)
    params = tuple(buffers[param] if isinstance(param, Buffer) else param for param in own)
    known = {param for param in params if isinstance(param, Var)}
    known.update(shape_variables(*(param for param in params if isinstance(param, Buffer))))
    computed = (source for source in ordered if isinstance(source, Computed))
    nests = [_nest(source, buffers, known) for source in computed if source.place == 0]
    allocs = tuple(buffers[source] for source in ordered if source not in (*listed, *updated))
    func = PrimFunc("main", params, Block("root", (), seq(nests), allocs=allocs))
    if in_place := [buffers[old].name for old in updated.values() if old not in updated]:
        func = func.with_attr(IN_PLACE, in_place)
    for fault in find_faults(func):
        raise ScriptError(f"{fault.message}\n{excerpt(func, fault.node)}")
    return replace(func, assumptions=_having_terms(func, ordered))


def _updated(buffer: Buffer) -> Buffer | None:
    formula = buffer.formula if isinstance(buffer, Computed) else None
    return formula.updates if isinstance(formula, Nest) else None


def _updated_in_place(ordered: Sequence[Buffer]) -> dict[Buffer, Buffer]:
    """Each tensor that takes another's memory, with that other, which nothing may read later."""
    found = {source: old for source in ordered if (old := _updated(source))}
    for source, old in found.items():
        if (isinstance(old, Computed) and old not in found) or old.facts:
            raise ScriptError(f"{source.name}: only an input without facts can be updated in place")
        for reader in ordered[ordered.index(source) :]:
            if _sources(reader).count(old) > (reader is source):
                raise ScriptError(
                    f"{reader.name} needs {old.name} as it was before {source.name} updates it in "
                    "place; read that one's result, or list this one's output first"
                )
    return found


def _having_terms(func: PrimFunc, sources: Iterable[Buffer]) -> tuple[Expr, ...]:
    ranges = Ranges.of_sizes(frozenset(shape_variables(*func.buffers)))
    formulas = (source.formula for source in sources if isinstance(source, Computed))
    axes = (a for f in formulas if isinstance(f, Reduction) and f.needs_terms for a in f.axes)
    needs = (simplify_condition(make.less(0, axis.extent), ranges) for axis in axes)
    return tuple(need for need in dict.fromkeys(needs) if need != TRUE)


def _parameters(tensors: object) -> list[Buffer | Var]:
    if not isinstance(tensors, tuple | list):
        raise ScriptError(f"create_prim_func takes a list of tensors, not {describe(tensors)}")
    params: list[Buffer | Var] = []
    for member in tensors:
        param = member.buffer if isinstance(member, Tensor) else getattr(member, "expr", None)
        if not isinstance(param, Buffer | Var):
            raise ScriptError(f"a parameter is a tensor or a te.var, not {describe(member)}")
        if param in params:
            raise ScriptError(f"{param.name} is in the list twice")
        params.append(param)
    return params


def _with_siblings(buffer: Buffer) -> Sequence[Buffer]:
    return (isinstance(buffer, Computed) and buffer.siblings) or (buffer,)


def _sources(buffer: Buffer) -> list[Buffer]:
    if not isinstance(buffer, Computed) or buffer.formula is None:
        return []
    if isinstance(buffer.formula, Nest):
        nest = buffer.formula
        blocks = (node for node in visit.walk(nest.body) if isinstance(node, Block))
        own = {*nest.outputs, *(scratch for block in blocks for scratch in block.allocs)}
        read = [*filter(None, [nest.updates]), *visit.buffers_read(nest.body)]
        return [source for source in read if source not in own]
    return [load.buffer for load in visit.loads(*expressions_of(buffer.formula))]


def _producers_first(outputs: Iterable[Buffer]) -> list[Buffer]:
    ordered: dict[Buffer, None] = {}
    pending = [(output, False) for output in outputs][::-1]  # A long chain would overflow a stack.
    while pending:
        buffer, ready = pending.pop()
        if ready:
            ordered |= dict.fromkeys(_with_siblings(buffer))
        elif buffer not in ordered:
            pending.append((buffer, True))
            pending += [(source, False) for source in reversed(_sources(buffer))]
    return list(ordered)


def _plain_buffers(sources: Sequence[Buffer]) -> dict[Buffer, Buffer]:
    """A buffer for each tensor, with a name of its own, so that `get_block` can find its block."""
    buffers = {}
    taken = {"root"}
    repeats: dict[str, int] = {}
    for source in sources:
        name = source.name
        while name in taken:
            repeats[source.name] = repeats.get(source.name, 0) + 1
            name = f"{source.name}_{repeats[source.name]}"
        taken.add(name)
        buffers[source] = Buffer(
            name, source.shape, source.dtype, strides=source.strides, facts=source.facts
        )
    return buffers


def _nest(source: Computed, buffers: dict[Buffer, Buffer], known: set[Var]) -> Stmt:
    targets, formula = [buffers[each] for each in _with_siblings(source)], source.formula
    assert formula is not None
    if isinstance(formula, Nest):
        for size in (size for target in targets for size in target.shape):
            _check_variables(source, size, known)
        inputs = {each: buffers[each] for each in _sources(source)}
        name = formula.name + targets[0].name.removeprefix(source.name)
        name = f"{formula.name}_{targets[0].name}" if formula.updates else name
        return _placed(formula, name, inputs | dict(zip(formula.outputs, targets, strict=True)))
    values = formula.starts if isinstance(formula, Reduction) else (formula,)
    if isinstance(formula, Reduction) and any(axis.extent == 0 for axis in formula.axes):
        formula = None
    domains = [(*pair, AxisKind.SPATIAL) for pair in zip(source.indices, source.shape, strict=True)]
    if isinstance(formula, Reduction):
        domains += [(axis.var, axis.extent, AxisKind.REDUCE) for axis in formula.axes]
    axes: dict[Var, Axis] = {}
    loops = []
    for index, extent, kind in domains:
        _check_variables(source, extent, known)
        loop_var, extent = Var(index.name, index.dtype), make.cast(index.dtype, extent)
        axes[index] = Axis(Var(f"v_{index.name}", index.dtype), kind, extent, loop_var)
        loops.append((loop_var, extent))

    def moved(node: Expr) -> Expr:
        if isinstance(node, Load):
            return Load(buffers[node.buffer], node.indices)
        return axes[node].var if isinstance(node, Var) and node in axes else node

    def in_block(expr: Expr, indices: Iterable[Var] = axes) -> Expr:
        _check_variables(source, expr, known.union(indices))
        return visit.rewrite_expr(expr, moved)

    elements = [Load(x, tuple(axes[index].var for index in source.indices)) for x in targets]
    first = assigned(elements, [in_block(value, source.indices) for value in values])
    name = targets[0].name.removesuffix("_v0") if targets[1:] else targets[0].name
    name = targets[0].name if any(x.name == name for x in buffers.values()) else name
    stmt: Stmt = Block(name, tuple(axes.values()), first)
    if isinstance(formula, Reduction):
        combine = formula.combine
        own = [*axes, *combine.lhs, *combine.rhs]
        combine = replace(combine, results=tuple(in_block(x, own) for x in combine.results))
        terms, condition = tuple(map(in_block, formula.values)), in_block(formula.condition)
        step = Reducer(tuple(elements), combine, terms, condition).step(elements)
        stmt = Block(name, tuple(axes.values()), step, first)
    for loop_var, extent in reversed(loops):
        stmt = For(loop_var, extent, stmt)
    return stmt


def _placed(nest: Nest, name: str, buffers: dict[Buffer, Buffer]) -> Stmt:
    def named(stmt: Stmt) -> Stmt:
        return replace(stmt, name=name + stmt.name) if isinstance(stmt, Block) else stmt

    body = visit.rewrite(nest.body, named)
    for old, new in buffers.items():
        body = visit.redirect(body, old, new)
    return body


def _check_variables(source: Computed, expr: Expr, known: set[Var]) -> None:
    for name in sorted(var.name for var in visit.variables(expr) - known):
        raise ScriptError(
            f"{source.name} uses {name}, which has no value there; name a reduce axis in axis=, "
            "and put a te.var in the list or in the shape of a listed tensor"
        )
