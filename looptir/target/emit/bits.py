"""C++ for the bit functions, and for Philox."""

from __future__ import annotations

from looptir.ir.dtype import DType
from looptir.ir.lowered.helper import Helper
from looptir.target.emit.functions import C_TYPES
from looptir.target.emit.narrow_floats import DEVICE, with_ptx

BIT_NAMES = frozenset(("popcount", "clz", "ctz", "bit_reverse", "mulhi", "philox"))

PHILOX = Helper(
    "philox",
    f"""\
// Philox4x32-10.
{DEVICE} unsigned philox(
    unsigned long long key, unsigned long long upper, unsigned long long lower, unsigned word) {{
  unsigned a = lower, b = lower >> 32, c = upper, d = upper >> 32, k0 = key, k1 = key >> 32;
  for (int step = 0; step < 10; ++step, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {{
    const unsigned long long x = 0xD2511F53ULL * a, y = 0xCD9E8D57ULL * c;
    a = y >> 32 ^ b ^ k0, b = y, c = x >> 32 ^ d ^ k1, d = x;
  }}
  return word & 2 ? (word & 1 ? d : c) : word & 1 ? b : a;
}}""",
)


def bit_function(op: str, dtype: DType) -> Helper:
    c_type, bits = C_TYPES[dtype], dtype.bits
    if op == "mulhi":
        wide = "unsigned " * (dtype.kind == "uint") + ("long long" if bits < 64 else "__int128")
        body = f"\n  return ({wide})a * b >> {bits};"
        cuda = f"\n  return __{'u' * (dtype.kind == 'uint')}mul64hi(a, b);" if bits == 64 else None
        return with_ptx(op, f"{c_type} mulhi({c_type} a, {c_type} b)", cuda, body)
    ll, spare = ("ll", 0) if bits == 64 else ("", 32 - bits)
    x = f"({C_TYPES[f'uint{bits}']})x"
    cuda, host = {
        "popcount": (f"__popc{ll}({x})", f"__builtin_popcount{ll}({x})"),
        "clz": (f"__clz{ll}({x}) - {spare}", f"x ? __builtin_clz{ll}({x}) - {spare} : {bits}"),
        "ctz": (f"x ? __ffs{ll}({x}) - 1 : {bits}", f"x ? __builtin_ctz{ll}({x}) : {bits}"),
        "bit_reverse": (f"__brev{ll}({x}) >> {spare}", "reversed"),
    }[op]
    portable = f"\n  return {host};"
    if op == "bit_reverse":
        loop = f"for (int n = 0; n < {bits}; ++n) reversed = reversed << 1 | (x >> n & 1);"
        portable = f"\n  unsigned long long reversed = 0;\n  {loop}{portable}"
    return with_ptx(op, f"{c_type} {op}({c_type} x)", f"\n  return {cuda};", portable)
