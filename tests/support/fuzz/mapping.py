"""A random but plausible way to put any function on a GPU. Steps that are refused are skipped."""

import contextlib
import math
from dataclasses import replace

import looptir as lt
from looptir.ir import visit
from looptir.ir.stmt import AxisKind, Block, For, LoopKind, statements

WIDTHS = (1, 2, 3, 4, 4, 5, 8, 32, 33, 64)


def unmapped(func):
    """`func` without the bindings, scopes and annotations that random steps left in it."""

    def plain(stmt):
        if isinstance(stmt, For):
            return For(stmt.var, stmt.extent, stmt.body)
        return replace(stmt, annotations=()) if isinstance(stmt, Block) else stmt

    body = visit.rewrite(func.body, plain)
    for buffer in {b for node in visit.walk(body) if isinstance(node, Block) for b in node.allocs}:
        body = visit.redirect(body, buffer, replace(buffer, scope="global", layout=None))
    return replace(func, body=body)


def map_to_gpu(func, rng):
    mapper = _Mapper(lt.Schedule(func), rng)
    if rng.random() < 0.5:
        mapper.fuse_rows()
    for uids in [[block.uid for block in _top_blocks(nest)] for nest in mapper.nests()]:
        blocks = [block for block in mapper.blocks() if block.uid in uids]
        if len(blocks) != 1 or not mapper.tile(blocks[0]):
            mapper.spread(blocks)
    return mapper.sch


def _top_blocks(stmt):
    if isinstance(stmt, Block):
        return [stmt]
    return [block for child in visit.children(stmt) for block in _top_blocks(child)]


