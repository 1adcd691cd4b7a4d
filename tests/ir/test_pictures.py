"""Pictures against the formulas in the PTX manual, written out again here."""

import re
from xml.etree import ElementTree

import pytest

import looptir as lt
from looptir.intrin.tensor_core.fragments import accumulator_layout
from looptir.ir.dtype import as_dtype
from looptir.ir.expr import Buffer, Const
from looptir.ir.layout import AxisAlign
from looptir.ir.pictures import draw_buffer


def cells(picture):
    """By (row, column): the two numbers of the tooltip, and the label that is drawn."""
    found = {}
    for group in ElementTree.fromstring(picture.svg).iterfind(".//{*}g[{*}title]"):
        *_, row, column, first, second = map(int, re.findall(r"\d+", group[0].text))
        found[row, column] = (first, second, int(group[2].text))
    return found


@pytest.mark.parametrize(("m", "n"), [(16, 8), (64, 16)])
def test_an_accumulator_shows_its_threads(m, n):
    drawn = cells(accumulator_layout(m, n, warps=m // 16).draw())
    assert len(drawn) == m * n
    for (row, column), (thread, value, label) in drawn.items():
        assert thread == label == row // 16 * 32 + row % 8 * 4 + column % 8 // 2
        assert value == column // 8 * 4 + row % 16 // 8 * 2 + column % 2


def test_a_replicated_element_names_all_its_threads():
    rows = lt.layout.fragment([(4, -1, 0), (8, -1, 1)], [(2, -1, 8)]).draw().svg
    assert "[9]: threads 4, 5, 6, 7, value 1" in rows and "first of the 4 threads" in rows
    assert "first of the 32 threads" in lt.layout.fragment([(32, -1, 0)], []).draw().svg


@pytest.mark.parametrize("span", [32, 64, 128])
@pytest.mark.parametrize(("dtype", "size"), [("int8", 1), ("float16", 2), ("float64", 8)])
def test_a_swizzle_shows_its_banks(span, dtype, size):
    picture = lt.layout.swizzle(span).draw((8, span // size), dtype)
    assert len(cells(picture)) == 8 * span // max(size, 4)
    for (row, column), (byte, bank, label) in cells(picture).items():
        plain = row * span + column * size
        assert byte == plain ^ (plain // 128 % (span // 16) * 16)
        assert bank == label == byte // 4 % 32
    assert "no bank conflict" in picture.svg


@pytest.mark.parametrize(
    ("options", "title", "note"),
    [
        ({}, "row-major", "8-way"),
        ({"axis_aligns": (AxisAlign(0, 64, 8),)}, "rows padded to 72", "no bank conflict"),
        ({"axis_aligns": (AxisAlign(0, 64, 32),)}, "rows padded to 96", "4-way"),
        ({"layout": lt.layout.cyclic()}, "cyclic()", "no bank conflict"),
    ],
)
def test_conflicts_are_counted(options, title, note):
    buffer = Buffer("S", (Const(32), Const(64)), as_dtype("float16"), "shared", **options)
    picture = draw_buffer(buffer)
    assert picture.title == f"S 32×64 float16, {title}"
    assert note in picture.svg and "Only [:16, :64] is drawn" in picture.svg


def test_any_name_leaves_the_svg_well_formed():
    name = '</title><script>"&\0'
    picture = draw_buffer(Buffer(name, (Const(4),), as_dtype("int32"), "shared"))
    root = ElementTree.fromstring(picture.svg)
    assert root.find(".//{*}script") is None
    assert root.get("aria-label").startswith(name[:-1])


def test_layouts_draw_themselves_in_a_notebook_and_save(tmp_path):
    lanes = lt.layout.fragment([(32, -1, 1)], [])
    for layout in (lt.layout.swizzle(64, 32), lt.layout.cyclic(4), lanes):
        layout.draw().save(tmp_path / "layout.svg")
        assert (tmp_path / "layout.svg").read_text("utf-8").strip() == layout._repr_svg_()
        assert ElementTree.parse(tmp_path / "layout.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize("shape", [(), (8,), (8, 0), (8, 1.5), "ab", 8, (8, 2**40)])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(lt.ArgumentError, match="positive integer"):
        accumulator_layout(16, 8).draw(shape)


def test_a_picture_is_not_saved_as_another_format(tmp_path):
    with pytest.raises(lt.ArgumentError, match="a picture is SVG"):
        lt.layout.swizzle(128).draw().save(tmp_path / "banks.png")
