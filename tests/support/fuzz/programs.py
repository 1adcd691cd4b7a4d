"""Random programs: chains of small tensor operations, as script text."""

import random
import re
from dataclasses import dataclass, field

import numpy as np

from looptir.ir.scalar import evaluate
from looptir.script import from_source
from tests.support.block_motion import nest, script

EXTENTS = (1, 2, 3, 4, 4, 5, 6, 7, 8, 9)
SIZE_VALUES = (1, 2, 3, 5, 6)  # what a symbolic size may turn out to be


@dataclass
class Program:
    text: str
    kinds: list[str]
    func: object
    cases: list[list[np.ndarray]]  # arguments; outputs start with numbers that must not leak


@dataclass
class _Chain:
    """Every stage reads the latest matrix, and leaves a new one."""

    rng: random.Random
    dtype: str
    params: dict = field(default_factory=dict)
    results: dict = field(default_factory=dict)
    statements: list = field(default_factory=list)
    latest: str = ""

    @property
    def shape(self):
        return (self.results | self.params)[self.latest]

    def param(self, *shape):
        self.params[name := f"P{len(self.params)}"] = shape
        return name

    def result(self, *shape):
        self.results[name := f"X{len(self.results)}"] = shape
        return name

    def define(self, shape, value, prelude=""):
        out = self.result(*shape)
        self.block(out, dict(zip("ij", shape, strict=True)), f"{prelude}{out}[vi, vj] = {value}")
        self.latest = out

    def reduce(self, out, element, extents, kinds, start, update):
        target = f"{out}[{element}]"
        order = list(range(len(kinds)))
        if self.rng.random() < 0.3:
            self.rng.shuffle(order)
        loops = {list(extents)[n]: list(extents.values())[n] for n in order}
        body = f"{target} = {update.format(target)}"
        self.block(out, loops, body, "".join(kinds[n] for n in order), f"{target} = {start}")

    def block(self, name, *parts, **options):
        self.statements.append(nest(f"{name}_{len(self.statements)}", *parts, **options))


def _plus(extent, more):
    return extent + more if isinstance(extent, int) else f"{extent} + {more}"


def elementwise(chain):
    x = f"{chain.latest}[vi, vj]"
    twins = [n for n, shape in (chain.params | chain.results).items() if shape == chain.shape]
    other = f"{chain.rng.choice(twins)}[vi, vj]"
    if chain.rng.random() < 0.15:
        chain.define(chain.shape, "held + T.max(held, 1)", prelude=f"held = {x} - 1\n")
    else:
        chain.define(chain.shape, chain.rng.choice([f"{x} * 2 + 1", f"{x} - {other} * 2", x]))


def broadcast(chain):
    axis = chain.rng.randrange(2)
    bias = chain.param(chain.shape[axis])
    chain.define(chain.shape, f"{chain.latest}[vi, vj] + {bias}[v{'ij'[axis]}]")


def transposed(chain):
    rows, cols = chain.shape
    if chain.rng.random() < 0.3:
        chain.define((rows, cols), f"{chain.latest}[{rows} - 1 - vi, vj] + vj")
    else:
        chain.define(
            (cols, rows),
            f"{chain.latest}[vj, vi] + {rows}" if rows in (3, 5, 7) else f"{chain.latest}[vj, vi]",
        )


def _pad(chain):
    rows, cols = chain.shape
    inside = f"1 <= vi and vi < {rows} + 1 and 1 <= vj and vj < {cols} + 1"
    value = f"T.if_then_else({inside}, {chain.latest}[vi - 1, vj - 1], {chain.rng.choice('02')})"
    chain.define((_plus(rows, 2), _plus(cols, 2)), value)


def padded_stencil(chain):
    shape = chain.shape
    _pad(chain)
    taps = [(0, 0), (2, 2), *chain.rng.sample([(0, 1), (1, 0), (1, 1), (2, 0), (1, 2)], 1)]
    chain.define(shape, " + ".join(f"{chain.latest}[vi + {a}, vj + {b}]" for a, b in taps))


def convolution(chain):
    rows, cols = chain.shape
    _pad(chain)
    stride = chain.rng.choice([1, 2]) if isinstance(cols, int) else 1
    cols = cols if stride == 1 else (cols + 1) // 2
    height = chain.rng.choice([1, 2, 3])
    weights, out = chain.param(height, 3), chain.result(rows, cols)
    term = f"{{}} + {chain.latest}[vi + vr, vj * {stride} + vs] * {weights}[vr, vs]"
    chain.reduce(out, "vi, vj", {"i": rows, "j": cols, "r": height, "s": 3}, "SSRR", 0, term)
    chain.latest = out


