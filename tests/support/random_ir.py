"""Random functions that use every form of the IR. They are well scoped, but mean nothing."""

import contextlib
import math
import random

from looptir.ir import layout, make
from looptir.ir.dtype import ELEMENT_TYPES, INT16, INT32, INT64
from looptir.ir.errors import ScriptError
from looptir.ir.expr import COMPARISONS, TRUE, Buffer, Const, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Axis, AxisKind, Block, For, If, Let, LoopKind, Store, seq

NAMES = ("i", "i", "i_1", "A", "A_handle", "B.rf", "T", "range", "for", "", "2x", "ﬁ", "é", "_")
BLOCK_NAMES = ("root", "C", "A_shared.dyn", "", 'quo"te\n', "é")
OPERATORS = (
    *("+", "-", "*", "/", "//", "%", "truncdiv", "truncmod", "min", "max"),
    *("<<", ">>", "&", "|", "^", "and", "or", *COMPARISONS),
)
CALLS = {**make.FLOAT_FUNCTIONS, "abs": 1, "~": 1, "isnan": 1, "isinf": 1, "raster_row": 4}
NUMBERS = (0, 1, -1, 2, -7, 300, 2**31, -(2**63), 2**64 - 1, 0.1, -0.0, 1e-42, 1e300, -2.5)
ANNOTATIONS = ((), (), (("a", (1, ("x", -2.5))), ("b", True), ("c", math.inf)), (("é'", ()),))


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def constant(self):
        number = self.pick((*NUMBERS, math.inf, -math.inf, math.nan))
        return make.cast(self.pick(ELEMENT_TYPES), number)

    def expr(self, scope, depth=3):
        while True:
            with contextlib.suppress(ScriptError):  # The constructors refuse ill-typed draws.
                return self._expr(scope, depth)

    def _expr(self, scope, depth):
        def part():
            return self.expr(scope, depth - 1)

        if depth <= 0:
            variables = [thing for thing in scope if isinstance(thing, Var)]
            return self.pick((self.constant(), Const(self.pick((3, -3))), *variables[-3:]))
        match self.random.randrange(12):
            case 0:
                return self.load(scope, depth - 1)
            case 1:
                return make.cast(self.pick(ELEMENT_TYPES), part())
            case 2:
                return make.select(part(), part(), part())
            case 3:
                return self.pick((make.negate, make.logical_not))(part())
            case 4:
                op = self.pick(list(CALLS))
                return make.call(op, *(self.expr(scope, depth - 2) for _ in range(CALLS[op])))
            case 5:
                return make.reinterpret(self.pick(ELEMENT_TYPES), part())
            case 6:
                return self.expr(scope, 0)
        return make.binary(self.pick(OPERATORS), part(), part())

    def integer(self, scope, depth=1):
        expr = self.expr(scope, depth)
        return expr if expr.dtype.is_integer else make.cast(INT32, expr)

    def load(self, scope, depth):
        buffer = self.pick([thing for thing in scope if isinstance(thing, Buffer)])
        return Load(buffer, tuple(self.integer(scope, depth) for _ in buffer.shape))

    def size(self):
        return self.pick((Const(4), Const(4), Const(0), Const(4, INT64), self.symbolic_size))

    def buffer(self):
        shape = tuple(self.size() for _ in range(self.random.randrange(3)))
        fragment = layout.fragment([(32, -1, 1)], [(2, -1, 32)])
        return Buffer(
            self.pick(NAMES),
            shape,
            self.pick(ELEMENT_TYPES),
            self.pick(("global", "shared.dyn")),
            self.pick((None, tuple(self.size() for _ in shape) or None)),
            self.pick((None, None, layout.swizzle(64, 32), layout.cyclic(), fragment)),
            self.pick(((), (layout.AxisAlign(0, 32, 8),))) if shape else (),
        )

    def counter(self, extent):
        return Var(self.pick(NAMES), self.pick((*[extent.dtype] * 5, INT64, INT16)))

    def body(self, scope, depth):
        return seq(self.stmt(scope, depth) for _ in range(self.pick((0, 1, 1, 1, 1, 2, 3))))

    def stmt(self, scope, depth):
        match self.random.randrange(7) if depth else 0:
            case 0:
                target = self.load(scope, 1)
                value = make.cast(target.dtype, self.expr(scope))
                return Store(target.buffer, target.indices, value)
            case 1:
                otherwise = self.pick((None, self.body(scope, depth - 1)))
                condition = make.as_condition(self.expr(scope))
                return If(condition, self.body(scope, depth - 1), otherwise)
            case 2:
                value = self.expr(scope, 2)
                var = Var(self.pick(NAMES), value.dtype)
                return Let(var, value, self.body([*scope, var], depth - 1))
            case 3 | 4:
                return self.block(scope, depth)
        extent = self.pick((self.size(), self.size(), self.integer(scope)))
        var = self.counter(extent)
        kind = self.pick((*LoopKind, *[LoopKind.SERIAL] * 10))
        thread = "threadIdx.x" if kind is LoopKind.THREAD_BINDING else None
        body = self.body([*scope, var], depth - 1)
        return For(var, extent, body, kind, thread, self.pick(ANNOTATIONS))

    def block(self, scope, depth):
        axes = []
        for _ in range(self.random.randrange(4)):
            extent = self.size()
            var = self.counter(extent)
            value = make.cast(var.dtype, self.integer(scope, self.pick((0, 0, 1))))
            axes.append(Axis(var, self.pick(list(AxisKind)), extent, value))
        allocs = tuple(self.buffer() for _ in range(self.pick((0, 0, 1))))
        inner = [*scope, *(axis.var for axis in axes), *allocs]
        buffers = [thing for thing in scope if isinstance(thing, Buffer)]
        return Block(
            self.pick(BLOCK_NAMES),
            tuple(axes),
            self.body(inner, depth - 1),
            self.pick((None, None, self.body(inner, 0))),
            self.pick((TRUE, make.as_condition(self.expr(scope, 2)))),
            allocs,
            self.pick(ANNOTATIONS),
            read_order=tuple(self.random.sample(buffers, self.random.randrange(3))),
            write_order=tuple(self.random.sample(buffers, self.random.randrange(3))),
        )

    def function(self):
        self.symbolic_size = Var(self.pick(NAMES))
        sized = Buffer(self.pick(NAMES), (self.symbolic_size,), INT32)
        params = [sized, self.buffer(), self.buffer(), Var("x", self.pick(ELEMENT_TYPES))]
        params += self.pick(([], [self.symbolic_size]))
        self.random.shuffle(params)
        allocs = tuple(self.buffer() for _ in range(self.random.randrange(2)))
        body = self.body([self.symbolic_size, *params, *allocs], 4)
        root = Block("root", (), body, allocs=allocs, annotations=self.pick(ANNOTATIONS))
        return PrimFunc(self.pick(NAMES), tuple(params), root, self.pick(ANNOTATIONS))


def random_function(seed):
    return Generator(seed).function()
