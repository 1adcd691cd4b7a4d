"""Printing a module as CUDA C++ that launches itself: the launch plan as C functions."""

from __future__ import annotations

import functools
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from looptir.ir import make
from looptir.ir.dtype import INT64, DType
from looptir.ir.expr import FACTS, Buffer, Const, Expr, Var
from looptir.ir.lowered.kernel import FAILED, INDEX_BITS, Argument, Kernel, Program, TensorMap
from looptir.ir.visit import walk_expr
from looptir.runtime.binding import alignment_of
from looptir.runtime.views import ALLOCATION_ALIGNMENT
from looptir.target.emit.code import Code
from looptir.target.emit.expressions import ExprPrinter
from looptir.target.emit.functions import C_TYPES, FUNCTION_NAMES
from looptir.target.emit.names import Names, identifier
from looptir.target.emit.narrow_floats import DEVICE, NAMES
from looptir.target.source import WIDTH, Source, c_string, wrap

_MAPS_SECTION = "// Tensor maps.\n"
_OWN_NAMES = (
    *("Span", "misplaced", "overlap", "padded", "launch_all", "encode", "size_t", "cuuint64_t"),
    *("workspace", "stream", "why", "kernels", "dim3", *FUNCTION_NAMES),
    *("new_error_word", "error_word"),
)


def emit_launcher(
    programs: Mapping[str, Program],
    symbols: Mapping[str, Sequence[str]],
    source: Source,
    arch: str,
    stem: str,
) -> tuple[str, str]:
    """The texts of `stem`.h and `stem`.cu. Every public name in them starts with `stem`."""
    prefix, exprs, public = identifier(stem).rstrip("_"), ExprPrinter(), Names()
    maps: list[TensorMap] = []
    declarations: list[str] = []
    definitions: list[str] = []
    for name, program in programs.items():
        own = public.declare(prefix if len(programs) == 1 else f"{prefix}_{name}").rstrip("_")
        printer = _FunctionPrinter(program, own, exprs, maps)
        declarations += printer.declarations()
        definitions += printer.definitions(symbols[name])
    support = Path(__file__).with_suffix(".h").read_text("utf-8")
    support = support if maps else support.partition(_MAPS_SECTION)[0]
    gencode = f"arch={arch.replace('sm_', 'compute_')},code={arch}"
    header = [
        f"// Exported by looptir. Link with {stem}.cu, whose first lines say how to build it.",
        *("#pragma once", "", "#include <cuda_runtime_api.h>", "#include <stdbool.h>", ""),
        *("#ifdef __cplusplus", 'extern "C" {', "#endif", "", *declarations),
        *("#ifdef __cplusplus", "}", "#endif", ""),
    ]
    text = [
        "// Exported by looptir. Without -fmad=false, floats would round differently.",
        f"//   nvcc -std=c++17 -fmad=false -gencode {gencode} -c {stem}.cu\n",
        # An intrinsic's headers must first be read outside the namespace.
        *re.findall(r"^[ \t]*#[ \t]*include\b.*", source.prelude, re.MULTILINE),
        f"namespace {prefix}_kernels {{\n",
        source.prelude + source.kernels.replace('extern "C" __global__', "__global__"),
        f"}}  // namespace {prefix}_kernels\n",
        f'#include <cuda.h>\n\n#include <initializer_list>\n\n#include "{stem}.h"\n',
        f"namespace {prefix}_host {{\n\nnamespace kernels = {prefix}_kernels;\n",
        support.replace("BLANK_COUNT", str(len(maps))).rstrip() + "\n",
        *(
            f"{(h.simulated or h.source).replace(DEVICE, 'inline').strip()}\n"
            for h in exprs.helpers
        ),
        *definitions,
        f"}}  // namespace {prefix}_host\n",
    ]
    return "\n".join(header), "\n".join(text)


def _braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _bytes_of(shape: Sequence[Expr], dtype: DType) -> Expr:
    factors = [make.cast(INT64, factor) for factor in (*shape, Const(dtype.bytes))]
    return functools.reduce(make.mul, factors)