def reduction(chain):
    rows, cols = chain.shape
    x, out = f"{chain.latest}[vi, vk]", chain.result(rows)
    start, update = chain.rng.choice(
        [(0, f"{{}} + {x}"), (3, f"{x} + {{}}"), (-99, f"T.max({{}}, {x})"), (1, f"{x} - {{}}")]
    )
    chain.reduce(out, "vi", {"i": rows, "k": cols}, "SR", start, update)
    if chain.rng.random() < 0.6:
        chain.define((rows, cols), f"{chain.latest}[vi, vj] - {out}[vi]")
    else:
        chain.define((rows, 1), f"{out}[vi] * 2")


def matmul(chain):
    rows, depth = chain.shape
    cols = chain.rng.choice(EXTENTS)
    weights, out = chain.param(cols, depth), chain.result(rows, cols)
    term = f"{{}} + {chain.latest}[vi, vk] * {weights}[vj, vk]"
    start = chain.rng.choice(["0", "0", f"{chain.param(cols)}[vj]"])
    chain.reduce(out, "vi, vj", {"i": rows, "j": cols, "k": depth}, "SSR", start, term)
    chain.latest = out


def tuple_reduction(chain):
    """Two values that read each other. Ties are common, and most of these keep their order."""
    rng, (rows, cols) = chain.rng, chain.shape
    first, second = chain.result(rows), chain.result(rows)
    a, b, x = f"{first}[vi]", f"{second}[vi]", f"{chain.latest}[vi, vk]"
    index = rng.choice(["vk", "vk", "vk % 2", f"{chain.param(cols)}[vk]"])
    index = f'T.Cast("{chain.dtype}", {index})'
    takes = rng.choice(
        [
            *(f"{x} {test} {a}" for test in ("<", "<=", ">", ">=")),
            f"not {a} >= {x}",
            f"{x} > {a} or ({x} == {a} and {index} < {b})",
            f"vk % 3 != 1 and {x} > {a}",
        ]
    )
    sign = f"T.if_then_else({x} > 0, {x} * 0 + 1, {x} * 0 - 1)"
    body = rng.choice(
        [
            f"if {takes}:\n    {a} = {x}\n    {b} = {index}",
            f"p = T.Select({takes}, {x}, {a})\nq = T.Select({takes}, {index}, {b})\n"
            f"{a} = p\n{b} = q",
            f"{b} = T.Select({takes}, {index}, {b})\n{a} = T.max({a}, {x})",
            f"{b} = T.Select({a} > {x} or ({a} == {x} and {b} < {index}), {b}, {index})\n"
            f"{a} = T.Select({a} > {x}, {a}, {x})",
            f"{b} = T.max({b}, T.min({a}, {x}))\n{a} = T.max({a}, {x})",
            f"{a} = {a} * {sign}\n{b} = {b} * {sign} + {x}",
            f"if {x} > 0:\n    {a} += {x}\n    {b} = T.min({b}, {index})",
        ]
    )
    init = f"{a} = {rng.choice([-99, 0, 1])}; {b} = {rng.choice([-1, 0, 2])}"
    chain.block(first, {"i": rows, "k": cols}, body, "SR", init)
    chain.define((rows, rng.choice([1, cols])), f"{chain.latest}[vi, vj] + {a} * 2 - {b}")


def scaled_sum(chain):
    """Its terms need the whole of an earlier sum."""
    rows, cols = chain.shape
    x, total, out = f"{chain.latest}[vi, vk]", chain.result(rows), chain.result(rows)
    chain.reduce(total, "vi", {"i": rows, "k": cols}, "SR", 0, f"{{}} + {x}")
    term = chain.rng.choice([f"{x} * {total}[vi]", f"({x} - {total}[vi]) * (vk % 2)"])
    chain.reduce(out, "vi", {"i": rows, "k": cols}, "SR", chain.rng.choice("01"), f"{{}} + {term}")
    chain.define((rows, 1), f"{out}[vi] + {total}[vi]")


