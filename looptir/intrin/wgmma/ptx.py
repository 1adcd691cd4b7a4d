"""A warpgroup's asynchronous tensor-core GEMM: a 64×n accumulator gains A (64×k) times B (k×n).

An operand in shared memory is given by its start address, before any XOR, and three byte counts:

| Operand            | LEADING                          | STRIDE                      |
|--------------------|----------------------------------|-----------------------------|
| K-major, plain     | between the 16-byte halves of k  | between groups of 8 rows    |
| K-major, swizzled  | unused                           | between groups of 8 rows    |
| MN-major, plain    | between groups of 8 along k      | between 16-byte runs of m/n |
| MN-major, swizzled | between SWIZZLE-byte runs of m/n | between groups of 8 along k |

Within a group of 8, neighbours are SWIZZLE bytes apart, or 16 without a swizzle.
"""

from __future__ import annotations

from functools import cache, partial

from looptir.intrin.ptx.define import (
    REGISTER_WORD,
    SHARED_ADDRESS,
    asm,
    device_function,
    operands,
    slots,
)
from looptir.intrin.tensor_core.types import Accumulator, GemmTypes
from looptir.ir.dtype import FLOAT16, FLOAT32, DType
from looptir.ir.errors import BuildError
from looptir.ir.lowered.helper import CommitGroup, Helper

_define = partial(device_function, min_arch=90, only_arch="sm_90a", feature="wgmma")

# An address begins with its block's rank. Masking that off would cost two instructions for each
# wgmma, so it is subtracted from the constant, once.
_START = _define(
    "wgmma_start",
    "const void* start, unsigned rest",
    """\
extern __shared__ __align__(1024) unsigned char __dynamic_shared[];
rest -= (shared_address(__dynamic_shared) & ~0x3ffff) >> 4;
asm("" : "+r"(rest));
return (shared_address(start) >> 4) + rest;""",
    "return (__sim::shared_address(start, line) & 0x3ffff) >> 4 | rest;",
    returns="unsigned",
    needs=(SHARED_ADDRESS,),
)

_DESCRIPTOR = Helper(
    "wgmma_descriptor",
    """\
template <int LEADING, int STRIDE, int SWIZZLE>
__device__ __forceinline__ unsigned long long wgmma_descriptor(const void* start) {
  static_assert(SWIZZLE == 0 || SWIZZLE == 32 || SWIZZLE == 64 || SWIZZLE == 128);
  static_assert(((LEADING | STRIDE) & ~0x3fff0) == 0, "offsets are 14 bits of 16-byte units");
  constexpr unsigned long long MODE = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : SWIZZLE ? 3 : 0;
  return (MODE << 30 | STRIDE >> 4) << 32 | wgmma_start(start, LEADING >> 4 << 16);
}
""",
    needs=(_START,),
)


def wgmma_widths(a: DType) -> tuple[int, ...]:
    """Every legal n for inputs of this type."""
    if a.is_integer:
        return (8, 16, 24, *range(32, 257, 16))
    return tuple(range(8, 257, 8))


