"""`narrow`: a mask becomes a loop's bounds."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Access
from looptir.ir.analysis.validate import is_plainly_inside
from looptir.ir.analysis.verdict import Unknown
from looptir.ir.arith import ZERO, Ranges, Sum, floordiv, to_expr
from looptir.ir.arith.convert import extremum
from looptir.ir.arith.normal import Atom, Opaque
from looptir.ir.dtype import UINT64
from looptir.ir.expr import Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import AxisKind, Block, For, LoopKind, Report, Store
from looptir.schedule.analysis import nests
from looptir.schedule.analysis.idle import Body, Place
from looptir.schedule.analysis.locate import Located, Refusal, open_loop
from looptir.schedule.analysis.masks import Cut

_MOST_PAIRS = 15  # Each costs a proof.
_FAR = Sum.of(1 << 60)  # beyond any index


def narrow(func: PrimFunc, var: Var) -> PrimFunc:
    """Cut from both ends of a loop the iterations that change nothing."""
    found = open_loop(func, var)
    loop, site = found.node, found.opened_site
    if loop.kind is not LoopKind.SERIAL:
        why = f"loop {var.name} is {nests.describe_kind(loop)}"
        raise Refusal(loop, why, "narrow a serial loop")
    nests.require_steady_extent(loop, loop)
    for node in visit.walk(loop):
        if isinstance(node, Report):
            why = "an assert or a print has an effect in every iteration"
            raise Refusal(node, why, f"move it out of {var.name}")
    body, ranges = Body(func, loop, site, _in_step(found)), site.loop_ranges
    likely = [cut for cut in dict.fromkeys(body.likely_cuts()) if _can_be_bound(cut, body, found)]
    cuts, refusal = _spares_inits(likely, body)

    changes: list[Place] = []
    sides = ([cut for cut in cuts if cut[0].terms[var] * sign > 0] for sign in (-1, 1))
    early, late = ([_edge(c, var, ranges) for c in _idle(side, body, changes)] for side in sides)
    count = site.normalize(loop.extent)
    start, stop = _extreme("max", [ZERO, *early], ranges), _extreme("min", [count, *late], ranges)
    if start == 0 and stop == count:
        raise refusal or _refusal(loop, changes)

    extent = extremum("max", stop - start, ZERO, ranges)
    new = replace(loop, extent=to_expr(extent, ranges, var.dtype))
    if start != 0:
        values = {var: make.add(to_expr(start, ranges, var.dtype), var)}
        new = replace(new, body=nests.rebound(loop.body, values, nests.ranges_inside(new, ranges)))
    return found.replaced_by(new)


def _in_step(found: Located[For]) -> list[Var]:
    """What differs within a thread block, a cluster or a vector, all of which share the loop."""
    varying: list[Var] = []
    for outer in found.path[:-1]:
        if isinstance(outer, Block):
            site = found.site
            values = {axis.var: visit.variables(site.resolve(axis.var)) for axis in outer.axes}
            varying += [var for var, used in values.items() if not used.isdisjoint(varying)]
        elif isinstance(outer, For):
            is_thread = outer.thread is not None and not outer.thread.startswith("blockIdx.")
            if is_thread or outer.kind is LoopKind.VECTORIZED:
                varying.append(outer.var)
    return varying


def _spares_inits(cuts: list[Cut], body: Body) -> tuple[list[Cut], Refusal | None]:
    """The cuts that leave every init where it is, and a refusal for the sake of the others."""
    var, refusal = body.loop.var, None
    for place in body.places:
        if not isinstance(block := place.stmt, Block) or block.init is None:
            continue
        steps, elements = set[Var](), set[Var]()
        for axis in block.axes:
            feeding = steps if axis.kind is AxisKind.REDUCE else elements
            feeding.update(visit.variables(place.site.resolve(axis.value)))
        # An init runs in the first iteration, and also if there is none.
        kept = [cut for cut in cuts if var not in steps or cut[0].terms[var] > 0]
        if var in elements:  # A reduce loop must not come to choose the element.
            kept = [cut for cut in kept if all(f.variables & steps <= {var} for f in cut)]
        if len(kept) < len(cuts):
            why = f'the init of "{block.name}" is tied to the iterations of {var.name}'
            refusal = Refusal(block, why, f'decompose_reduction("{block.name}", ...) first')
        cuts = [(*cut, Sum.of(var) - 1) for cut in kept] if var in steps else kept
    return cuts, refusal


def _can_be_bound(cut: Cut, body: Body, found: Located[For]) -> bool:
    """Whether it may hold of some iteration, and can be worked out before the loop."""
    var, site = body.loop.var, body.site
    if any(var not in fact.terms or site.ranges.proves(-fact - 1) for fact in cut):
        return False
    if len({fact.terms[var] > 0 for fact in cut}) > 1:  # It is in the middle.
        return False
    for fact in cut:
        wide = _any_64_bits(fact, site.loop_ranges)
        if wide and (len(wide) > 1 or abs(fact.terms.get(wide[0], 0)) != 1):
            return False
        if wide and site.loop_ranges.atom_interval(wide[0])[1] == UINT64.highest:
            return False
    for fact in (fact for fact in cut if fact.reads_memory):
        loads = visit.loads(to_expr(fact, site.loop_ranges))
        reads = (Access(x.buffer, x.indices, False, body.loop, found.opened_site) for x in loads)
        # A start that is read from memory would hide every index from the analyses.
        if fact.terms[var] < 0 or not all(map(is_plainly_inside, reads)):
            return False
    return True


def _any_64_bits(fact: Sum, ranges: Ranges) -> list[Atom]:
    """The scalars and loads in it that may be at an end of int64, where a bound would wrap."""
    leaves = (atom for atom in fact.all_atoms() if isinstance(atom, Var | Opaque))
    data = (atom for atom in leaves if atom not in ranges.sizes and atom not in ranges.extents)
    return [
        atom for atom in data if (atom if isinstance(atom, Var) else atom.expr).dtype.bits == 64
    ]


def _idle(cuts: Sequence[Cut], body: Body, changes: list[Place]) -> list[Cut]:
    """Those in which nothing changes. Separate masks may do that only where they overlap."""
    pairs = itertools.islice(itertools.combinations(cuts, 2), _MOST_PAIRS)
    for tried in (cuts, [a + b for a, b in pairs]):
        outcomes = {cut: body.first_change(cut) for cut in tried}
        changes += filter(None, outcomes.values())
        if idle := [cut for cut, change in outcomes.items() if change is None]:
            return idle
    return []


def _edge(cut: Cut, var: Var, ranges: Ranges) -> Sum:
    """The first iteration of a cut at the end, or the first after a cut at the start."""
    edges = []
    for fact in cut:
        step = fact.terms[var]
        rest = fact - Sum({var: step})
        for atom in _any_64_bits(rest, ranges):
            clamped = extremum("max", extremum("min", Sum.of(atom), _FAR, ranges), -_FAR, ranges)
            rest += (clamped - atom) * rest.terms[atom]
        edges.append(floordiv(-rest - 1 if step > 0 else rest, abs(step), ranges) + 1)
    return _extreme("max" if cut[0].terms[var] > 0 else "min", edges, ranges)


def _extreme(op: str, values: Iterable[Sum], ranges: Ranges) -> Sum:
    return functools.reduce(lambda a, b: extremum(op, a, b, ranges), values)


def _refusal(loop: For, changes: Sequence[Place]) -> Refusal:
    name = loop.var.name
    if not changes:
        why = f"no condition on indices rules out a whole iteration at either end of {name}"
        instead = "compute_at or inline the block with the mask, so that it is under the loop"
        return Refusal(loop, Unknown(why), instead)
    store = max(changes, key=lambda place: place.position).stmt
    assert isinstance(store, Store)
    why = (
        f"where a condition rules out a whole iteration, this may still change {store.buffer.name}"
    )
    instead = (
        "mask with the reducer's identity, as -inf before a maximum or 0 in a sum, "
        f"and compute_at every reader of a masked tile under {name}"
    )
    return Refusal(store, Unknown(why), instead)