def _mask(rng, depth=2):
    if depth and rng.random() < 0.35:
        return (
            f"({_mask(rng, depth - 1)} {rng.choice(['and', 'and', 'or'])} {_mask(rng, depth - 1)})"
        )
    a, b = rng.randint(-3, 3), rng.randint(2, 4)
    left, right = rng.choice(
        [
            *[("vk", f"vi + {a}")] * 3,
            ("vk", b),
            (f"vk * {b}", f"vi * 3 + {a}"),
            (f"vk // {b}", f"(vi + {a}) // {rng.randint(2, 4)}"),
            (f"T.abs(vi - vk + {a})", b),
            ("vk", f"T.{rng.choice(['min', 'max'])}(vi + {a}, {b})"),
            (f"vk % {b}", "vi"),
        ]
    )
    return f"{left} {rng.choice(['<', '<=', '<=', '>', '>=', '==', '!='])} {right}"


def masked(chain):
    """A product with some terms masked. What stands in for them is nearly always zero."""
    rng, (rows, depth), cols = chain.rng, chain.shape, chain.rng.choice(EXTENTS)
    sides = [f"{chain.latest}[vi, vk]", rng.choice("00001")]
    rng.shuffle(sides)
    term = f"T.if_then_else({_mask(rng)}, {', '.join(sides)})"
    if rng.random() < 0.3:
        chain.define((rows, depth), term.replace("vk", "vj"))
        term = f"{chain.latest}[vi, vk]"
    weights, out = chain.param(cols, depth), chain.result(rows, cols)
    extents, update = {"i": rows, "j": cols, "k": depth}, f"{{}} + {term} * {weights}[vj, vk]"
    if rng.random() < 0.5:
        chain.reduce(out, "vi, vj", extents, "SSR", rng.choice("02"), update)
    else:
        chain.block(out, {"i": rows, "j": cols}, f"{out}[vi, vj] = 1")
        chain.block(out, extents, f"{out}[vi, vj] = {update.format(f'{out}[vi, vj]')}", "SSR")
    chain.latest = out


def in_place(chain):
    """Updates the latest matrix, or an earlier one that others have read already."""
    rows, cols = chain.shape
    twins = [n for n, shape in (chain.params | chain.results).items() if shape == chain.shape]
    out, extents = chain.rng.choice(twins), {"i": rows, "j": cols}
    target, x = f"{out}[vi, vj]", f"{chain.latest}[vi, vj]"
    match chain.rng.randrange(4):
        case 0:
            chain.block(out, extents, f"{target} = {target} * 2 - {x} + 1")
        case 1:
            chain.block(out, extents, f"{target} = {x} + 1", where="(i + j) % 3 != 1")
        case 2:
            chain.block(out, extents, f"{target} = {x} - {out}[vi, vj - 1]", where="j >= 1")
        case _:
            body = f"{target} = {target} + {chain.param(3, cols)}[vk, vj]"
            chain.block(out, {**extents, "k": 3}, body, "SSR")
    chain.latest = out


