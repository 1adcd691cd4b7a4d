"""C++ for atomics: the hardware's own where it has one, and otherwise a compare-and-swap loop."""

from __future__ import annotations

from looptir.ir.atomics import ATOMICS, VECTOR_ADD
from looptir.ir.dtype import BFLOAT16, FLOAT16, DType
from looptir.ir.lowered.helper import Helper
from looptir.ir.scalar import COMPARE_AND_SWAP, EXCHANGE
from looptir.target.emit.functions import C_TYPES, UNWATCHED
from looptir.target.emit.narrow_floats import DEVICE, PTX_NAMES

NAMES = ATOMICS | {f"{VECTOR_ADD}{count}" for count in (2, 4, 8)}
_LINE = "int line = __builtin_LINE()"
_ON_CUDA = {"atomic_and": "And", "atomic_or": "Or", "atomic_xor": "Xor", "atomic_add": "Add"}
_ON_CUDA |= {EXCHANGE: "Exch", COMPARE_AND_SWAP: "CAS"}


def operand_names(op: str) -> tuple[str, ...]:
    return ("expected", "value") if op == COMPARE_AND_SWAP else ("value",)


def atomic_function(op: str, dtype: DType, new: str, on_gpu: bool) -> Helper:
    """It returns the old value. `new` is what to store, in terms of `old` and the operands."""
    c_type = C_TYPES[dtype]
    parameters = ", ".join([f"{c_type}* p", *(f"{c_type} {name}" for name in operand_names(op))])
    head = f"{DEVICE} {c_type} {op}({parameters})"
    if not on_gpu:
        return Helper(op, f"{head} {{{_on_cpu(op, dtype, new)}\n}}")
    simulated = f"""\
{UNWATCHED} {c_type} {op}({parameters}, {_LINE}) {{
  __sim::atomic(p, {dtype.bytes}, line);
  const {c_type} old = *p;
  *p = {new};
  return old;
}}"""
    return Helper(op, f"{head} {{{_on_gpu(op, dtype, new)}\n}}", simulated)


def _swapping(dtype: DType, new: str, load: str, failed: str) -> str:
    c_type, bits = C_TYPES[dtype], C_TYPES[f"uint{dtype.bits}"]
    return f"""
  {bits}* const word = ({bits}*)p;
  for ({bits} seen = {load};;) {{
    const {c_type} old = __builtin_bit_cast({c_type}, seen), updated = {new};
    const {bits} before = seen, after = __builtin_bit_cast({bits}, updated);
    {failed}
  }}"""


def _on_cpu(op: str, dtype: DType, new: str) -> str:
    order = "__ATOMIC_RELAXED"
    if dtype.is_integer and op in ("atomic_add", "atomic_and", "atomic_or", "atomic_xor"):
        return f"\n  return __atomic_fetch_{op.removeprefix('atomic_')}(p, value, {order});"
    swap = f"__atomic_compare_exchange_n(word, &seen, after, true, {order}, {order})"
    test = f"if (after == before || {swap})\n      return old;"
    return _swapping(dtype, new, f"__atomic_load_n(word, {order})", test)


def _on_gpu(op: str, dtype: DType, new: str) -> str:
    c_type, bits = C_TYPES[dtype], C_TYPES[f"uint{dtype.bits}"]
    test = "if ((seen = atomicCAS(word, before, after)) == before) return old;"
    loop = _swapping(dtype, new, f"*(volatile {bits}*)p", test)
    if op == "atomic_add" and dtype in (FLOAT16, BFLOAT16):
        native = f"""
  {c_type} old;
  asm volatile("atom.add.noftz.{PTX_NAMES[dtype]} %0, [%1], %2;"
               : "=h"(old.bits) : "l"(p), "h"(value.bits) : "memory");
  return old;"""
        return (
            native
            if dtype == FLOAT16
            else f"\n#if __CUDA_ARCH__ >= 900{native}\n#else{loop}\n#endif"
        )
    if dtype.bits < 32:
        return loop
    if dtype.is_float:
        return "\n  return atomicAdd(p, value);" if op == "atomic_add" else loop
    if op not in _ON_CUDA:
        return f"\n  return atomic{op.removeprefix('atomic_').title()}(p, value);"
    operands = "".join(f", ({bits}){name}" for name in operand_names(op))
    return f"\n  return atomic{_ON_CUDA[op]}(({bits}*)p{operands});"


def vector_add(dtype: DType, count: int, scalar: Helper) -> Helper:
    """Each of the `count` elements is updated atomically, in one request."""
    c_type, words = C_TYPES[dtype], count * dtype.bytes // 4
    name, parameters = f"{VECTOR_ADD}{count}", f"{c_type}* p, const {c_type}* terms"
    if dtype.bits == 32:
        kind, inputs = f"v{words}.f32", [f'"f"(terms[{n}])' for n in range(words)]
    else:
        kind = f"noftz.{f'v{words}.' if words > 1 else ''}{PTX_NAMES[dtype]}x2"
        pairs = (
            f"terms[{n}].bits | (unsigned)terms[{n + 1}].bits << 16" for n in range(0, count, 2)
        )
        inputs = [f'"r"({pair})' for pair in pairs]
    slots = ", ".join(f"%{n + 1}" for n in range(words))
    operands = ",\n                  ".join(['"l"(__cvta_generic_to_global(p))', *inputs])
    source = f"""\
{DEVICE} void {name}({parameters}) {{
  asm volatile("red.global.add.{kind} [%0], {f"{{{slots}}}" if words > 1 else slots};"
               :: {operands} : "memory");
}}"""
    simulated = f"""\
{DEVICE} void {name}({parameters}, {_LINE}) {{
  __sim::atomic(p, {count * dtype.bytes}, line);  // for its alignment
  for (int n = 0; n < {count}; ++n) {scalar.name}(p + n, terms[n], line);
}}"""
    return Helper(name, source, simulated, (scalar,))
