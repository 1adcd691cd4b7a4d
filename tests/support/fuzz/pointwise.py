"""Random pointwise programs with broadcasts and transposes, scheduled from their last block."""

import numpy as np

import looptir as lt
from looptir.script import from_source

SIZES = (2, 3, 5, 8, 12)


class Pointwise:
    """Each temporary has some of the result's axes, in an order of its own."""

    def __init__(self, rng):
        self.rng = rng
        self.axes = "ijk"[: rng.choice([2, 3])]
        self.sizes = {axis: rng.choice(SIZES) for axis in self.axes}
        self.symbolic = [axis for axis in self.axes if rng.random() < 0.5]
        self.buffers = {"X": self._some(self.axes, 1), "Y": self._some(self.axes, 0.6)}
        self.buffers["Z"] = self._some(self.buffers["Y"], 0.6)
        self.sources = {}
        for name in "PQ"[: rng.choice([1, 2])]:
            self._define(name, rng.sample(list(self.buffers), rng.choice([1, 2])))
        unread = [name for name in self.sources if name not in self.sources.get("Q", ())]
        self._define("R", ["X", *unread])

    def _some(self, axes, share):
        kept = [axis for axis in axes if self.rng.random() < share] or [axes[-1]]
        return "".join(self.rng.sample(kept, len(kept)) if self.rng.random() < 0.3 else kept)

    def _define(self, name, sources):
        self.sources[name] = sources
        used = [axis for axis in self.axes if any(axis in self.buffers[s] for s in sources)]
        self.buffers[name] = self._some(used, 1)

    def _shape(self, name):
        sizes = (f"n{a}" if a in self.symbolic else self.sizes[a] for a in self.buffers[name])
        return "".join(f"{size}, " for size in sizes)

    def _element(self, name):
        return f"{name}[{', '.join(f'v{axis}' for axis in self.buffers[name])}]"

    @property
    def func(self):
        lines = [f"n{axis} = T.int32()" for axis in self.symbolic]
        lines += [
            f"{name} = T.match_buffer({name.lower()}, ({self._shape(name)}))" for name in "XYZR"
        ]
        for name in self.sources.keys() - {"R"}:
            lines += [f'{name} = T.alloc_buffer(({self._shape(name)}), scope="local")']
        for name, sources in self.sources.items():
            axes = self.buffers[name]
            lines += [
                f"for {', '.join(axes)} in T.grid({self._shape(name)}):",
                f'    with T.block("{name}"):',
                *(f"        v{a} = T.axis.spatial({self._size(a)}, {a})" for a in axes),
                f"        {self._element(name)} = 2 * {' + '.join(map(self._element, sources))}",
            ]
        head = "@T.prim_func\ndef main(x: T.handle, y: T.handle, z: T.handle, r: T.handle):\n"
        return from_source(head + "".join(f"    {line}\n" for line in lines))

    def _size(self, axis):
        return f"n{axis}" if axis in self.symbolic else self.sizes[axis]

    def schedule(self):
        """One kernel, with every temporary in registers."""
        rng, sch = self.rng, lt.Schedule(self.func)
        *outer, inner = loops = sch.get_loops("R")
        if rng.random() < 0.6:
            count = rng.randint(2, len(loops))
            outer, inner = loops[:-count], sch.fuse(*loops[-count:])
        tile, step, thread, lanes = sch.split(
            inner, [None, rng.choice([1, 2]), 4, rng.choice([1, 2])]
        )
        block = sch.fuse(*outer, tile) if rng.random() < 0.5 else tile
        sch.transform_like("R")
        sch.bind(block, "blockIdx.x")
        sch.bind(thread, "threadIdx.x")
        if rng.random() < 0.5:
            sch.unroll(step)
        if rng.random() < 0.5:
            sch.vectorize(lanes)
        sch.parallelize_like("R")
        sch.inline_most()
        return sch

    def assert_agrees(self, call):
        """At sizes drawn anew, where they are symbolic."""
        sizes = self.sizes | {axis: self.rng.choice((1, *SIZES)) for axis in self.symbolic}
        generator = np.random.default_rng(0)
        shapes = {name: [sizes[axis] for axis in axes] for name, axes in self.buffers.items()}
        values = {
            name: generator.integers(-9, 10, shapes[name]).astype("float32") for name in "XYZ"
        }
        for name, sources in self.sources.items():
            ones = np.ones(shapes[name], "float32")
            first, *others = (
                np.einsum(
                    f"{self.buffers[s]},{self.buffers[name]}->{self.buffers[name]}", values[s], ones
                )
                for s in sources
            )
            values[name] = 2 * first + sum(others)
        result = np.full(shapes["R"], np.nan, "float32")
        call(values["X"], values["Y"], values["Z"], result)
        np.testing.assert_array_equal(result, values["R"])