def resampled(chain):
    rows, cols = chain.shape
    x, choice = chain.latest, chain.rng.randrange(4)
    if not isinstance(cols, int) or choice == 0:
        chain.define((rows, cols), f"{x}[vi, 0] + {x}[vi, vj]")
    elif choice == 1:
        chain.define((rows, (cols + 1) // 2), f"{x}[vi, vj * 2]")
    elif choice == 3 and cols > 5:
        chain.define((rows, 2 * cols - 4), f"{x}[vi, vj // 2] - {x}[vi, vj // 2 + 2]")
    elif choice == 2 and isinstance(rows, int):
        flat = f"(vi * {rows} + vj)"
        chain.define((cols, rows), f"{x}[{flat} // {cols}, {flat} % {cols}]")
    else:
        chain.define((rows, max(cols - 1, 1)), f"{x}[vi, vj + {int(cols > 1)}]")


def data_dependent(chain):
    rows, cols = chain.shape
    x = f"{chain.latest}[vi, vj]"
    if chain.rng.random() < 0.5:
        column = f'T.Cast("int32", T.abs({chain.param(rows, cols)}[vi, vj])) % ({cols})'
        chain.define((rows, cols), f"{chain.latest}[vi, {column}]")
        return
    chain.define((rows, cols), "1")
    test = chain.rng.choice([f"if {x} > 0:", f"held = {x}\nif held > 0:"])
    chain.block(chain.latest, {"i": rows, "j": cols}, f"{test}\n    {chain.latest}[vi, vj] = {x}")


def scattered(chain):
    """Rows or elements go where data say, and often meet."""
    rng, (rows, cols), x = chain.rng, chain.shape, f"{chain.latest}[vi, vj]"
    source = f"{chain.param(rows)}[vi]" if rng.random() < 0.6 else x
    chain.define((rows, cols), "2")
    target = f'{chain.latest}[T.Cast("int32", T.abs({source})) % ({rows}), vj]'
    bodies = [f"{target} = {x}", f"{target} += {x}", f"{target} = T.max({target}, {x})"]
    body = rng.choice(
        [*bodies, *bodies, f"{target} = {x} - {target}", f"T.atomic_add({target}, {x})"]
    )
    guard = rng.choice(["", "", f"if {source} != 1:\n    ", f"assert {x} == {x}\n"])
    chain.block(chain.latest, {"i": rows, "j": cols}, guard + body)


def repeated(chain):
    """A `while` in a block, on its own element or on scratch that the whole function shares."""
    (rows, cols), x = chain.shape, f"{chain.latest}[vi, vj]"
    state = f"{chain.result(1)}[0]" if chain.rng.random() < 0.5 else None
    out = chain.result(rows, cols)
    held = state or f"{out}[vi, vj]"
    body = f"{held} = T.min({x}, 9)\nwhile {held} > 0:\n    {held} -= 2\n{out}[vi, vj] = {held} + 1"
    chain.block(out, {"i": rows, "j": cols}, body)
    chain.latest = out


def total(chain):
    rows, cols = chain.shape
    out, x = chain.result(), f"{chain.latest}[vi, vj]"
    chain.reduce(out, "()", {"i": rows, "j": cols}, "RR", 0, f"{{}} + {x}")
    chain.define((rows, cols), f"{x} - {out}[()]")


def shared_nest(chain):
    """Two blocks that are written under one row loop."""
    rows, cols = chain.shape
    first, second = chain.result(rows, cols), chain.result(rows, cols)
    lines = [f"for i in range({rows}):"]
    for out, value in [
        (first, f"{chain.latest}[vi, vj] + 2"),
        (second, f"{first}[vi, {cols} - 1 - vj]"),
    ]:
        lines += [
            f"    for j in range({cols}):",
            f'        with T.block("{out}"):',
            '            vi, vj = T.axis.remap("SS", [i, j])',
            f"            {out}[vi, vj] = {value}",
        ]
    chain.statements.append("\n".join(lines))
    chain.latest = second


STAGES = (
    *(elementwise, elementwise, broadcast, transposed, padded_stencil, convolution),
    *(reduction, matmul, matmul, in_place, resampled, shared_nest, data_dependent, total),
    *(scaled_sum, masked, masked, tuple_reduction, tuple_reduction),
    *(scattered, scattered, repeated),
)


def draw_program(rng):
    """All values stay small whole numbers, so results are exact in any order of summation."""
    chain = _Chain(rng, rng.choice(["float32", "int32"]))
    shape = [size if rng.random() < 0.15 else rng.choice(EXTENTS) for size in "mn"]
    sizes = [extent for extent in shape if isinstance(extent, str)]
    chain.latest = chain.param(*shape)
    stages = rng.choices(STAGES, k=rng.choice([1, 2, 2, 3]))
    for stage in stages:
        stage(chain)
    shown = [name for name in chain.results if name == chain.latest or rng.random() < 0.08]
    params = chain.params | {name: chain.results.pop(name) for name in shown}
    typed = [{n: (s, chain.dtype) for n, s in group.items()} for group in (params, chain.results)]
    text = script(*typed, *chain.statements, sizes=sizes)
    if not sizes and rng.random() < 0.12:
        text = _with_wide_extents(text)
    func = from_source(text)
    cases = [_arguments(func, rng) for _ in range(2 if sizes else 1)]
    return Program(text, [stage.__name__ for stage in stages], func, cases)


def stored_program(text):
    func, rng = from_source(text), random.Random(0)
    return Program(text, [], func, [_arguments(func, rng) for _ in range(4)])


def _with_wide_extents(text):
    """As printed TensorIR scripts have them."""

    def widened(extents):
        return re.sub(r"\d+", r"T.int64(\g<0>)", extents[0])

    return re.sub(r'(grid|range)\([\d, ]+\)|\([\d, ]+\), "', widened, text)


def _arguments(func, rng):
    sizes = {e: rng.choice(SIZE_VALUES) for e in func.buffers[0].shape if hasattr(e, "name")}
    numbers = np.random.default_rng(rng.getrandbits(32))
    shapes = ([evaluate(extent, sizes) for extent in buffer.shape] for buffer in func.buffers)
    return [numbers.integers(-3, 4, shape).astype(func.buffers[0].dtype) for shape in shapes]