class _Mapper:
    def __init__(self, sch, rng):
        self.sch, self.rng = sch, rng

    def chance(self, probability):
        return self.rng.random() < probability

    def attempt(self, step, *args):
        """The step's result, True if it has none, or None if it is refused."""
        with contextlib.suppress(lt.ScheduleError):
            result = getattr(self.sch, step)(*args)
            return True if result is None else result
        return None

    def nests(self):
        return statements(self.sch.func.body.body)

    def blocks(self):
        return self.sch.get_child_blocks(self.sch.get_block("root"))

    def own_loops(self, block):
        loops = self.sch.get_loops(block)
        return [loop for loop in loops if len(_top_blocks(self.sch.get(loop))) == 1]

    def is_constant(self, loop):
        return not visit.variables(self.sch.get(loop).extent)

    def fuse_rows(self):
        """Bring producers under the rows of the last block, as a softmax schedule does."""
        *producers, last = self.blocks()
        loops = self.sch.get_loops(last)
        if not producers or not loops:
            return
        pair = self.attempt("split", loops[0], [None, 2]) if self.chance(0.3) else None
        for producer in reversed(producers):
            moved = self.attempt("compute_at", producer, (pair or loops)[0], self.chance(0.3))
            if moved and all(map(self.is_constant, self.own_loops(producer))):
                self.attempt("set_scope", producer, 0, self.rng.choice(["shared", "global"]))

    def spread(self, blocks):
        """The outermost loop goes to blocks; each block's own loops to the same threads."""
        if not blocks:
            return
        loops = self.sch.get_loops(blocks[0])
        if not loops or not (self.chance(0.9) and self.attempt("bind", loops[0], "blockIdx.x")):
            unit = self.attempt("add_unit_loop", loops[0] if loops else blocks[0])
            self.attempt("bind", unit, "blockIdx.x")
        width = self.rng.choice(WIDTHS)
        for block in blocks:
            free = [x for x in self.own_loops(block) if self.sch.get(x).kind is LoopKind.SERIAL]
            if not free or self.chance(0.15):
                continue
            if self.chance(0.2) and self.attempt("distribute", free[0]):
                continue
            loop = free[-1] if self.chance(0.7) else self.rng.choice(free)
            if parts := self.attempt("split", loop, [None, width, self.rng.choice([1, 1, 2, 4])]):
                self.attempt("bind", parts[1], "threadIdx.x")
                if self.chance(0.5):
                    self.attempt("vectorize", parts[2])

    def tile(self, block):
        """Blocks, virtual threads, threads and a tile each; then the caches."""
        rng, node, loops = self.rng, self.sch.get(block).block, self.sch.get_loops(block)
        feeding = visit.variables(*(a.value for a in node.axes if a.kind is AxisKind.REDUCE))
        spatial = [loop for loop in loops if loop.var not in feeding]
        reducing = [loop for loop in loops if loop.var in feeding]
        rectangular = all(
            visit.variables(self.sch.get(loop).extent).isdisjoint(x.var for x in loops)
            for loop in loops
        )
        if not spatial or not rectangular or not self.attempt("reorder", *spatial, *reducing):
            return False
        if len(spatial) > 2 and (fused := self.attempt("fuse", *spatial[:-1])):
            spatial = [fused, spatial[-1]]
        across = bool(reducing) and self.chance(0.4)
        levels = []
        for loop in spatial[-2:]:
            factors = [None, rng.choice([1, 1, 2]), rng.choice([1, 2, 3, 4]), rng.choice([1, 2, 4])]
            if not (parts := self.attempt("split", loop, factors)):
                return False
            levels.append(parts)
        grid, virtual, threads, inner = zip(*levels, strict=True)
        steps = []
        if reducing:
            width = rng.choice(WIDTHS if across else (1, 2, 3, 4))
            steps = self.attempt("split", reducing[-1], [None, width]) or []
        order = [*grid, *virtual, *threads, *reducing[:-1], *steps, *inner]
        if not self.attempt("reorder", *order):
            return False

        names = rng.sample(["threadIdx.x", "threadIdx.y", "threadIdx.z"], 3)
        if self.chance(0.6):
            names.sort()
        bound = [(loop, f"blockIdx.{axis}") for loop, axis in zip(grid, "xy", strict=False)]
        bound += [(loop, f"vthread.{axis}") for loop, axis in zip(virtual, "xy", strict=False)]
        sharers = [*steps[-1:] * across, *threads[::-1]]
        bound += zip(sharers, names, strict=False)
        accepted = [(loop, axis) for loop, axis in bound if self.attempt("bind", loop, axis)]
        if not any(not axis.startswith("vthread") for _, axis in accepted):
            return False
        axes = {axis: int(self.sch.get(x).extent) for x, axis in accepted if axis in names}
        self.cache(block, threads[-1], steps, axes)
        if self.chance(0.5):
            self.attempt("vectorize", inner[-1])
        if node.init is not None and self.chance(0.5) and steps:
            self.attempt("decompose_reduction", block, [*reducing[:-1], *steps][0])
        if self.chance(0.3):
            self.attempt("annotate", grid[0], "pragma_auto_unroll_max_step", rng.choice([4, 32]))
            self.attempt("annotate", grid[0], "pragma_unroll_explicit", rng.randrange(2))
        return True

    def staged(self, cache, move, loop):
        """A cache that cannot be moved into the kernel stays global, in a kernel of its own."""
        if not cache:
            return False
        if self.attempt(move, cache, loop, self.chance(0.5)):
            if all(map(self.is_constant, self.own_loops(cache))):
                return True
        else:
            self.spread([cache])
        return False

    def cache(self, block, thread, steps, axes):
        if self.chance(0.5):
            copy = self.attempt("cache_write", block, 0, "global")
            if self.staged(copy, "reverse_compute_at", thread):
                self.attempt("set_scope", block, 0, "local")
        level, fills = steps[0] if steps else thread, 0
        for operand in range(2):
            copy = self.chance(0.6) and self.attempt("cache_read", block, operand, "global")
            if not copy or not self.attempt("set_scope", copy, 0, "shared"):
                continue
            if not self.staged(copy, "compute_at", level):
                self.attempt("set_scope", copy, 0, "global")
                continue
            fills += 1
            if steps and self.chance(0.3):
                held = self.attempt("cache_read", block, operand, "local")
                if held and not self.attempt("compute_at", held, steps[-1]):
                    self.attempt("compute_inline", held)
            self.fetch(copy, axes)
        if fills and steps:
            self.pipeline(level)

    def fetch(self, copy, axes):
        rng, loops = self.rng, self.own_loops(copy)
        match rng.randrange(6):
            case 0:
                self.attempt("set_layout", copy, ("write", 0), lt.layout.swizzle(32))
            case 1:
                self.attempt("storage_align", copy, 0, -2, 4, rng.randrange(3))
            case 2:
                self.attempt("annotate", copy, "permuted_layout", 1)
        if not loops or self.chance(0.1):
            return
        if self.chance(0.35):
            self.attempt("distribute", loops[0])
            return
        names = [name for name in axes if self.chance(0.85)]
        if math.prod(axes[name] for name in names) > 128:
            names = names[:1]
        flat = self.attempt("fuse", *loops) or loops[-1]
        factors = [None, *(axes[name] for name in names), rng.choice([1, 2, 4])]
        if parts := self.attempt("split", flat, factors):
            for loop, name in zip(parts[1:], names, strict=False):
                self.attempt("bind", loop, name)
            self.attempt("vectorize", parts[-1])

    def pipeline(self, loop):
        rng, body = self.rng, statements(self.sch.get(loop).body)
        if self.chance(0.3):
            self.attempt("pipeline", loop, rng.choice([1, 2, 3]))
        elif self.chance(0.6):
            stages = sorted(rng.choice([0, 0, 1, 2]) for _ in body)
            self.attempt("annotate", loop, "software_pipeline_stage", stages)
            order = list(range(len(body)))
            if self.chance(0.5):  # Later stages first, which needs fewer copies.
                ranked = sorted(order, key=lambda position: -stages[position])
                order = [ranked.index(position) for position in order]
            self.attempt("annotate", loop, "software_pipeline_order", order)
            if stages[0] == 0 < stages[-1] and self.chance(0.5):
                self.attempt("annotate", loop, "software_pipeline_async_stages", [0])
