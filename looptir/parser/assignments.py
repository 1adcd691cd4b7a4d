"""Reads assignments: stores, local bindings, and the declarations of axes, sizes and buffers."""

from __future__ import annotations

import abc
import ast
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from looptir.ir import make, visit
from looptir.ir.builder.operators import (
    BufferView,
    Region,
    Symbolic,
    describe,
    element_dtype,
    lane,
    lanes_of,
    to_dtype,
    to_expr,
    without_lanes,
)
from looptir.ir.dtype import HANDLE
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Buffer, Call, Const, Expr, Load, Var
from looptir.ir.function import shape_variables
from looptir.ir.lowered.foreign import has_effects
from looptir.ir.stmt import Barrier, Block, For, Let, LoopKind, Reach, Stmt, Store, seq
from looptir.ir.text.limits import MAX_STATEMENT_DEPTH
from looptir.parser import constructs
from looptir.parser.blocks import BlockBuilder
from looptir.parser.buffers import alias, constant_table, make_buffer, match_region
from looptir.parser.constructs import (
    BufferSpec,
    Construct,
    Declared,
    MetaValue,
    NewSize,
    ScalarType,
)
from looptir.parser.evaluator import ENDED, Evaluator, as_value, name_of
from looptir.parser.extern import pointed_at, pointer_attribute
from looptir.parser.folding import apply_operator
from looptir.parser.state import (
    SHUFFLE,
    FunctionState,
    InlinableLet,
    Location,
    is_used_after_store,
    loads_in,
)
from looptir.parser.threads import exchange, has_shuffle


@dataclass(frozen=True, slots=True)
class _OpenLet:
    """A binding whose body is the rest of the statements being read."""

    var: Var | None  # None for a load inside a Python object, where no variable can replace it
    value: Expr
    place: Location
    optional: bool = False  # one of a value's two precisions (see `Symbolic`), kept if it is read


