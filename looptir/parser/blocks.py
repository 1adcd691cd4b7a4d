"""Gathers a block's header, which a script writes as statements among the others."""

from __future__ import annotations

from collections.abc import Mapping

from looptir.ir import make, visit
from looptir.ir.builder.operators import Region, counter_dtype, difference
from looptir.ir.errors import ScriptError
from looptir.ir.expr import TRUE, Buffer, Const, Expr, Var
from looptir.ir.stmt import Annotations, Axis, Block, Stmt, seq, with_annotation
from looptir.parser.constructs import AxisSpec, Regions
from looptir.parser.state import Counter, FunctionState, Location, is_used_after_store


def merged(old: Annotations, new: Annotations) -> Annotations:
    for key, value in new:
        old = with_annotation(old, key, value)
    return old


class BlockBuilder:
    def __init__(self, name: str, state: FunctionState, place: Location) -> None:
        self.name = name
        self.axes: list[Axis] = []
        self.allocs: list[Buffer] = []
        self.annotations: Annotations = ()
        self.init: Stmt | None = None
        # The header runs before the body, so there it sees the values of these, not their names.
        self.bindings: dict[Var, Expr] = {}
        self._state = state
        self._place = place
        self._predicate: Expr = TRUE
        self._regions: dict[bool, list[Region]] = {}
        self._declared_at: dict[bool, Location] = {}

    def before_body(self, expr: Expr, place: Location, may_load: bool = False) -> Expr:
        """`expr` without the local bindings made directly in this block."""
        self._state.checked(expr, place)
        while used := [var for var in visit.variables(expr) if var in self.bindings]:
            for var in used:
                if not (may_load or var in self._state.inlinable) and visit.loads(
                    self.bindings[var]
                ):
                    raise ScriptError(
                        f"{var.name} is read from memory in the block's body, which runs after "
                        "this; bind it before the block, or write its value here"
                    )
            expr = self._state.checked(visit.substitute_expr(expr, self.bindings), place)
        return expr

    def _outside(self, expr: Expr, place: Location) -> Expr:
        """`expr` in terms of what is around the block."""
        values: Mapping[Var, Expr] = {axis.var: axis.value for axis in self.axes}
        expr = self.before_body(expr, place)
        if any(load.buffer in self.allocs for load in visit.loads(expr)):
            raise ScriptError("a block's header cannot read a buffer that the block allocates")
        if values.keys().isdisjoint(visit.variables(expr)):
            return expr
        return self._state.checked(visit.substitute_expr(expr, values), place)

    def add_axis(self, name: str, spec: AxisSpec, place: Location) -> Expr:
        """Add an axis that counts from zero, and return what its name stands for."""
        state = self._state
        meaning: Expr
        if spec.domain is None:
            counter = state.counters.get(state.checked(spec.value, place))
            if counter is None:
                raise ScriptError(
                    f"T.axis.remap takes loop variables, and `{spec.value}` is not one; "
                    "write T.axis.spatial(extent, value) or T.axis.reduce(extent, value)"
                )
            var = Var(name, counter.var.dtype, is_count=True)
            extent, value = counter.extent, self._outside(counter.var, place)
            meaning = visit.substitute_expr(spec.value, {counter.var: var})
        else:
            start, stop = (self._outside(bound, place) for bound in spec.domain)
            extent = difference(stop, start)
            var = Var(name, spec.dtype or counter_dtype(extent), is_count=True)
            if spec.dtype is None:
                extent = make.cast(var.dtype, extent)
            value = make.cast(var.dtype, difference(self._outside(spec.value, place), start))
            meaning = make.add(var, make.cast(var.dtype, start))
        if not state.loop_dependent.isdisjoint(visit.variables(extent)):
            raise ScriptError(
                f"the extent of axis {name}, `{extent}`, changes from one iteration to the next; "
                "give it the largest extent, as in T.axis.spatial(n, i)"
            )
        if isinstance(extent, Const) and extent.value < 0:
            raise ScriptError(f"the extent of axis {name} cannot be negative, but is {extent}")
        self.axes.append(Axis(var, spec.kind, extent, value))
        state.ranges = state.ranges_under(var, extent)
        state.visible.add(var)
        state.varying.add(var)
        state.counters[meaning] = Counter(var, extent)
        if value in state.thread_indices:
            state.thread_indices.add(var)
        return meaning

    def add_condition(self, condition: Expr, place: Location) -> None:
        combined = make.binary("and", self._predicate, self._outside(condition, place))
        self._predicate = self._state.checked(combined, place)

    def add_regions(self, declaration: Regions, place: Location) -> None:
        def settled(exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
            return tuple(self.before_body(expr, place, may_load=True) for expr in exprs)

        self._declared_at.setdefault(declaration.is_write, place)
        regions = self._regions.setdefault(declaration.is_write, [])
        for region in declaration.regions:
            self._state.check_buffer(region.buffer)
            regions.append(Region(region.buffer, settled(region.starts), settled(region.extents)))

    def set_init(self, init: Stmt, place: Location) -> None:
        if self.init is not None:
            raise ScriptError("a block has only one T.init")
        if self.bindings and not self.bindings.keys().isdisjoint(visit.variables_in(init)):
            for var in self.bindings.keys() & self._state.inlinable:
                if is_used_after_store([init], var, self.before_body(var, place, may_load=True)):
                    raise ScriptError(f"T.init runs before {var.name} is read, and may change it")
            init = visit.map_exprs(init, lambda expr: self._in_init(expr, place))
        self.init = init

    def _in_init(self, expr: Expr, place: Location) -> Expr:
        used = [var for var in visit.variables(expr) if var in self.bindings]
        return visit.substitute_expr(expr, {var: self.before_body(var, place) for var in used})

    def finish(self, body: Stmt) -> Block:
        reads, writes = (
            tuple(dict.fromkeys(region.buffer for region in self._regions.get(is_write, ())))
            for is_write in (False, True)
        )
        self._check_declarations(body, reads, writes)
        block = Block(
            self.name,
            tuple(self.axes),
            body,
            self.init,
            self._predicate,
            tuple(self.allocs),
            self.annotations,
            reads,
            writes,
        )
        self._state.declared[block.uid] = [
            (is_write, region) for is_write, regions in self._regions.items() for region in regions
        ]
        self._state.visible.difference_update((axis.var for axis in self.axes), self.allocs)
        self._state.placed(block, self._place)
        return block

    def _check_declarations(
        self, body: Stmt, reads: tuple[Buffer, ...], writes: tuple[Buffer, ...]
    ) -> None:
        """Every buffer used is named. Whether the regions cover the uses is checked later."""
        if not self._declared_at:
            return
        contents = body if self.init is None else seq([self.init, body])
        blocks = (stmt for stmt in visit.walk(contents) if isinstance(stmt, Block))
        private = [*self.allocs, *(buffer for block in blocks for buffer in block.allocs)]
        outputs = [] if self.init is None else visit.buffers_written(self.init)
        for is_write, place in self._declared_at.items():
            if not self._regions[is_write]:  # TVM's way to say nothing.
                continue
            clause = "writes" if is_write else "reads"
            used = visit.buffers_written(contents) if is_write else visit.buffers_read(contents)
            allowed = {*private, *(writes if is_write else (*reads, *outputs))}
            for buffer in used:
                if buffer not in allowed:
                    raise place.error(
                        f'block "{self.name}" {clause} {buffer.name}, but T.{clause} leaves it '
                        f"out; add it, or delete T.{clause} to have it inferred"
                    )
