"""Why the scores of something like attention go to memory, and what would change that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from looptir.auto.explanation import Refusal
from looptir.auto.patterns.chain import Chain, Unfused
from looptir.auto.patterns.chain_reader import read_chain
from looptir.auto.patterns.operator import as_operator, elements
from looptir.auto.state import State
from looptir.ir.stmt import Stmt

_LARGE = 1 << 22  # scores; fewer stay in the caches


def stored_scores(
    state: State, nest: Stmt, refused: Sequence[Refusal], fused: Sequence[Chain]
) -> Iterator[str]:
    """A message, if the nest should have begun a fused chain. `fused` are those before it."""
    op = as_operator(nest)
    if op is None or elements(op.output) < _LARGE:
        return
    found = read_chain(state.sch.func, op, state.open_operator)
    if isinstance(found, Chain) and found.has_exponential:
        if first := next((each for each in refused if each.option.chain), None):
            cure = first.error.instead or "write it as ops.attention does"
            found = Unfused(f"its fused schedules were refused ({first.why})", cure)
        elif found.gemm_sinks:
            cause = f"no fused schedule takes its types and sizes on {state.target}"
            found = Unfused(cause, "use float16 or bfloat16 inputs, and a head size of up to 256")
    if found is None and any(x.has_exponential and x.op.block.uid == op.block.uid for x in fused):
        cause = "something reads them besides the reductions along their rows"
        found = Unfused(cause, "reduce each row first, and then combine the rows")
    if isinstance(found, Unfused):
        shape = "×".join(map(str, op.output.shape))
        yield f'all {shape} results of "{op.name}" go to memory, since {found.cause}; {found.cure}'
