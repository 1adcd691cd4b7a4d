"""A reduction over nothing still runs its init.

An init runs with the first term of its element. There is none if a reduce loop is empty, or if an
upper bound such as `k < n` rules out the first iteration, and so all of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Access, Site, Terms, init_condition, reduce_loops, uses_any
from looptir.ir.arith import (
    ONE,
    Sum,
    negated,
    simplify_condition,
)
from looptir.ir.arith.convert import extremum
from looptir.ir.expr import TRUE, Var
from looptir.ir.stmt import (
    NOTHING,
    AxisKind,
    Block,
    For,
    If,
    Let,
    Seq,
    Stmt,
    new_block_uid,
    seq,
    while_condition,
)


def with_or_without_terms(access: Access) -> Access:
    """An access of an init, under reduce loops that run at least once."""
    site, extents = access.site, {}
    for block in (block for block in site.blocks if site.in_init and block.init is not None):
        for loop in reduce_loops(block, site)[0]:
            extent = site.loop_ranges.extents[loop.var]
            if (least := extremum("max", extent, ONE, site.loop_ranges)) != extent:
                extents[loop.var] = least
    if not extents:
        return access
    return replace(access, site=replace(site, loop_ranges=site.loop_ranges.with_loops(extents)))


def needed_guards(guards: Sequence[Sum], site: Site) -> tuple[Sum, ...]:
    """For what happens in an init, without those that only say that there is a term."""
    granted: list[Sum] = []
    for block in (block for block in site.blocks if site.in_init and block.init is not None):
        granted += (site.normalize(a.extent) - 1 for a in block.axes if a.kind is AxisKind.REDUCE)
        granted += (site.normalize(loop.extent) - 1 for loop in reduce_loops(block, site)[1])
    if not granted:
        return tuple(guards)
    ranges = site.loop_ranges.with_facts(fact for fact in granted if fact.terms)
    return tuple(guard for guard in guards if guard not in granted and not ranges.proves(guard))


def with_lone_inits(root: Stmt, site: Site) -> Stmt:
    """Before each reduction that may have no term, a nest that runs its init in just that case."""
    nests: dict[int, list[Stmt]] = {}  # by the id of the loop that they precede

    def rebuilt(path: tuple[Stmt, ...], sites: tuple[Site, ...]) -> Stmt:
        stmt, where = path[-1], sites[-1]
        if isinstance(stmt, Block) and stmt.init is not None:
            terms = Terms.of(stmt, where.inside(stmt))
            loops = [n for n, node in enumerate(path) if isinstance(node, For)]
            if terms.exist != TRUE and 0 <= (own := terms.depth - len(site.loops)) < len(loops):
                nest = _lone_init(path[loops[own] :], sites[loops[own]], terms)
                nests.setdefault(id(path[loops[own]]), []).append(nest)
        new = visit.map_children(
            stmt, lambda child: rebuilt((*path, child), (*sites, where.inside(stmt, child)))
        )
        return seq([*nests.pop(id(stmt)), new]) if id(stmt) in nests else new

    has_init = any(isinstance(node, Block) and node.init for node in visit.walk(root))
    return rebuilt((root,), (site,)) if has_init else root


def _lone_init(path: Sequence[Stmt], outside: Site, terms: Terms) -> Stmt:
    """`path` goes from the outermost reduce loop to the block."""
    block, inside = terms.block, terms.inside
    assert block.init is not None
    body = seq([*_sources(path, block.init, terms), block.init])
    used = {*visit.buffers_read(body), *visit.buffers_written(body)}
    allocs = tuple(b for node in path if isinstance(node, Block) for b in node.allocs if b in used)
    body = Block(block.name, (), body, allocs=allocs) if allocs else body

    own = len(make.conjuncts(inside.resolve(block.predicate)))
    around = inside.conditions[len(outside.conditions) : len(inside.conditions) - own]
    guards = [*map(terms.grown, around), *map(inside.resolve, terms.init_guards())]
    kept = [c for c in guards if c not in terms.bounds and not uses_any(c, terms.zeros)]
    runs = make.all_of([*kept, terms.grown(inside.resolve(init_condition(block)))])
    runs = visit.substitute_expr(runs, terms.zeros)
    runs = runs if terms.sizes else simplify_condition(runs, inside.loop_ranges)
    lone = negated(terms.exist)
    is_early = not visit.loads(lone) and not uses_any(lone, inside.loop_vars[terms.depth :])
    body = If(runs if is_early else make.binary("and", runs, lone), body)
    for node in reversed(path):
        if isinstance(node, For) and node.var not in terms.zeros and not while_condition(node):
            body = replace(node, extent=terms.grown(node.extent), body=body)
        elif isinstance(node, Block):
            body = visit.substitute(body, {a.var: terms.grown(a.value) for a in node.axes})
        elif isinstance(node, Let):
            body = visit.substitute(body, {node.var: terms.grown(node.value)})
    body = visit.substitute(body, terms.zeros)
    nest = visit.rewrite(If(lone, body) if is_early else body, _renewed)
    return with_lone_inits(nest, outside)  # What fills the init's inputs may be a reduction too.


def _sources(path: Sequence[Stmt], init: Stmt, terms: Terms) -> list[Stmt]:
    """The statements under the reduce loops that fill what the init reads."""
    found: list[Stmt] = []
    needed = set(visit.buffers_read(init)).difference(visit.buffers_written(init))
    for parent, child in zip(path[-2::-1], path[:0:-1], strict=True):
        members = parent.stmts if isinstance(parent, Seq) else (child,)
        position = next(n for n, member in enumerate(members) if member is child)
        for member in reversed(members[:position]):
            if not needed.isdisjoint(visit.buffers_written(member)):
                found.insert(0, visit.rewrite(member, lambda node: _unbounded(node, terms)))
                needed.update(visit.buffers_read(member))
    return found


def _unbounded(stmt: Stmt, terms: Terms) -> Stmt:
    """A block as it would run with a term. One that all terms share needs no ragged guard."""
    if not isinstance(stmt, Block):
        return stmt
    steps = (axis.value for axis in stmt.axes if axis.kind is AxisKind.REDUCE)
    if stmt.init is not None and any(uses_any(step, terms.zeros) for step in steps):
        return NOTHING  # It has no term either, and its own init has just run.
    axes = tuple(replace(axis, value=terms.grown(axis.value)) for axis in stmt.axes)
    stmt = replace(stmt, axes=axes, predicate=terms.grown(stmt.predicate))
    if not visit.variables_in(replace(stmt, predicate=TRUE)).isdisjoint(terms.zeros):
        return stmt
    kept = (c for c in make.conjuncts(stmt.predicate) if not uses_any(c, terms.zeros))
    return replace(stmt, predicate=make.all_of(kept))


def _renewed(stmt: Stmt) -> Stmt:
    """A copy of a loop or a block needs an identity of its own."""
    if isinstance(stmt, For):
        var = Var(stmt.var.name, stmt.var.dtype)
        return replace(stmt, var=var, body=visit.substitute(stmt.body, {stmt.var: var}))
    if isinstance(stmt, If) and stmt.condition == TRUE:
        return stmt.then
    return replace(stmt, uid=new_block_uid()) if isinstance(stmt, Block) else stmt