class _FunctionPrinter:
    def __init__(
        self, program: Program, name: str, exprs: ExprPrinter, maps: list[TensorMap]
    ) -> None:
        """`maps` gathers the tensor maps of the whole file."""
        self._program, self._name, self._exprs, self._maps = program, name, exprs, maps
        self._names = Names(_OWN_NAMES)
        self._arrays = [argument for argument in program.arguments if argument.shape is not None]
        self._spelled = {a.param: self._names.declare(a.name) for a in program.arguments}
        self._measures = [e for a in self._arrays for e in (*(a.shape or ()), *(a.strides or ()))]
        self._sizes: list[Var] = []  # the variables that Python reads off the arrays
        for node in (node for expr in self._measures for node in walk_expr(expr)):
            if isinstance(node, Var) and node not in self._spelled:
                self._spelled[node] = self._names.declare(node.name)
                self._sizes.append(node)
        for param, text in self._spelled.items():
            if isinstance(param, Var):
                exprs.variables[param] = Code(text)

    def _text(self, expr: Expr) -> str:
        if isinstance(expr, Const) and expr.dtype == INT64:
            return str(expr.value)  # Standing alone, it needs no suffix.
        return self._exprs.code(expr).text

    def _parameter(self, param: Buffer | Var, written: bool = False) -> str:
        dtype, name = param.dtype, self._spelled[param]
        if isinstance(param, Var):  # C has no narrow floats, so those are passed as their bits.
            return f"{C_TYPES[f'uint{dtype.bits}' if dtype in NAMES else dtype]} {name}"
        element = "void" if dtype in NAMES else C_TYPES[dtype]
        return f"{'' if written else 'const '}{element}* {name}"

    def _launch_signature(self) -> str:
        parameters = [self._parameter(a.param, a.written) for a in self._program.arguments]
        parameters += map(self._parameter, self._sizes)
        parameters += ["void* workspace"] * bool(self._program.workspace)
        return f"const char* {self._name}_launch({', '.join([*parameters, 'cudaStream_t stream'])})"

    def _workspace_signature(self) -> str:
        used = [p for p in self._spelled if isinstance(p, Var) and p.dtype.is_integer]
        parameters = ", ".join(map(self._parameter, used)) or "void"
        return f"size_t {self._name}_workspace_bytes({parameters})"

    def declarations(self) -> Iterator[str]:
        yield "// Queues the kernels on `stream` and returns NULL, or returns why it cannot."
        notes = [*map(self._describe, self._arrays)]
        arguments = self._program.arguments
        notes += [
            f"needs that in {identifier(a.name)}, {FACTS[x]}" for a in arguments for x in a.facts
        ]
        notes += [f"needs {self._text(a.condition)}" for a in self._program.assumptions]
        if self._program.workspace:
            notes.append(f"workspace: scratch memory on the GPU, aligned to {ALLOCATION_ALIGNMENT}")
        for note in notes:
            yield textwrap.fill(note, WIDTH, initial_indent="//   ", subsequent_indent="//     ")
        yield from (*wrap("", f"{self._launch_signature()};"), "")
        if self._program.workspace:
            yield from (*wrap("", f"{self._workspace_signature()};"), "")
        if self._program.error_word:
            yield "// Once the stream has been waited for: NULL, or which index was out of bounds."
            yield "// A launch asks too, of the calls before it."
            yield from (f"const char* {self._name}_status(void);", "")

    def _describe(self, array: Argument) -> str:
        shape, strides = (", ".join(map(self._text, x or ())) for x in (array.shape, array.strides))
        role = "read and written" if array.updated else "written" if array.written else "read"
        layout = f"strides ({strides})" if strides else "row-major"
        name = self._spelled[array.param]
        return f"{name}: {array.dtype}[{shape}], {layout}, aligned to {alignment_of(array)}, {role}"

    def definitions(self, symbols: Sequence[str]) -> Iterator[str]:
        sizes = [self._text(_bytes_of(b.shape, b.dtype)) for b in self._program.workspace]
        total = " + ".join(f"padded({size})" for size in sizes)
        if sizes:
            yield from _function(self._workspace_signature(), [f"return {total};"])
        body = [*self._checks(), *self._carve_workspace(sizes, total)]
        if word := self._program.error_word:
            yield from self._status()
            self._spelled[word] = "error_word"
            body += [f"if (auto why = {self._name}_status()) return why;"]
            body += [f"long long* error_word = {self._name}_error_word();"]
        yield from _function(self._launch_signature(), [*body, *self._launches(symbols)])

    def _status(self) -> Iterator[str]:
        name = self._name
        yield f"static long long* {name}_error_word() {{"
        yield "  static long long* const word = new_error_word();\n  return word;\n}\n"
        body = [
            f"volatile long long* word = {name}_error_word();",
            *self._refuse("!word", "there is no pinned memory to report errors in"),
            f"const long long check = *word >> {INDEX_BITS};",
            "if (check) *word = 0;",
        ]
        for number, subject in enumerate(self._program.bounds_checks, 1):
            lead = "" if subject.startswith(FAILED) else "an index is out of bounds for "
            body += self._refuse(f"check == {number}", lead + subject)
        yield from _function(f"const char* {name}_status(void)", [*body, "return nullptr;"])

    def _refuse(self, condition: str, why: str) -> Iterator[str]:
        yield f"if ({condition})"
        yield f"  return {c_string(f'{self._name}: {why}')};"

    def _checks(self) -> Iterator[str]:
        measures = (e for e in dict.fromkeys(self._measures) if not isinstance(e, Const))
        if negative := " || ".join(self._text(make.less(measure, 0)) for measure in measures):
            yield from self._refuse(negative, "a size or a stride is negative")
        for assumption in self._program.assumptions:
            condition = self._text(assumption.condition)
            yield from self._refuse(f"!({condition})", f"needs {condition} ({assumption.reason})")
        spans = {}
        for array in self._arrays:
            name, alignment = self._spelled[array.param], alignment_of(array)
            spans[array] = span = self._names.declare(f"{name}_span")
            size = _bytes_of(array.shape or (), array.dtype)
            if array.strides is not None:  # Slices may interleave, so only its start is sure.
                size = make.binary("min", size, Const(array.dtype.bytes, INT64))
            yield f"const Span {span} = {{{name}, {self._text(size)}}};"
            why = f"{name} is null, or not aligned to {alignment} bytes"
            yield from self._refuse(f"misplaced({span}, {alignment})", why)
        for n, first in enumerate(self._arrays):
            for second in (other for other in self._arrays[:n] if first.written or other.written):
                why = f"{first.name} overlaps {second.name}, and one of them is written"
                yield from self._refuse(f"overlap({spans[first]}, {spans[second]})", why)

    def _carve_workspace(self, sizes: Sequence[str], total: str) -> Iterator[str]:
        if not sizes:
            return
        why = f"workspace is null, or not aligned to {ALLOCATION_ALIGNMENT} bytes"
        span = f"{{workspace, (long long)({total})}}"
        yield from self._refuse(f"misplaced({span}, {ALLOCATION_ALIGNMENT})", why)
        start = "(char*)workspace"
        for buffer, size in zip(self._program.workspace, sizes, strict=True):
            self._spelled[buffer] = self._names.declare(buffer.name)
            yield f"char* {self._spelled[buffer]} = {start};"
            start = f"{self._spelled[buffer]} + padded({size})"

    def _launches(self, symbols: Sequence[str]) -> Iterator[str]:
        kernels, launches = self._program.kernels, []
        for var in dict.fromkeys(var for kernel in kernels for var, _ in kernel.repeats):
            self._spelled[var] = self._names.declare(var.name)
            self._exprs.variables[var] = Code(self._spelled[var])
            yield f"{C_TYPES[var.dtype]} {self._spelled[var]};"
        for kernel, symbol in zip(kernels, symbols, strict=True):
            values = []
            for param in kernel.params:
                if isinstance(param, TensorMap):
                    values.append(self._names.declare(param.var.name))
                    yield from self._encode(param, values[-1])
                else:
                    values.append(self._spelled[param])
            array = self._names.declare(f"{symbol}_parameters")
            yield f"void* {array}[] = {_braced([f'&{value}' for value in values] or ['nullptr'])};"
            launches.append((kernel, self._launch(kernel, symbol, array)))
        if any(kernel.repeats for kernel in kernels):
            yield from (*self._in_loops(launches, 0), "return nullptr;")
            return
        yield "return launch_all({"
        yield from (f"  {launch}," for _, launch in launches)
        yield "}, stream);"

    def _in_loops(self, launches: Sequence[tuple[Kernel, str]], depth: int) -> Iterator[str]:
        for loop, group in itertools.groupby(launches, lambda x: x[0].repeats[depth : depth + 1]):
            inside = list(group)
            for _, launch in () if loop else inside:
                yield f"if (auto why = launch_all({{{launch}}}, stream)) return why;"
            for var, extent in loop:
                name = self._spelled[var]
                yield f"for ({name} = 0; {name} < {self._text(extent)}; ++{name}) {{"
                yield from (f"  {line}" for line in self._in_loops(inside, depth + 1))
                yield "}"

    def _launch(self, kernel: Kernel, symbol: str, parameters: str) -> str:
        grid = _braced(self._text(make.cast(INT64, extent)) for extent in kernel.grid)
        shape = (grid, _braced(kernel.block), kernel.shared_bytes)
        dependent = str(kernel.dependent_launch).lower()
        return _braced([f"(const void*)kernels::{symbol}", *shape, dependent, parameters])

    def _encode(self, plan: TensorMap, name: str) -> Iterator[str]:
        def unsigned(exprs: Sequence[Expr]) -> str:
            texts = map(self._text, exprs)
            return _braced(text if text.isdecimal() else f"cuuint64_t({text})" for text in texts)

        rank, corners = len(plan.shape), plan.corners
        fields = [
            *(plan.buffer.dtype.bytes, rank, unsigned(plan.shape), unsigned(plan.strides)),
            *(_braced(plan.box), _braced(plan.steps or [1] * rank)),
            f"CU_TENSOR_MAP_SWIZZLE_{f'{plan.swizzle}B' if plan.swizzle else 'NONE'}",
            *(("true", _braced(corners.lower), _braced(corners.upper)) if corners else ()),
        ]
        array = self._spelled[plan.buffer]
        yield f"CUtensorMap {name};"
        yield f"if (auto why = encode({name}, {array}, {len(self._maps)}, {_braced(fields)}))"
        yield "  return why;"
        self._maps.append(plan)


def _function(signature: str, body: Iterable[str]) -> Iterator[str]:
    yield from wrap("", f'extern "C" {signature} {{')
    for line in body:
        code = line.lstrip()
        indent = " " * (2 + len(line) - len(code))
        yield from [indent + code] if '"' in code else wrap(indent, code)  # A string cannot break.
    yield "}\n"
