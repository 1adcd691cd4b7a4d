"""What lowering returns: flat kernels, and the plan for launching them as plain data.

A kernel's body has no blocks and no bound loops. Its buffers have one dimension, or none for a
mutable scalar. Hardware indices are calls without arguments, such as `Call("threadIdx.x")`. Index
arithmetic is already as wide as it must be, and uses `truncdiv` and `truncmod` where the operands
are proved non-negative and the divisor positive.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from looptir.ir.dtype import BOOL, INT64, DType
from looptir.ir.expr import Address, Buffer, Call, Const, Expr, Var
from looptir.ir.stmt import Stmt
from looptir.ir.visit import walk_expr

MAX_MAP_EXTENT = 2**31  # TMA's coordinates are signed 32-bit numbers.

FAST_EXP2, FAST_DIVIDE = "fast_exp2", "fast_divide"  # calls on float32, good to 2 ulp
# The special function unit's other instructions. "fast_" and each of these is a call on float32.
COARSE_FUNCTIONS = ("log2", "sin", "cos", "tanh", "sqrt", "rsqrt")
# `in_bounds(index, extent, &error_word[0], number)` is whether the index is in `range(extent)`. The
# first check to fail stores its number above the index's low `INDEX_BITS` bits.
IN_BOUNDS = "in_bounds"
INDEX_BITS = 48
# `no_error(&turns, &error_word[0])` counts a turn, and now and then looks at the error word.
NO_ERROR = "no_error"
FAILED = "an assertion failed: "  # begins what a check guards, if that is no buffer


def has_bounds_check(expr: Expr) -> bool:
    return any(isinstance(node, Call) and node.op == IN_BOUNDS for node in walk_expr(expr))


@dataclass(frozen=True, slots=True)
class Corners:
    """The part of each image that an im2col load walks through, innermost dimension first.

    Along a dimension of `n` pixels, it runs from `lower` to `n - 1 + upper`, both included.
    """

    lower: tuple[int, ...]
    upper: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class TensorMap:
    """How to build a TMA descriptor. Dimensions go innermost first, as the driver wants them."""

    var: Var  # a handle; as an argument it stands for the `__grid_constant__` parameter
    buffer: Buffer  # the kernel buffer whose first element is the tensor's origin
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # in bytes, for every dimension but the first
    box: tuple[int, ...]  # what it spans, skipped elements too; for im2col, (channels, pixels)
    swizzle: int  # 0, 32, 64 or 128 bytes
    steps: tuple[int, ...] = ()  # between the elements taken along each dimension; () is all ones
    corners: Corners | None = None  # only in im2col mode


@dataclass(frozen=True, slots=True)
class SharedBuffer:
    """A buffer's place in the block's dynamic shared memory. Lifetimes apart, places overlap."""

    buffer: Buffer
    offset: int
    size: int  # in bytes, like the offset


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    params: tuple[Buffer | Var | TensorMap, ...]
    written: frozenset[Buffer]  # the other buffer parameters are const
    body: Stmt
    grid: tuple[Expr, Expr, Expr]  # a launch with an empty grid is skipped
    block: tuple[int, int, int] = (1, 1, 1)
    cluster: int = 1  # along x; `grid` counts blocks, not clusters
    shared: tuple[SharedBuffer, ...] = ()  # offsets count from a base aligned to 1024 bytes
    min_blocks_per_sm: int | None = None  # the second argument of `__launch_bounds__`
    dependent_launch: bool = False  # it may start before the stream's previous kernel has ended
    # The host's loops around it, outermost first. Neighbours with one variable share the loop.
    repeats: tuple[tuple[Var, Expr], ...] = ()

    @property
    def shared_bytes(self) -> int:
        return max((place.offset + place.size for place in self.shared), default=0)


@dataclass(frozen=True, slots=True)
class Argument:
    """One argument of the call, and what the kernels assume of it.

    A size or stride that is a variable is bound by its first use; everything else is checked.
    """

    name: str
    dtype: DType
    param: Buffer | Var  # what stands for it in the kernels' parameters
    shape: tuple[Expr, ...] | None = None  # None for a scalar
    strides: tuple[Expr, ...] | None = None  # in elements; None is row-major and dense
    alignment: int = 1  # of the first element, in bytes
    written: bool = False
    updated: bool = False  # written, and its earlier contents are read
    overwritten: bool = False  # every element is certainly written, before anything reads it
    facts: tuple[str, ...] = ()  # that the caller promises


@dataclass(frozen=True, slots=True)
class Assumption:
    """A condition on sizes, strides and scalars that a call must meet."""

    condition: Expr
    reason: str


@dataclass(frozen=True, slots=True)
class Program:
    """One function, lowered. A call runs its kernels in order."""

    name: str
    arguments: tuple[Argument, ...]
    kernels: tuple[Kernel, ...]
    workspace: tuple[Buffer, ...] = ()  # scratch in global memory, each aligned to 256 bytes
    assumptions: tuple[Assumption, ...] = ()
    error_word: Buffer | None = None  # a zero that a failed bounds check overwrites
    bounds_checks: tuple[str, ...] = ()  # what each one guards; they are numbered from 1
    unordered: tuple[str, ...] = ()  # the buffers whose atomics can give other results next time


@dataclass
class Needs:
    """What a function's kernels ask of the launch. Passes add to it."""

    alignment: dict[Buffer, int] = field(default_factory=dict)  # in bytes
    assumptions: dict[Expr, str] = field(default_factory=dict)
    flat: dict[Buffer, Buffer] = field(default_factory=dict)  # of each global buffer
    doubtful: frozenset[str] = frozenset()  # the buffers whose accesses may need bounds checks
    checks: dict[str, int] = field(default_factory=dict)  # their numbers, by what they guard
    unordered: dict[str, None] = field(default_factory=dict)
    error_word: Buffer = field(default_factory=lambda: Buffer("error_word", (Const(1),), INT64))

    @property
    def error_address(self) -> Address:
        return Address(self.error_word, (Const(0),))

    def check(self, index: Expr, extent: Expr, subject: str) -> Call:
        """Whether `index` is in `range(extent)`. If it is not, the call fails."""
        number = self.checks.setdefault(subject, len(self.checks) + 1)
        return Call(IN_BOUNDS, (index, extent, self.error_address, Const(number)), BOOL)

    def align(self, buffer: Buffer, size: int) -> None:
        self.alignment[buffer] = max(self.alignment.get(buffer, 1), size)
