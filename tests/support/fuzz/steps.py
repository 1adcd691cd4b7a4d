"""Random arguments for every primitive: mostly plausible, sometimes not."""

import inspect

import numpy as np

import looptir as lt
from looptir.ir import annotations as annotation_keys
from looptir.ir import visit
from looptir.ir.expr import TRUE, Select
from looptir.ir.stmt import GRID_AXES, THREAD_AXES, AxisKind, Block, For, Store

SCOPES = ("local", "local", "shared", "shared", "global")
AXES = (*GRID_AXES[:2], *THREAD_AXES[:2], "threadIdx.x", "blockIdx.x", "vthread.x", "warpgroup")


class NothingToChoose(Exception):
    """The program has nothing that this primitive could be given."""


class Chooser:
    """Picks handles through the schedule's own queries, so that the trace replays."""

    def __init__(self, sch, rng):
        self.sch, self.rng = sch, rng
        self._handles = {sch.func.body.uid: sch.get_block("root")}

    def pick(self, options):
        options = list(options)
        if not options:
            raise NothingToChoose
        return self.rng.choice(options)

    def chance(self, probability):
        return self.rng.random() < probability

    def node(self, block):
        return self._path(block.uid)[-1]

    def _path(self, uid):
        return visit.path_to(self.sch.func.body, lambda s: isinstance(s, Block) and s.uid == uid)

    def _handle(self, uid):
        if uid not in self._handles:
            parent = [stmt for stmt in self._path(uid) if isinstance(stmt, Block)][-2]
            children = self.sch.get_child_blocks(self._handle(parent.uid))
            self._handles |= {child.uid: child for child in children}
        return self._handles[uid]

    def block(self, suits=lambda block: True):
        """Nearly always one that suits."""
        blocks = [s for s in visit.walk(self.sch.func.body.body) if isinstance(s, Block)]
        return self._handle(self.pick(blocks if self.chance(0.1) else filter(suits, blocks)).uid)

    def loops(self, block=None):
        return self.sch.get_loops(block or self.block())

    def loop(self, block=None):
        return self.pick(self.loops(block))

    def foreign_loop(self, block, other):
        """A loop around `other`, and nearly always not around `block`."""
        own = {loop.var for loop in self.loops(block) if self.chance(0.95)}
        return self.pick(loop for loop in self.loops(other) if loop.var not in own)

    def adjacent_loops(self, count):
        loops = self.loops()
        first = self.pick(range(len(loops) - count + 1))
        return loops[first : first + count]

    def intermediate(self):
        params = self.sch.func.params
        return self.block(lambda b: not any(w in params for w in visit.block_writes(b)))

    def consumer(self):
        written = set(visit.buffers_written(self.sch.func.body))
        return self.block(lambda block: written.intersection(visit.block_reads(block)))

    def neighbour(self, neighbours):
        return self.pick(neighbours) if neighbours and self.chance(0.9) else self.block()

    def index(self, block, kind):
        buffers = (visit.block_reads if kind == "read" else visit.block_writes)(self.node(block))
        return self.pick(range(len(buffers) + self.chance(0.02)))

    def factor(self):
        return self.pick([1, 2, 2, 2, 3, 3, 4, 5])

    def index_map(self, rank):
        """A permutation, with maybe one index split, fused, flipped, shifted or merged."""
        order = self.rng.sample(range(rank), rank)
        step, change = self.pick([2, 3, 4]), self.rng.randrange(8 if rank else 1)

        def mapped(*indices):
            first, *rest = [indices[n] for n in order] or [0]
            heads = [[first], [first], [first // step, first % step], [first % step, first // step]]
            heads += [[first + 1], [first // step], [9 - first]]
            if change < len(heads):
                return (*heads[change], *rest)
            return (first * (9 if step > 2 else 4) + rest[0], *rest[1:]) if rest else (first * 2,)

        return mapped


def _split(c):
    factors = [c.factor() for _ in range(c.pick([1, 1, 1, 2]))]
    factors.insert(c.rng.randint(0, len(factors)), None if c.chance(0.93) else c.factor())
    return c.loop(), factors, c.chance(0.8)


def _reorder(c):
    loops = c.loops()
    return c.rng.sample(loops, c.pick(range(2, len(loops) + 1)))


def _merge(c):
    depth = c.pick([0, 0, 1])
    first = c.intermediate()
    blocks = [first, c.neighbour(c.sch.get_consumers(first))]
    return [c.pick(c.loops(block)[depth : depth + 1]) for block in blocks]


def _cache(kind):
    def draw(c):
        block = c.block()
        listed = [c.neighbour([block] if kind == "read" else c.sch.get_consumers(block))]
        return block, c.index(block, kind), c.pick(SCOPES), listed if c.chance(0.2) else None

    return draw


def _reindex_cache(kind):
    def draw(c):
        block = c.block()
        axes = c.node(block).axes
        kept = [n for n, a in enumerate(axes) if kind == "read" or a.kind is AxisKind.SPATIAL]
        kept = [n for n in kept if c.chance(0.85)]
        inner = c.index_map(len(kept))
        return block, c.index(block, kind), c.pick(SCOPES), lambda *v: inner(*(v[n] for n in kept))

    return draw


def _buffer(c, block=None):
    block, kind = block or c.block(), c.pick(["read", "write"])
    return block, (kind, c.index(block, kind))


def _compute_at(c):
    block = c.intermediate()
    loop = c.foreign_loop(block, c.neighbour(c.sch.get_consumers(block)))
    return block, loop, c.chance(0.2), c.pick([-1, -1, -1, -2, 0, 1])


def _reverse_compute_at(c):
    block = c.consumer()
    loop = c.foreign_loop(block, c.neighbour(c.sch.get_producers(block)))
    return block, loop, c.chance(0.2), c.pick([-1, -1, -1, -2, 1])


def _at_own_loop(suits):
    def draw(c):
        block = c.block(suits)
        return block, c.loop(block)

    return draw


def _scatters(block):
    return any(visit.loads(*x.indices) for x in visit.walk(block) if isinstance(x, Store))


def _reduces(block):
    return any(axis.kind is AxisKind.REDUCE for axis in block.axes)


def _dependent_sum(c):
    """A reduction, and a loop of an earlier one."""
    found = [s for s in visit.walk(c.sch.func.body) if isinstance(s, Block) and _reduces(s)]
    block = c.block(lambda node: node in found[1:])
    other = c.block(lambda node: node in found[:-1] and node.uid != block.uid)
    return block, c.foreign_loop(block, other)


def _pads(block):
    return isinstance(block.body, Store) and isinstance(block.body.value, Select)


def _is_conditional(block):
    return block.predicate != TRUE or any(isinstance(e, Select) for e in visit.exprs_in(block))


def _updates(block):
    return set(visit.block_reads(block)).intersection(visit.block_writes(block))


def _pad_einsum(c):
    block = c.block()
    return block, [c.pick([1, 2, 4]) for _ in c.node(block).axes]


def _transform_layout(c):
    """Never of a parameter, whose arguments would have to change too."""
    block = c.intermediate()
    buffer = c.pick(b for b in visit.block_writes(c.node(block)) if b not in c.sch.func.params)
    where = ("write", visit.block_writes(c.node(block)).index(buffer))
    return block, where, c.index_map(len(buffer.shape)), c.pick([None, 0, 7])


def _on_axes(draw):
    def with_block(c):
        block = c.block()
        return block, draw(c, len(c.node(block).axes))

    return with_block


def _blockize(c):
    if c.chance(0.8):
        return (c.loop(),)
    block = c.block()
    return ([block, c.neighbour(c.sch.get_consumers(block))],)


def _cache_factor(c):
    block = c.block(_reduces)
    count = len(c.node(block).axes)
    return block, c.pick([0, 1]), c.rng.sample(range(count), max(count - c.pick([0, 1]), 0))


def _some_blocks(c):
    return [c.block() for _ in range(c.pick([1, 2]))] if c.chance(0.3) else None


def _parallelize_like(c):
    kinds = c.rng.sample([*AXES, "parallel", "vectorize", "unroll"], 4) if c.chance(0.2) else None
    return c.block(), c.pick([-1, -1, -1, -2, 1, 2]), _some_blocks(c), kinds


def _unannotate(c):
    marked = [
        s for s in visit.walk(c.sch.func.body) if isinstance(s, For | Block) and s.annotations
    ]
    return c.block(lambda block: block in marked), "note"


# Each primitive's weight, and the function that draws its arguments.
DRAWS = {
    "split": (14, _split),
    "fuse": (5, lambda c: c.adjacent_loops(c.pick([2, 2, 3]))),
    "reorder": (8, _reorder),
    "narrow": (3, lambda c: (c.loop(c.block(_is_conditional)),)),
    "zigzag": (1, lambda c: (c.loop(),)),
    "rasterize": (2, lambda c: (*c.adjacent_loops(2), c.factor())),
    "merge": (2, _merge),
    "add_unit_loop": (1, lambda c: (c.loop() if c.chance(0.5) else c.block(),)),
    "loop_partition": (1, lambda c: (c.loop(), [c.factor(), None])),
    "parallel": (2, lambda c: (c.loop(),)),
    "vectorize": (2, lambda c: (c.pick(c.loops()[-1:]),)),
    "unroll": (1, lambda c: (c.loop(),)),
    "bind": (4, lambda c: (c.loop(), c.pick(AXES))),
    "cache_read": (6, _cache("read")),
    "cache_write": (6, _cache("write")),
    "cache_inplace": (2, lambda c: (c.block(_updates), 0, c.pick(SCOPES))),
    "reindex": (2, _buffer),
    "reindex_cache_read": (2, _reindex_cache("read")),
    "reindex_cache_write": (2, _reindex_cache("write")),
    "compute_at": (16, _compute_at),
    "reverse_compute_at": (14, _reverse_compute_at),
    "compute_inline": (3, lambda c: (c.intermediate(),)),
    "reverse_compute_inline": (4, lambda c: (c.consumer(),)),
    "decompose_reduction": (4, _at_own_loop(lambda block: block.init)),
    "infer_scan": (0.5, lambda c: (c.block(),)),
    "decompose_scan": (0.5, lambda c: (c.loop(c.block(_reduces)),)),
    "rfactor": (3, lambda c: (c.pick(c.loops(c.block(_reduces))[-2:]), c.pick([0, 1, -1]))),
    "keep_last": (1, lambda c: (c.block(_scatters),)),
    "split_by_owner": (1, lambda c: (c.loop(c.block(_scatters)), c.pick([1, 2, 3]))),
    "cache_term": (1, lambda c: (c.block(_reduces),)),
    "recompute": (1.5, lambda c: (b := c.consumer(), c.index(b, "read"))),
    "pad_axis": (2, lambda c: (b := c.block(), c.pick(range(len(c.node(b).axes))), c.factor())),
    "rolling_update": (2, lambda c: (*_dependent_sum(c), c.pick([1, 1, 4]))),
    "split_k_update": (1, _dependent_sum),
    "pad_ragged": (1, lambda c: (c.block(_scatters), c.pick([1, 2, 4]))),
    "hoist_condition": (1, lambda c: (c.loop(c.block(_is_conditional)),)),
    "hoist_scales": (1, lambda c: (c.block(), c.pick([1, 2, 4]))),
    "pad_einsum": (3, _pad_einsum),
    "decompose_padding": (2, _at_own_loop(_pads)),
    "rolling_buffer": (2, lambda c: (c.intermediate(), 0)),
    "set_scope": (2, lambda c: (c.intermediate(), 0, c.pick(SCOPES))),
    "storage_align": (1, lambda c: (c.intermediate(), 0, -2, c.pick([4, 8]), c.pick([0, 1]))),
    "set_layout": (
        1,
        lambda c: (*_buffer(c), c.pick([lt.layout.swizzle(32), lt.layout.cyclic(4)])),
    ),
    "transform_layout": (3, _transform_layout),
    "transform_block_layout": (2, _on_axes(Chooser.index_map)),
    "reorder_block_iter_var": (1, _on_axes(lambda c, n: c.rng.sample(range(n), n))),
    "blockize": (3, _blockize),
    "tensorize": (1, lambda c: (c.loop(), c.pick(lt.intrin.intrinsic_names()))),
    "distribute": (1, lambda c: (c.loop(),)),
    "pipeline": (1, lambda c: (c.loop(), c.pick([2, 3]))),
    "specialize": (0.3, lambda c: (c.loop(),)),
    "rotate": (0.5, lambda c: (c.consumer(), c.intermediate())),
    "ping_pong": (0.3, lambda c: (c.loop(),)),
    "serial": (0.5, lambda c: (c.loop(),)),
    "infer_blocks": (0.3, lambda c: ("root", c.chance(0.5))),
    "cache_factor": (2, _cache_factor),
    "transform_like": (6, lambda c: (c.block(), _some_blocks(c))),
    "parallelize_like": (3, _parallelize_like),
    "inline_most": (4, lambda c: (_some_blocks(c),)),
    "annotate": (0.5, lambda c: (c.block() if c.chance(0.8) else c.loop(), "note", c.factor())),
    "unannotate": (0.5, _unannotate),
    "sample_perfect_tile": (1, lambda c: (c.loop(), c.pick([2, 3]))),
    "sample_categorical": (0.5, lambda c: ([2, 3, 4], [0.5, 0.25, 0.25])),
    "sample_compute_location": (1, lambda c: (c.intermediate(),)),
}


JUNK = (
    *(None, True, -1, 0, 1, 2, 33, 2**63, -(2**70), 1.5, float("nan"), 1j),
    *("", "first", "root", "local", "\ud800\n", b"x", ..., int, object(), slice(2)),
    *(
        [],
        [[]],
        [None],
        [0, 1],
        [[0, 0, 4, 1]],
        ["a", 1],
        [1.5, None],
        ("read", "x"),
        {},
        {1: 2},
        {1},
    ),
    *(np.array([[1, 2]]), np.float16(2), np.array("x"), lt.te.var("n"), lt.layout.cyclic(4)),
    *(lambda *i: None, lambda *i: "x", lambda *i: [1.5], lambda *i: 1 // 0, lambda: ()),
)
KEYS = (*annotation_keys._KEYS, "combine", "unknown")


def ill_typed(c, name):
    """Arguments for a primitive, of which one, or a member of one, is anything at all."""
    args = list(DRAWS[name][1](c))
    junk = c.pick([c.block(), c.loop(), [c.block()], [c.loop()]] if c.chance(0.15) else JUNK)
    if name == "annotate" and c.chance(0.8):
        return c.pick([c.block(), c.loop()]), c.pick(KEYS), junk
    parameters = list(inspect.signature(getattr(c.sch, name)).parameters.values())
    args += [p.default for p in parameters[len(args) :] if p.default is not p.empty]
    holder, position = args, c.pick(range(len(args)))
    if isinstance(args[position], list | tuple) and args[position] and c.chance(0.5):
        holder = args[position] = list(args[position])
        position = c.pick(range(len(holder)))
    holder[position] = junk
    return args


def follow_up(c, name, args, result):
    """The step that people often take next, with its arguments, or None."""
    if name == "sample_perfect_tile":
        return "split", (args[0], result)
    if name == "sample_categorical":
        return "split", (c.loop(), [None, result])
    if name == "sample_compute_location":
        return "compute_at", (args[0], result)
    if c.chance(0.5):
        return None
    if name == "transform_like":
        return "inline_most", ()
    if name in ("cache_read", "reindex_cache_read"):
        return "compute_at", (result, c.foreign_loop(result, args[0]))
    if name in ("cache_write", "reindex_cache_write"):
        return "reverse_compute_at", (result, c.foreign_loop(result, args[0]))
    if name == "compute_at" and args[1].var is not None:
        if visit.block_writes(c.node(args[0]))[0].is_shared:
            layout = lt.layout.cyclic(4)
            return c.pick(
                [("pipeline", (args[1], 2)), ("set_layout", (args[0], ("write", 0), layout))]
            )
        return "rolling_buffer", (args[0], 0)
    if name == "annotate":
        return "unannotate", args[:2]
    return None