@cache
def wgmma(
    n: int,
    a: DType,
    b: DType,
    out: DType,
    a_in_registers: bool,
    a_transposed: bool,
    b_transposed: bool,
) -> Helper:
    """Called as `<A_LEADING, A_STRIDE, A_SWIZZLE, B_...>(acc, a, b, accumulate)`.

    Transposed means MN-major. With A in registers, its three template values are left out and each
    warp holds 16 rows as for `mma`. float32 inputs mean tf32.
    """
    types = GemmTypes(a, b, out)
    _check(n, types, a_in_registers, a_transposed, b_transposed)
    a_name, b_name, out_name = types.ptx_names
    shape = f"m64n{n}k{types.k}"
    instruction = f"wgmma.mma_async.sync.aligned.{shape}.{out_name}.{a_name}.{b_name}"
    acc = Accumulator(out, n // 2)

    declarations = [acc.declaration]
    if a_in_registers:
        declarations.append("const register_word* x = (const register_word*)a;")
        a_inputs, a_slots = operands("r", "x", 4), slots(range(acc.words, acc.words + 4))
        a_twin = "{__sim::sized(a, 16, line), 0, __sim::in_registers}"
    else:
        a_inputs, a_slots = [f'"l"({_descriptor("a")})'], f"%{acc.words}"
        a_twin = _simulated_operand("a", a_transposed)
    b_slot = acc.words + len(a_inputs)

    immediates = [] if a.is_integer else [1, 1]  # the signs of A and B
    if a.bits == 16:
        immediates += [b_transposed] if a_in_registers else [a_transposed, b_transposed]
    statement = asm(
        f"{{ .reg .pred keep; setp.ne.b32 keep, %{b_slot + 1}, 0; "
        f"{instruction} {slots(range(acc.words))}, {a_slots}, %{b_slot}, keep"
        f"{''.join(f', {value:d}' for value in immediates)}; }}",
        acc.outputs,
        [*a_inputs, f'"l"({_descriptor("b")})', '"r"((int)accumulate)'],
        memory=False,
    )
    variant = "_ra" * a_in_registers + "_ta" * a_transposed + "_tb" * b_transposed
    return _define(
        f"wgmma_{shape}_{a_name}_{b_name}_{out_name}{variant}",
        f"{acc.parameter}, const void* a, const void* b, bool accumulate",
        "\n".join([*declarations, statement]),
        f"__sim::wgmma({types.for_twin}, {n}, {acc.for_twin},\n"
        f"             {a_twin},\n"
        f"             {_simulated_operand('b', b_transposed)}, accumulate, line);",
        template=", ".join(
            f"int {operand}_{field}"
            for operand in ("B" if a_in_registers else "AB")
            for field in ("LEADING", "STRIDE", "SWIZZLE")
        ),
        needs=(_DESCRIPTOR,) + (REGISTER_WORD,) * (a_in_registers or out != FLOAT32),
        tensor_core=instruction,
    )


def _check(
    n: int, types: GemmTypes, a_in_registers: bool, a_transposed: bool, b_transposed: bool
) -> None:
    types.check("wgmma", fp8_outputs=(FLOAT16, FLOAT32))
    if n not in wgmma_widths(types.a):
        legal = "8, 24 or a multiple of 16" if types.a.is_integer else "a multiple of 8"
        raise BuildError(f"wgmma's n for {types.a} is {legal} up to 256, not {n}")
    if (a_transposed or b_transposed) and types.a.bits != 16:
        raise BuildError(
            f"wgmma transposes only 16-bit operands; store {types.a} with k as its last dimension"
        )
    if a_transposed and a_in_registers:
        raise BuildError("wgmma cannot transpose an A in registers; load it transposed instead")


def _descriptor(operand: str) -> str:
    name = operand.upper()
    return f"wgmma_descriptor<{name}_LEADING, {name}_STRIDE, {name}_SWIZZLE>({operand})"


def _simulated_operand(operand: str, transposed: bool) -> str:
    return f"{{{operand}, {_descriptor(operand)}, __sim::{'mn' if transposed else 'k'}_major}}"


# Goes before the first wgmma, and between any other use of its registers and a wgmma.
WGMMA_FENCE = _define(
    "wgmma_fence", "", asm("wgmma.fence.sync.aligned;"), "__sim::wgmma_fence(line);"
)

WGMMA_COMMIT = _define(
    "wgmma_commit", "", asm("wgmma.commit_group.sync.aligned;"), "__sim::wgmma_commit(line);"
)

WGMMA_WAIT = _define(
    "wgmma_wait",
    "",
    asm("wgmma.wait_group.sync.aligned %0;", inputs=['"n"(PENDING)']),
    "__sim::wgmma_wait(PENDING, line);",
    template="int PENDING",
)

# The compiler does not know that wgmma is asynchronous. This keeps it from moving an access to
# the registers across the neighbouring fence or wait.
PIN_REGISTERS = Helper(
    "pin_registers",
    """\
template <int WORDS>
__device__ __forceinline__ void pin_registers(float* registers) {
#pragma unroll
  for (int i = 0; i < WORDS; ++i) asm volatile("" : "+f"(registers[i]) :: "memory");
}
template <int WORDS>
__device__ __forceinline__ void pin_registers(void* registers) {
#pragma unroll
  for (int i = 0; i < WORDS; ++i)
    asm volatile("" : "+r"(((register_word*)registers)[i]) :: "memory");
}
""",
    """\
template <int WORDS>
__device__ __forceinline__ void pin_registers(void* registers, int line = __builtin_LINE()) {
  __sim::sized(registers, 4 * WORDS, line);
}
""",
    needs=(REGISTER_WORD,),
)

# ptxas 12.9 and 13.0 take an operand that only wgmma reads for dead after its last wgmma, even in
# a loop, and put the next wgmma's operand there. A store that never runs is another reader.
KEEP_REGISTERS = _define(
    "keep_registers",
    "const void* registers",
    """\
const register_word* x = (const register_word*)registers;
#pragma unroll
for (int i = 0; i < WORDS; i += 4)
  asm volatile(
      "{ .reg .pred never; setp.eq.u32 never, %0, 0; "
      "@never st.shared.v4.b32 [%0], {%1, %2, %3, %4}; }"
      :: "r"(gridDim.z), "r"(x[i]), "r"(x[i + 1]), "r"(x[i + 2]), "r"(x[i + 3]));""",
    "__sim::sized(registers, 4 * WORDS, line);",
    template="int WORDS",
    needs=(REGISTER_WORD,),
)

# ptxas hoists a wait above the arithmetic that should overlap with the wgmma, but not above a
# store. This one never runs, and needs the first half of a thread's first row.
DELAY_WAIT = _define(
    "delay_wait",
    "const float* tile",
    """\
float needed = tile[0];
#pragma unroll
for (int i = 4; i < WORDS / 2; i += 4) needed = fmaf(tile[i], tile[i + 1], needed);
asm volatile("{ .reg .pred never; setp.eq.u32 never, %0, 0; @never st.shared.f32 [%0], %1; }"
    :: "r"(gridDim.z), "f"(needed));""",
    "__sim::sized(tile, 4 * WORDS, line);",
    template="int WORDS",
)

WGMMA_GROUP = CommitGroup(
    "wgmma", WGMMA_COMMIT, WGMMA_WAIT, WGMMA_FENCE, PIN_REGISTERS, KEEP_REGISTERS, DELAY_WAIT
)
