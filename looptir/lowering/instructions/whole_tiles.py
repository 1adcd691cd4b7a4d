"""A fast path for the kernel of a scan across the grid, whose body follows the draw of its tile."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir import make
from looptir.ir.analysis.access import sites
from looptir.ir.arith import Sum, as_facts, fact_to_expr, simplify_condition
from looptir.ir.stmt import If, Let, seq, statements
from looptir.lowering.instructions.vectorize import least_over
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.mapping.guards import drop_known_guards


def unguard_whole_tiles(kernel: KernelIR) -> KernelIR:
    """All tiles but the last get a copy of the body without the guards on its end.

    ptxas takes a register that is filled under a guard to be live from the start, and then too few
    thread blocks fit an SM to load while the others wait.
    """
    tiles = [axis.var for axis in kernel.grid]
    *first, last = statements(kernel.body) or (kernel.body,)
    if not isinstance(last, Let) or last.var not in tiles:
        return kernel
    tests: dict[Sum, None] = {}
    for node, site in sites(last.body, kernel.site):
        facts = as_facts([node.condition], site.loop_ranges)[0] if isinstance(node, If) else []
        for fact in (x for x in facts if x.terms.get(last.var, 0) < 0 and not x.reads_memory):
            worst = least_over(fact, set(site.loop_vars).difference(tiles), site.loop_ranges)
            if worst is not None and worst.variables <= {*tiles, *kernel.ranges.sizes}:
                tests[worst] = None
    if not tests:
        return kernel
    is_whole = make.all_of(fact_to_expr(fact, kernel.ranges) for fact in tests)
    whole = drop_known_guards(last.body, kernel.ranges.with_facts(tests))
    cases = If(simplify_condition(is_whole, kernel.ranges), whole, last.body)
    return kernel.with_body(seq([*first, replace(last, body=cases)]))
