"""What a nest is called when its iterations depend on each other."""

from __future__ import annotations

from looptir.auto.patterns.operator import as_operator
from looptir.ir import visit
from looptir.ir.analysis.access import Access, Site, accesses, by_buffer
from looptir.ir.analysis.coverage import private_depth
from looptir.ir.analysis.dependence import prove_disjoint
from looptir.ir.analysis.reducers import as_update, is_float_sum
from looptir.ir.analysis.verdict import Proved
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Stmt, Store
from looptir.lowering.mapping.sum_in_levels import without_named_sums

SCAN = "a scan or recurrence"
SCATTER = "a scatter"


def dependent_kind(func: PrimFunc, nest: Stmt) -> str | None:
    """None if its iterations are apart, or only combine terms."""
    if (op := as_operator(nest)) and op.further:  # a reduction over tuples
        return None
    kind = None
    for buffer, found in by_buffer(accesses(without_named_sums(nest), Site.of(func))).items():
        writes = [access for access in found if access.is_write]
        if any(visit.loads(*access.exprs) for access in writes):
            return SCATTER
        if not writes or len(writes) == len(found):
            continue
        private = 0 if buffer in func.params else private_depth(found)
        for var in dict.fromkeys(v for access in writes for v in access.site.loop_vars[private:]):
            inside = [access for access in found if var in access.site.loop_vars]
            chooses = any(var in visit.variables(*access.exprs) for access in inside)
            combines = all(map(_combines, inside))
            if (chooses or not combines) and not isinstance(prove_disjoint(inside, var), Proved):
                kind = (kind or SCATTER) if combines else SCAN
    return kind


def _combines(access: Access) -> bool:
    """Whether it is a plain store, or part of an update that may come in any order."""
    store = access.stmt
    is_own = isinstance(store, Store) and store.buffer is access.buffer
    return access.is_write or (is_own and bool(as_update(store) or is_float_sum(store)))
