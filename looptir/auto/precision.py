"""Changing the dtypes of a function's matrix products, which no schedule may do."""

from __future__ import annotations

from dataclasses import replace

from looptir.driver.schedule import Schedule
from looptir.ir import make, visit
from looptir.ir.dtype import DType, as_dtype
from looptir.ir.errors import ArgumentError, ScheduleError, ScriptError
from looptir.ir.expr import TRUE, Binary, Buffer, Cast, Const, Expr, Load, Select, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Axis, AxisKind, Block, For, Stmt, Store, seq, statements
from looptir.ir.symbolic import counter_dtype


def with_precision(
    func: PrimFunc, precision: object = None, reduce_precision: object = None
) -> PrimFunc:
    """`func`, with the factors of its matrix products rounded to `precision`, and their sums kept
    in `reduce_precision`. The arguments keep their dtypes, and so does all other arithmetic.

    `precision="tf32"` keeps float32 in memory, and lets tensor cores cut it short.
    """
    if not isinstance(func, PrimFunc):
        raise ArgumentError(f"with_precision takes a PrimFunc, not {type(func).__name__}")
    if isinstance(precision, str) and precision == "tf32":
        func, precision = func.with_attr("allow_tf32", True), None
    factors, sums = _float("precision", precision), _float("reduce_precision", reduce_precision)
    if sums is not None and sums.is_fp8:
        raise ArgumentError(f"reduce_precision needs 16 bits or more, which {sums} has not")
    if factors is None and sums is None:
        return func
    return _Rewriter(_with_whole_products(func), factors, sums).rewritten()


def _with_whole_products(func: PrimFunc) -> PrimFunc:
    """`sum(a * b)` is two blocks, and shows as a matrix product only once they are one."""
    for block in (node for node in visit.walk(func.body) if isinstance(node, Block)):
        value = block.body.value if isinstance(block.body, Store) else None
        if block.init is not None or not isinstance(value, Binary) or value.op != "*":
            continue
        sch = Schedule(func)
        try:
            sch.compute_inline(sch.get_block(block.name))
        except ScheduleError:
            continue
        if _count_products(sch.func) > _count_products(func):
            func = sch.func
    return func


def _count_products(func: PrimFunc) -> int:
    blocks = (node for node in visit.walk(func.body) if isinstance(node, Block))
    return sum(_product(block) is not None for block in blocks)


def _float(role: str, spelling: object) -> DType | None:
    try:
        dtype = None if spelling is None else as_dtype(spelling)
    except ScriptError as error:
        raise ArgumentError(f"{role}: {error}") from None
    if dtype is not None and not dtype.is_float:
        raise ArgumentError(f'{role} is a float dtype such as "float16", not {dtype}')
    return dtype


def _product(block: Block) -> tuple[Store, Expr, Expr] | None:
    """The store and the factors, if the block sums products and each has an axis of its own."""
    if not isinstance(store := block.body, Store) or not store.buffer.dtype.is_float:
        return None
    if not isinstance(store.value, Binary) or store.value.op != "+":
        return None
    written = visit.variables(*store.indices)
    for total, term in ((store.value.a, store.value.b), (store.value.b, store.value.a)):
        term = term.value if isinstance(term, Cast) else term
        if total == Load(store.buffer, store.indices) and isinstance(term, Binary):
            left, right = visit.variables(term.a), visit.variables(term.b)
            # A sum of squares, as in a norm, has no such axis and keeps its precision.
            if term.op == "*" and (left & right) - written and (left ^ right) & written:
                return store, term.a, term.b
    return None