class AssignmentReader(abc.ABC):
    def __init__(self, evaluator: Evaluator, state: FunctionState, node: ast.FunctionDef) -> None:
        self.evaluator = evaluator
        self.state = state
        self.node: ast.stmt | ast.arg = node
        self.root = self.block = BlockBuilder("root", state, self.place)
        self.in_header = True  # directly in the block, not in a loop or a branch of it
        self.pending: list[Stmt | _OpenLet] = []
        self._depth = 0
        self._open_sizes: set[Var] = set()
        self._matched: dict[Var, BufferView] = {}  # by the handle
        self._tables: set[Buffer] = set()
        self.rest = contextlib.ExitStack()  # of what is around the rest of the statements

    @property
    def place(self) -> Location:
        return Location(self.evaluator.source, self.node)

    def checked(self, expr: Expr) -> Expr:
        return self.state.checked(expr, self.place)

    def emit(self, stmt: Stmt) -> None:
        self.pending.append(self.state.placed(stmt, self.place))

    def header(self, what: str, root_too: bool = False) -> BlockBuilder:
        """The block that a header statement belongs to."""
        if not self.in_header or (self.block is self.root and not root_too):
            where = "the function's body or " if root_too else ""
            raise ScriptError(f"{what} must be directly in {where}a `with T.block(...):`")
        return self.block

    @contextlib.contextmanager
    def sequence(self, in_header: bool = False) -> Iterator[list[Stmt]]:
        """Gather the statements read meanwhile. Afterwards the list holds them, as one."""
        around = self.pending, self.in_header, self._depth, self.rest
        self.pending, self.in_header = [], in_header
        self._descend()
        result: list[Stmt] = []
        with contextlib.ExitStack() as self.rest:
            yield result
        rest: list[Stmt] = []
        for item in reversed(self.pending):
            if isinstance(item, _OpenLet):
                rest = self._closed(item, rest[::-1])[::-1]
            else:
                rest.append(item)
        result.append(seq(rest[::-1]))
        self.pending, self.in_header, self._depth, self.rest = around

    def _closed(self, let: _OpenLet, body: list[Stmt]) -> list[Stmt]:
        state, var = self.state, let.var
        if var is None:
            state.budget.spend(len(body))
            if is_used_after_store(body, let.value, let.value):
                raise let.place.error(
                    f"this value keeps `{let.value}`, which is used after a store may have changed "
                    "it; bind that to a name of its own first"
                )
            return body
        state.visible.remove(var)
        if let.optional:
            state.budget.spend(len(body))
            if var not in visit.variables_in(seq(body)):
                return body
        if var in state.inlinable and not is_used_after_store(body, var, let.value):
            state.budget.spend(len(body))
            return [self._substituted(stmt, {var: let.value}) for stmt in body]
        return [state.placed(Let(var, let.value, seq(body)), let.place)]

    def _substituted(self, stmt: Stmt, values: Mapping[Var, Expr]) -> Stmt:
        """`visit.substitute`, which also keeps what the state knows of each statement."""
        state = self.state

        def changed(exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
            new = tuple(visit.substitute_expr(expr, values) for expr in exprs)
            state.budget.spend_on([a for a, b in zip(new, exprs, strict=True) if a is not b], 1)
            return new

        if isinstance(stmt, Block):
            state.declared[stmt.uid] = [
                (is_write, Region(region.buffer, changed(region.starts), changed(region.extents)))
                for is_write, region in state.declared[stmt.uid]
            ]
        new = visit.map_children(stmt, lambda child: self._substituted(child, values))
        new = visit.with_own_exprs(new, changed(visit.own_exprs(new)))
        place = state.places.pop(id(stmt), None)
        return state.placed(new, place) if place else new

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_STATEMENT_DEPTH:
            raise ScriptError(
                f"loops, blocks, branches, local bindings and macros may nest "
                f"{MAX_STATEMENT_DEPTH} deep in all"
            )

    def let(self, name: str, value: Expr, double: Expr | None = None) -> Symbolic:
        if (count := lanes_of(value)) > 1:
            return Symbolic(self._held(name, value, count) if visit.loads(value) else value)
        self._descend()
        return Symbolic(*self._open_both(name, value, double))

    def _held(self, name: str, vector: Expr, count: int) -> Load:
        """A vector, as it is now."""
        buffer = Buffer(name, (Const(count),), vector.dtype, "local")
        self.block.allocs.append(buffer)
        self.state.visible.add(buffer)
        self.store(held := Load(buffer, (lane(count),)), vector)
        return held

    def _open_both(self, name: str, value: Expr, double: Expr | None) -> tuple[Var, Var | None]:
        if double is None:
            return self._open(name, value), None
        return self._open(name, value, optional=True), self._open(name, double, optional=True)

    def _open(self, name: str, value: Expr, optional: bool = False) -> Var:
        var, state = Var(name, self.checked(value).dtype, make.is_count(value)), self.state
        self.pending.append(_OpenLet(var, value, self.place, optional))
        state.visible.add(var)
        if self.in_header:
            self.block.bindings[var] = value
        if state.varies(value):
            state.varying.add(var)
        if not state.loop_dependent.isdisjoint(visit.variables(value)):
            state.loop_dependent.add(var)
        return var

    def evaluated(self, name: str, value: object, bind: bool = False) -> object:
        """`value`, with what it reads from memory as it is now, whatever is stored later.

        Unless `bind` asks for one, a binding is left only where a store makes it necessary.
        """
        match value:
            case Symbolic(expr=expr) if expr.dtype != HANDLE:
                self.state.budget.spend_on(expr)
                effects = any(map(has_effects, visit.walk_expr(expr)))
                if not effects and not visit.loads(expr):
                    return value
                if bind or effects or lanes_of(expr) > 1:
                    return self.let(name, expr, value.double)
                var, double = self._open_both(name, expr, value.double)
                self.state.inlinable.update(filter(None, (var, double)))
                return InlinableLet(var, expr, double)
            case Region(buffer, starts, extents):
                return Region(buffer, self.settled(name, starts), self.settled(name, extents))
            case slice(start=start, stop=stop, step=step):
                return slice(*(self.evaluated(name, part, bind) for part in (start, stop, step)))
            case tuple() | list() if type(value) in (tuple, list):
                return type(value)(self.evaluated(name, member, bind) for member in value)
            case dict() if type(value) is dict:
                return {key: self.evaluated(name, member) for key, member in value.items()}
        self.pending += (_OpenLet(None, load, self.place) for load in loads_in(value))
        return value

    def settled(self, name: str, exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(
            to_expr(self.evaluated(name, Symbolic(expr))) if visit.loads(expr) else expr
            for expr in exprs
        )

    def assignment(self, node: ast.Assign | ast.AugAssign | ast.AnnAssign) -> None:
        evaluate = self.evaluator.evaluate
        if node.value is None:
            raise ScriptError("a local binding needs a value; declare a size as `n = T.int32()`")
        value = evaluate(node.value)
        if isinstance(value, constructs.AtomicUpdate):
            value = self._fetched(node, value.store)
        elif self.state.bound and isinstance(value, Symbolic) and has_shuffle(value.expr):
            self.state.budget.spend_on(value.expr)
            value = Symbolic(visit.rewrite_expr(value.expr, self._shuffled))
        if isinstance(node, ast.AugAssign):
            operands = as_value(evaluate(node.target)), as_value(value)
            if isinstance(operands[0], list | dict | set):
                raise ScriptError("a script cannot change a list in place; write `x = x + [...]`")
            with self._python_errors():
                new = apply_operator(type(node.op), *operands, self.state.budget)
                if isinstance(node.target, ast.Subscript):
                    _refuse_lost_fraction(operands[0], new)
                self._assign(node.target, new)
        elif isinstance(node, ast.AnnAssign):
            annotation = evaluate(node.annotation)
            if isinstance(annotation, NewSize):
                annotation = ScalarType(annotation.dtype)
            if not isinstance(annotation, ScalarType):
                raise ScriptError("a local binding's annotation is a type such as T.int32")
            typed = to_dtype(element_dtype(annotation), value)
            self.evaluator.set_name(node.target, self.let(name_of(node.target), typed))
        elif len(node.targets) != 1:
            raise ScriptError("write one assignment for each target")
        elif isinstance(node.value, ast.GeneratorExp) and isinstance(node.targets[0], ast.Name):
            raise ScriptError("Python would run this generator later; write a list, in [...]")
        elif isinstance(value, MetaValue):
            self.evaluator.unpack(node.targets[0], value.value, self._hold)
        else:
            if isinstance(node.targets[0], ast.Tuple | ast.List):
                value = self._read_first(node.targets[0], value)
            declares = _is_made_of_calls(node.value)
            self.evaluator.unpack(
                node.targets[0], value, self._declare if declares else self._assign
            )

    def _shuffled(self, expr: Expr) -> Expr:
        if not isinstance(expr, Call) or expr.op != SHUFFLE:
            return expr
        offer, taken = exchange(expr, self.state)
        self.block.allocs.append(offer.buffer)
        self.state.visible.add(offer.buffer)
        self.store(Load(offer.buffer, offer.indices), offer.value)
        self.emit(Barrier(Reach.GROUP))
        return taken

    def _fetched(self, node: ast.Assign | ast.AugAssign | ast.AnnAssign, store: Store) -> Symbolic:
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        name = target.id if isinstance(target, ast.Name) else "old"
        self.checked(store.value)
        old = self.let(name, Load(store.buffer, store.indices))
        self.emit(store)
        return old

    @contextlib.contextmanager
    def _python_errors(self) -> Iterator[None]:
        try:
            yield
        except (ArithmeticError, TypeError, ValueError) as error:
            raise ScriptError(f"{type(error).__name__}: {error}") from error

    def _read_first(self, target: ast.expr, value: object) -> object:
        """In `A[0], A[1] = A[1], A[0]`, Python reads everything before it stores anything."""
        stores = any(isinstance(part, ast.Subscript) for part in ast.walk(target))
        return self.evaluated("value", value, bind=True) if stores else value

    def _hold(self, target: ast.expr, value: object) -> None:
        self._rebind(target, self.evaluated(name_of(target), value))

    def _declare(self, target: ast.expr, value: object) -> None:
        if isinstance(value, NewSize):
            var = Var(name_of(target), value.dtype, is_count=value.dtype.is_integer)
            self.evaluator.set_name(target, self._new_size(var))
        else:
            self._assign(target, value)

    def _new_size(self, var: Var) -> Symbolic:
        self._open_sizes.add(var)
        return Declared(var)

    def _assign(self, target: ast.expr, value: object) -> None:
        if isinstance(target, ast.Subscript):
            self._store(target, value)
            return
        name, set_name = name_of(target), self.evaluator.set_name
        match value:
            case constructs.AxisSpec():
                meaning = self.header("T.axis").add_axis(name, value, self.place)
                old = self.evaluator.scopes.meaning(name)
                same = isinstance(old, Symbolic) and old.expr == value.value  # as in `i = axis(i)`
                self.evaluator.scopes.bind(name, Symbolic(meaning), private=same)
            case constructs.Allocation():
                set_name(target, self.allocate(name, value))
            case BufferSpec():
                set_name(target, self.allocate(name, constructs.Allocation(value, in_place=True)))
            case constructs.Launch():
                set_name(target, self.launch(value, name))
            case constructs.Match(Region() as region, spec):
                set_name(target, self._match_region(name, region, spec))
            case constructs.Match(Var() as handle, spec):
                set_name(target, self._match_handle(name, handle, spec))
            case MetaValue(inner):
                self._hold(target, inner)
            case Construct():
                raise ScriptError(f"this belongs in `{value.usage}`")
            case Symbolic(expr=Var() | Const()):
                self._rebind(target, value)
            case Symbolic(expr=expr) if expr.dtype == HANDLE and has_effects(expr):
                raise ScriptError("this call has no result; give it a dtype, or T.evaluate it")
            case Symbolic():
                self._rebind(target, self.let(name, value.expr, value.double))
            case _:
                self._rebind(target, self.evaluated(name, value, bind=True))

    def _rebind(self, target: ast.expr, value: object) -> None:
        name = name_of(target)
        if name != "_" and self.evaluator.scopes.is_outer(name):
            raise ScriptError(
                f"`{name}` was bound outside this loop, block or branch, and a binding cannot be "
                f"updated; to accumulate, use a buffer (`{name} = T.alloc_buffer((), dtype, "
                f'scope="local")`, then `{name}[()]`), or else choose a new name'
            )
        self.evaluator.set_name(target, value)

    def _store(self, target: ast.Subscript, value: object) -> None:
        owner = self.evaluator.evaluate(target.value)
        if not isinstance(owner, BufferView):
            raise ScriptError(f"only a buffer's elements can be assigned, not {describe(owner)}'s")
        with self.evaluator.source.blame(target):
            element = owner[self.evaluator.evaluate(target.slice)]
            load = to_expr(element)
        assert isinstance(load, Load)
        if owner.buffer in self._tables:
            raise ScriptError(f"{owner.name} holds constants; copy it to a T.alloc_buffer first")
        self.store(load, to_dtype(owner.dtype, value))

    def store(self, element: Load, value: Expr) -> None:
        buffer, count = element.buffer, lanes_of(element, value)
        if count == 1:
            self.checked(element)
            self.emit(Store(buffer, element.indices, self.checked(value)))
            return
        if lanes_of(element) == 1:
            raise ScriptError(f"a vector of {count} lanes is stored to one element; index a slice")
        if any(load.buffer is buffer for load in visit.loads(*element.indices)):
            raise ScriptError(f"a vector's indices read {buffer.name}; bind them to a name first")
        if any(load.buffer is buffer and load != element for load in visit.loads(value)):
            value = self._held("vector", value, count)  # All lanes read before any is stored.
        var = Var("lane", is_count=True)
        self.state.visible.add(var)
        *indices, value = (
            self.checked(visit.substitute_expr(expr, {lane(count): var}))
            for expr in (*element.indices, value)
        )
        self.state.check_buffer(buffer)
        self.emit(For(var, Const(count), Store(buffer, tuple(indices), value), LoopKind.VECTORIZED))

    @abc.abstractmethod
    def launch(self, launch: constructs.Launch, name: str) -> Symbolic: ...

    def allocate(self, name: str, allocation: constructs.Allocation) -> BufferView:
        spec = allocation.spec
        if allocation.in_place and (data := spec.options.get("data")) is not None:
            return self._declared(name, data, replace(spec, options={**spec.options, "data": None}))
        if allocation.in_place and not self.in_header:
            self.rest.enter_context(self.opened_block(name))
        view = self.define_buffer(name, spec)
        self.block.allocs.append(view.buffer)
        if allocation.values is not None:
            self._tables.add(view.buffer)
            self.emit(constant_table(view.buffer, allocation.values))
        return view

    @contextlib.contextmanager
    def opened_block(self, name: str) -> Iterator[None]:
        """Make a block of the statements read meanwhile."""
        outer, self.block = self.block, BlockBuilder(name, self.state, self.place)
        with self.sequence(in_header=True) as collected:
            yield
        self.pending.append(self.block.finish(collected[0]))
        self.block = outer

    def _declared(self, name: str, data: object, spec: BufferSpec) -> BufferView:
        """A buffer in the memory that `data` points to."""
        match data:
            case Symbolic(expr=Var() as handle) if handle.dtype == HANDLE:
                if handle not in self._matched:
                    return self._match_handle(name, handle, spec)
                data = self._matched[handle]
            case Symbolic(expr=pointer) if corner := pointed_at(data):
                self.checked(pointer)
                data = BufferView(corner.buffer)
        if not isinstance(data, BufferView):
            raise ScriptError(
                f"data= is a handle, T.allocate's result or A.data, not {describe(data)}"
            )
        self.state.aliased.add(data.buffer)
        return alias(name, data, spec)

    def define_buffer(self, name: str, spec: BufferSpec) -> BufferView:
        def settle(size: Expr) -> Expr:
            size = self.block.before_body(size, self.place)
            if self.state.varies(size):
                raise ScriptError(
                    f"the shape of {name} has `{size}`, which changes as the function runs; "
                    "give it the largest size that it needs"
                )
            return size

        if spec.shape is None:
            raise ScriptError(f"{name} needs a shape")
        dtype, lanes = without_lanes(spec.dtype)
        buffer = make_buffer(name, replace(spec, dtype=dtype), self._named_size, settle)
        shape = buffer.shape
        if lanes > 1:
            buffer = replace(buffer, shape=(*shape, Const(lanes)))
        self.state.visible.add(buffer)
        for var in visit.variables(getattr(spec.options.get("elem_offset"), "expr", Const(0))):
            self.state.offsets[var] = to_expr(pointer_attribute(BufferView(buffer), "elem_offset"))
        if lanes > 1:
            return alias(name, BufferView(buffer), BufferSpec(shape, spec.dtype, {}))
        return BufferView(buffer)

    def _named_size(self, name: str) -> object:
        names = self.evaluator.scopes.tables[0]
        if not name.isidentifier():
            raise ScriptError(f"a size written as a string is one name, not {describe(name)}")
        if names.get(name, ENDED) is ENDED:
            names[name] = self._new_size(Var(name, is_count=True))
        return names[name]

    def _match_handle(self, name: str, handle: Var, spec: BufferSpec) -> BufferView:
        params = self.state.params
        if handle not in params:
            raise ScriptError(f"the handle {handle.name} is already matched, or is no parameter")
        view = self.define_buffer(name, spec)
        for var in shape_variables(view.buffer):
            if var in self.state.visible and var not in params:
                raise ScriptError(f"a parameter's shape cannot use the local binding {var.name}")
        params[params.index(handle)] = view.buffer
        self._matched[handle] = view
        return view

    def _match_region(self, name: str, region: Region, spec: BufferSpec) -> BufferView:
        self.state.check_buffer(region.buffer)
        for expr in (*region.starts, *region.extents):
            self.checked(expr)
        starts = tuple(
            self.let(f"{name}_start", start).expr if visit.loads(start) else start
            for start in region.starts
        )
        unused = self._open_sizes.difference(self.state.sizes)
        extents = self.settled(f"{name}_size", region.extents)
        view, solved = match_region(name, Region(region.buffer, starts, extents), spec, unused)
        for scope in self.evaluator.scopes.tables if solved else ():
            for key, meaning in scope.items():
                if isinstance(meaning, Symbolic) and isinstance(meaning.expr, Var):
                    scope[key] = Symbolic(solved.get(meaning.expr, meaning.expr), meaning.double)
        return view


def _refuse_lost_fraction(old: object, new: object) -> None:
    if isinstance(old, Symbolic) and to_expr(new).dtype.is_float and not old.dtype.is_float:
        raise ScriptError(
            f"updating {describe(old)} with a float would drop the fraction; give the buffer a "
            "float dtype, or convert the value first with .astype()"
        )


def _is_made_of_calls(node: ast.expr) -> bool:
    """Whether a size in this value is new, as in `m, n = T.int32(), T.int32()`."""
    if isinstance(node, ast.Tuple | ast.List):
        return all(map(_is_made_of_calls, node.elts))
    return isinstance(node, ast.Call) and all(isinstance(x, ast.Constant) for x in node.args)
