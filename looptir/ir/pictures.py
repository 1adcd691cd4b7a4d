"""Layouts as SVG: which thread holds each element, and which bank it lands in."""

from __future__ import annotations

import colorsys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from looptir.ir.addressing import BANK_LINE, MemoryMap, RegisterMap
from looptir.ir.arith import Ranges, Sum
from looptir.ir.builder.operators import describe, element_dtype
from looptir.ir.errors import ArgumentError
from looptir.ir.expr import Buffer, Const
from looptir.ir.layout import Fragment, Layout, Picture
from looptir.ir.scalar import evaluate
from looptir.ir.text.highlight import escape

_MARGIN = 18
_ROW_HEIGHT = 19
_ROW_LABELS = 24  # the width that row numbers take
_LEAST_WIDTH = 520
_NOTE_HEIGHT = 17
_NOTE_CHARACTER = 6.6  # a generous width, since the reader's font is not known
_HUES = (212, 28, 140, 345, 265, 50, 180, 305)  # in an order that keeps neighbours apart
_INK, _FAINT = "#1f2328", "#59636e"


class Cell(NamedTuple):
    number: int  # a thread or a bank: the label, and modulo 32 the colour
    detail: str  # small print beside the label
    tooltip: str


def draw_grid(
    title: str, notes: Sequence[str], columns: Sequence[int], rows: Sequence[Sequence[Cell]]
) -> Picture:
    """`columns` has the index to write above each column."""
    cell_width = 42 if rows[0][0].detail else 25
    left = _MARGIN + _ROW_LABELS
    width = max(left + cell_width * len(columns) + _MARGIN, _LEAST_WIDTH)
    room = int((width - 2 * _MARGIN) / _NOTE_CHARACTER)
    lines = [line for note in notes for line in textwrap.wrap(note, room)]
    top = _MARGIN + 22 + _NOTE_HEIGHT * len(lines) + 24
    height = top + _ROW_HEIGHT * len(rows) + _MARGIN
    heading = textwrap.shorten(title, room * 3 // 4, placeholder=" …")
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}" '
        f'font-family="system-ui, sans-serif" font-size="10" fill="{_INK}">',
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
        _text(_MARGIN, _MARGIN + 12, heading, 'font-size="15" font-weight="600"'),
        f'<g fill="{_FAINT}" font-size="12">',
        *(_text(_MARGIN, _MARGIN + 33 + _NOTE_HEIGHT * n, line) for n, line in enumerate(lines)),
        f'</g><g fill="{_FAINT}" text-anchor="middle">',
        *(_text(left + cell_width * (n + 0.5), top - 6, str(c)) for n, c in enumerate(columns)),
        *(_text(left - 12, top + _ROW_HEIGHT * n + 13, str(n)) for n in range(len(rows))),
        '</g><g text-anchor="middle">',
        *_cells(rows, left, top, cell_width),
        "</g></svg>",
    ]
    return Picture(title, "\n".join(parts))


def _cells(rows: Sequence[Sequence[Cell]], left: int, top: int, width: int) -> Iterator[str]:
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            x, y = left + width * column, top + _ROW_HEIGHT * row
            small = f'<tspan dx="3" font-size="8" opacity=".65">{cell.detail}</tspan>'
            yield (
                f"<g><title>{escape(cell.tooltip)}</title>"
                f'<rect x="{x}" y="{y}" width="{width - 1}" height="{_ROW_HEIGHT - 1}" rx="2" '
                f'fill="{_colour(cell.number)}"/><text x="{x + width // 2}" y="{y + 13}">'
                f"{cell.number}{small if cell.detail else ''}</text></g>"
            )


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}</text>'


def _colour(number: int) -> str:
    """A hue for each four: the lanes that share a row of an mma tile, or the banks of 16 bytes."""
    group, member = divmod(number % 32, 4)
    channels = colorsys.hls_to_rgb(_HUES[group] / 360, 0.89 - 0.045 * member, 0.72)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


_BANK_BYTES = 4
_BANKS = BANK_LINE // _BANK_BYTES
# Layouts repeat, so a corner of a large buffer says it all.
_SHARED_CORNER = (16, 40)  # rows and cells
_WARP_CORNER = (32, 24)  # rows and elements
_WARPGROUP_CORNER = (64, 16)


def draw_layout(layout: Layout, shape: Sequence[int], dtype: str) -> Picture:
    """The picture of a nameless buffer."""
    is_fragment = isinstance(layout, Fragment)
    rank = layout.rank if isinstance(layout, Fragment) else 1
    is_shape = isinstance(shape, tuple | list) and len(shape) >= rank
    if not is_shape or not all(type(extent) is int and 0 < extent < 2**31 for extent in shape):
        raise ArgumentError(
            f"the shape to draw has at least {rank} positive integer(s), not {describe(shape)}"
        )
    scope = "fragment" if is_fragment else "shared"
    buffer = Buffer("", tuple(map(Const, shape)), element_dtype(dtype), scope, layout=layout)
    return draw_buffer(buffer)