class _Rewriter:
    def __init__(self, func: PrimFunc, factors: DType | None, sums: DType | None) -> None:
        self._func, self._factors, self._sums = func, factors, sums
        self._outer = {*func.buffers, *func.body.allocs}
        blocks = (node for node in visit.walk(func.body) if isinstance(node, Block))
        self._names = {named.name for named in self._outer} | {block.name for block in blocks}
        self._allocs: list[Buffer] = []
        self._nests: list[Stmt] = []
        self._rounded: dict[Buffer, Buffer] = {}  # the copies that are up to date

    def rewritten(self) -> PrimFunc:
        root = self._func.body
        for nest in statements(root.body):
            self._add(nest)
        root = replace(root, body=seq(self._nests), allocs=(*root.allocs, *self._allocs))
        return replace(self._func, body=root)

    def _add(self, nest: Stmt) -> None:
        changing = set(visit.buffers_written(nest))
        after = []
        for block in (node for node in visit.walk(nest) if isinstance(node, Block)):
            if (found := _product(block)) is None:
                continue
            store, *factors = found
            total = store.buffer
            dtype = self._sums or total.dtype
            a, b = (make.cast(dtype, self._factor(factor, changing)) for factor in factors)
            init = block.init
            if dtype != total.dtype:
                self._require_whole(block, store, nest)
                assert isinstance(init, Store)
                total = self._twin(total, dtype)
                init = Store(total, init.indices, make.cast(dtype, init.value))
                after.append(_converting(total, store.buffer, self._fresh(f"{block.name}_out")))
            value = make.add(Load(total, store.indices), make.mul(a, b))
            body = Store(total, store.indices, value)
            new = replace(block, body=body, init=init, read_order=(), write_order=())
            nest = visit.replace_at(_path(nest, block), new)
        self._nests += [nest, *after]
        self._rounded = {old: new for old, new in self._rounded.items() if old not in changing}

    def _factor(self, factor: Expr, changing: set[Buffer]) -> Expr:
        """The factor, rounded. Where it can be, the rounding is a block in front of the nest."""
        dtype = self._factors
        if dtype is None or not factor.dtype.is_float or factor.dtype.bits <= dtype.bits:
            return factor
        match factor:
            case Cast(_, inner) if inner.dtype.is_float:
                return self._factor(inner, changing)
            case Select(condition, inside, Const() as outside):
                inside = self._factor(inside, changing)
                return make.select(condition, inside, make.cast(dtype, outside))
            case Load(buffer, indices) if buffer in self._outer and buffer not in changing:
                if buffer not in self._rounded:
                    self._rounded[buffer] = twin = self._twin(buffer, dtype)
                    self._nests.append(_converting(buffer, twin, twin.name))
                return Load(self._rounded[buffer], indices)
        return make.cast(dtype, factor)

    def _require_whole(self, block: Block, store: Store, nest: Stmt) -> None:
        """A sum can move to another buffer if its nest does nothing else, and fills it."""
        spatial = {axis.var: axis.extent for axis in block.axes if axis.kind is AxisKind.SPATIAL}
        extents = [spatial.pop(i, None) if isinstance(i, Var) else None for i in store.indices]
        loops = {node.var: node.extent for node in visit.walk(nest) if isinstance(node, For)}
        is_whole = extents == list(store.buffer.shape) and block.predicate == TRUE
        is_alone = all(isinstance(node, For) for node in _path(nest, block)[:-1])
        covers = {axis.value: axis.extent for axis in block.axes} == loops
        if not (is_whole and is_alone and covers and isinstance(block.init, Store)):
            raise ArgumentError(
                f'reduce_precision cannot change the sum in block "{block.name}", which must have '
                f"a T.init() and a plain nest of its own that fills {store.buffer.name}; "
                f"declare {store.buffer.name} as {self._sums} in the script"
            )

    def _twin(self, buffer: Buffer, dtype: DType) -> Buffer:
        self._allocs.append(Buffer(self._fresh(f"{buffer.name}_{dtype}"), buffer.shape, dtype))
        return self._allocs[-1]

    def _fresh(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def _path(nest: Stmt, block: Block) -> tuple[Stmt, ...]:
    return visit.path_to(nest, lambda node: node is block)


def _converting(source: Buffer, target: Buffer, name: str) -> Stmt:
    axes, loops = [], []
    for number, size in enumerate(source.shape):
        dtype = counter_dtype(size)
        loop, extent = Var(f"i{number}", dtype), make.cast(dtype, size)
        axes.append(Axis(Var(f"v_i{number}", dtype), AxisKind.SPATIAL, extent, loop))
        loops.append((loop, extent))
    index = tuple(axis.var for axis in axes)
    store = Store(target, index, make.cast(target.dtype, Load(source, index)))
    nest: Stmt = Block(name, tuple(axes), store)
    for loop, extent in reversed(loops):
        nest = For(loop, extent, nest)
    return nest
