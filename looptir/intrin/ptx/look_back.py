"""How thread blocks take their turns in a scan, and pass results to later ones.

Each 32 bits share a 64-bit word with the flag that says they are there, so no fence is needed.
"""

from __future__ import annotations

from looptir.intrin.ptx.define import asm, device_function
from looptir.ir.lowered.helper import Helper

# The simulator orders no two thread blocks, so it must not see these stores. It does see a load of
# each word, and so checks its bounds and that it was cleared.
_UNWATCHED = Helper(
    "store_unwatched",
    "",
    """\
__attribute__((noinline, no_sanitize("thread")))
static void store_unwatched(unsigned long long* word, unsigned long long value) { *word = value; }
""",
)
_WATCHED = "const unsigned long long word = ((const volatile unsigned long long*){})[{}];"

TAKE_TICKET = device_function(
    "take_ticket",
    "int* ticket, unsigned long long* counter",
    "*ticket = (int)atomicAdd(counter, 1ull);",
    _WATCHED.format("counter", 0) + "\n*ticket = (int)word;\nstore_unwatched(counter, word + 1);",
    needs=(_UNWATCHED,),
)

PUBLISH = device_function(
    "publish",
    "unsigned long long* words, const unsigned* values",
    "#pragma unroll\nfor (int n = 0; n < COUNT; ++n) {\n"
    "  const unsigned long long word = 1ull << 32 | values[n];\n  "
    + asm("st.relaxed.gpu.u64 [%0], %1;", inputs=['"l"(words + n)', '"l"(word)'])
    + "\n}",
    "for (int n = 0; n < COUNT; ++n) {\n  "
    + _WATCHED.format("words", "n")
    + "\n  if (word) __builtin_trap();  // Each is published once.\n"
    "  store_unwatched(words + n, 1ull << 32 | values[n]);\n}",
    template="int COUNT",
    needs=(_UNWATCHED,),
)

AWAIT_PUBLISHED = device_function(
    "await_published",
    "unsigned* values, const unsigned long long* words",
    "for (unsigned present = 0; !present;) {\n  present = 1;\n"
    "  #pragma unroll\n  for (int n = 0; n < COUNT; ++n) {\n    unsigned long long word;\n    "
    + asm("ld.relaxed.gpu.u64 %0, [%1];", ['"=l"(word)'], ['"l"(words + n)'])
    + "\n    values[n] = (unsigned)word;\n    present &= (unsigned)(word >> 32);\n  }\n}",
    "for (int n = 0; n < COUNT; ++n) {\n  "
    + _WATCHED.format("words", "n")
    + "\n  if (!word) __builtin_trap();  // Earlier thread blocks have ended, so it would hang.\n"
    "  values[n] = (unsigned)word;\n}",
    template="int COUNT",
)