def draw_buffer(buffer: Buffer) -> Picture:
    """For a fragment or a shared buffer of a constant shape."""
    return _threads(buffer) if isinstance(buffer.layout, Fragment) else _banks(buffer)


def _threads(buffer: Buffer) -> Picture:
    registers = RegisterMap(buffer, Ranges())
    threads = registers.layout.thread_count
    offsets = [n for n in range(threads) if not n & ~registers.layout.replica_bits]
    rows, columns = map(min, _plane(buffer), _WARP_CORNER if threads == 32 else _WARPGROUP_CORNER)

    def cell(row: int, column: int) -> Cell:
        indices = _indices(buffer, row, column)
        thread, value = registers.thread(indices).const, registers.register(indices).const
        holders = ", ".join(str(thread + offset) for offset in offsets)
        who = f"thread{'s' * (len(offsets) > 1)} {holders}"
        return Cell(thread, str(value), f"{_element(buffer, indices)}: {who}, value {value}")

    shown = "the thread that holds it"
    if len(offsets) > 1:
        more = ", ".join(f"+{offset}" for offset in offsets[1:8]) + ", …" * (len(offsets) > 8)
        shown = f"the first of the {len(offsets)} threads that each hold it (the others: {more})"
    notes = [
        f"Each cell is an element. It shows {shown} and, in small print, its "
        f"place among that thread's {registers.size} values.",
        *_cut(buffer, rows, columns),
    ]
    title = f"{buffer.name} {_shape_text(buffer)} in the registers of {threads} threads"
    cells = [[cell(row, column) for column in range(columns)] for row in range(rows)]
    return draw_grid(title.strip(), notes, range(columns), cells)


def _banks(buffer: Buffer) -> Picture:
    memory, size = MemoryMap(buffer, Ranges()), buffer.dtype.bytes
    step = max(_BANK_BYTES // size, 1)
    height, width = _plane(buffer)
    rows, columns = min(height, _SHARED_CORNER[0]), min(width, _SHARED_CORNER[1] * step)

    def byte(row: int, column: int) -> int:
        return int(evaluate(memory.offset(_indices(buffer, row, column)), {})) * size

    def cell(row: int, column: int) -> Cell:
        start = byte(row, column)
        bank = start // _BANK_BYTES % _BANKS
        element = _element(buffer, _indices(buffer, row, column))
        return Cell(bank, "", f"{element}: byte {start}, bank {bank}")

    unit = f"{step} elements" if step > 1 else "an element"
    notes = [f"Each cell is {unit}. It shows the bank, counted from the buffer's start."]
    if height >= 8 and width * size >= 16:
        corner = [(row, column) for row in range(8) for column in range(16 // size)]
        words = {byte(*element) // _BANK_BYTES for element in corner}
        ways = max(Counter(word % _BANKS for word in words).values())
        outcome = "no bank conflict" if ways == 1 else f"{ways}-way bank conflicts"
        notes.append(f"Reading 16 bytes from each of the first 8 rows meets {outcome}.")
    notes += _cut(buffer, rows, columns)
    title = f"{buffer.name} {_shape_text(buffer)} {buffer.dtype}, {_arrangement(memory, width)}"
    starts = range(0, columns, step)
    cells = [[cell(row, column) for column in starts] for row in range(rows)]
    return draw_grid(title.strip(), notes, starts, cells)


def _arrangement(memory: MemoryMap, width: int) -> str:
    if memory.layout:
        return repr(memory.layout)
    pitch = memory.strides[-2].const if len(memory.strides) > 1 else width
    return "row-major" if pitch == width else f"rows padded to {pitch}"


def _extents(buffer: Buffer) -> list[int]:
    return [int(extent) for extent in buffer.shape if isinstance(extent, Const)]


def _plane(buffer: Buffer) -> list[int]:
    """The rows and the columns. A vector is one row."""
    return [1, 1, *_extents(buffer)][-2:]


def _indices(buffer: Buffer, row: int, column: int) -> list[Sum]:
    rank = len(buffer.shape)
    return [Sum.of(index) for index in [*[0] * rank, row, column][2:]]


def _element(buffer: Buffer, indices: Sequence[Sum]) -> str:
    return f"{buffer.name}{[index.const for index in indices]}"


def _shape_text(buffer: Buffer) -> str:
    return "×".join(map(str, _extents(buffer))) or "scalar"


def _cut(buffer: Buffer, rows: int, columns: int) -> list[str]:
    """A note, if only a part is drawn."""
    leading = _extents(buffer)[:-2]
    if [rows, columns] == _plane(buffer) and all(extent == 1 for extent in leading):
        return []
    parts = [*("0" for _ in leading), f":{rows}", f":{columns}"][-len(buffer.shape) :]
    return [f"Only [{', '.join(parts)}] is drawn."]
