"""One chain of formulas, written either in `te` or as a script.

An index is a letter, whose size is in `extents`. A formula takes its indices, the summed ones last.
"""

import textwrap

from looptir import te
from looptir.script import from_source


class InTe:
    def __init__(self, extents):
        self.extents = extents

    def each(self, name, axes, formula, over=None):
        return te.compute([self.extents[axis] for axis in axes], formula, name)

    def fold(self, name, axes, summed, term, reducer=te.sum):
        along = [te.reduce_axis((0, self.extents[axis]), axis) for axis in summed]
        return self.each(name, axes, lambda *at: reducer(term(*at, *along), along))

    def function(self, inputs, results):
        return te.create_prim_func([*inputs, *results])


class InScript:
    """The style is "blocks"; "in place", where a stage overwrites the tensor that it is `over`;
    "loops", with no blocks; or "shared loops", where neighbours share their three outer loops."""

    def __init__(self, extents, style):
        self.extents, self.style = extents, style
        self.tensors, self.lines, self.outer = [], [], None

    def each(self, name, axes, formula, over=None):
        target, value = self._traced(name, axes, formula, axes, over)
        self._nest(name, axes, "", None, f"{target.name}[{self._names(axes)}] = {value}")
        return target

    def fold(self, name, axes, summed, term, reducer=te.sum):
        target, value = self._traced(name, axes, term, [*axes, *summed])
        at = f"{name}[{self._names(axes)}]"
        if reducer is te.sum:
            self._nest(name, axes, summed, f"{at} = 0", f"{at} += {value}")
        else:
            self._nest(
                name, axes, summed, f'{at} = T.float32("-inf")', f"{at} = T.max({at}, {value})"
            )
        return target

    def _names(self, axes):
        return ", ".join(axis if "loops" in self.style else f"v{axis}" for axis in axes)

    def _traced(self, name, axes, formula, indices, over=None):
        value = formula(*(te.var(self._names([axis])) for axis in indices))
        if self.style == "in place" and over is not None:
            return over, value
        self.tensors.append(te.placeholder([self.extents[a] for a in axes], value.dtype, name))
        return self.tensors[-1], value

    def _loops(self, axes, body):
        if not axes:
            return body
        extents = ", ".join(str(self.extents[axis]) for axis in axes)
        return [f"for {', '.join(axes)} in T.grid({extents}):", *_indented(body)]

    def _nest(self, name, axes, summed, start, update):
        if "loops" not in self.style:
            every, kinds = [*axes, *summed], "S" * len(axes) + "R" * len(summed)
            body = [f'{self._names(every)} = T.axis.remap("{kinds}", [{", ".join(every)}])']
            body += ["with T.init():", *_indented([start])] if start else []
            self.lines += self._loops(
                every, [f'with T.block("{name}"):', *_indented([*body, update])]
            )
            return
        outer, inner = list(axes[:3]), axes[3:]
        body = self._loops(inner, [start, *self._loops(summed, [update])] if start else [update])
        is_shared = self.style == "shared loops" and outer == self.outer
        self.lines += _indented(body) if is_shared else self._loops(outer, body)
        self.outer = outer

    def function(self, inputs, results):
        params = [*inputs, *results]
        sizes = dict.fromkeys(str(n) for n in self.extents.values() if not isinstance(n, int))
        lines = [f"{size} = T.int32()" for size in sizes]
        for x in params:
            lines.append(f'{x.name} = T.match_buffer({x.name}_, {x.shape}, "{x.dtype}")')
        for x in self.tensors:
            if not any(x is result for result in results):
                lines.append(f'{x.name} = T.alloc_buffer({x.shape}, "{x.dtype}")')
        head = f"def main({', '.join(f'{x.name}_: T.handle' for x in params)}):"
        return from_source("\n".join(["@T.prim_func", head, *_indented([*lines, *self.lines])]))


def _indented(lines):
    return [textwrap.indent(line, "    ") for line in lines]
