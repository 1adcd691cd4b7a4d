"""The web page of a dump, and the layouts on it."""

from collections import Counter, defaultdict
from html.parser import HTMLParser

import pytest

import looptir as lt
from tests.support.gemms import product
from tests.support.schedules import matmul


class Page(HTMLParser):
    """By section: its text, and the lines of its listing as (tag, text)."""

    def __init__(self, sch, folder, target):
        super().__init__()
        self.tags, self.text, self.lines = Counter(), defaultdict(str), defaultdict(list)
        self.section, self.in_listing = None, False
        sch.dump(folder, target)
        self.feed((folder / "schedule.html").read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags[tag] += 1
        assert "src" not in attrs and attrs.get("href", "#").startswith("#")
        if tag in ("section", "script"):
            self.section, self.in_listing = attrs.get("id"), False
        if self.in_listing and tag in ("div", "ins", "del", "summary"):
            self.lines[self.section].append([tag, ""])
        self.in_listing |= attrs.get("class") == "listing"

    def handle_data(self, data):
        self.text[self.section] += data
        if self.in_listing:
            self.lines[self.section][-1][1] += data.strip("\n")

    def listing(self, section, *tags):
        return [text for tag, text in self.lines[section] if tag in ("div", *tags)]


def on_tensor_cores():
    sch = lt.Schedule(product(16, 8, 16))
    i, _, _ = sch.get_loops("C")
    warp, i = sch.split(i, [None, 16])
    sch.bind(warp, "warp")
    for operand in (0, 1):
        copy = sch.cache_read("C", operand, "shared")
        sch.compute_at(copy, warp)
        sch.set_layout(copy, ("write", 0), lt.layout.swizzle(32))
        sch.cache_read("C", operand, "fragment")
    sch.reverse_compute_at(sch.cache_write("C", 0, "fragment"), warp)
    sch.decompose_reduction("C", i)
    sch.tensorize(i, "mma")
    return sch


def test_the_page_has_each_step_its_diff_the_source_and_the_report(tmp_path):
    sch = on_tensor_cores()
    page = Page(sch, tmp_path, "cuda-sim")
    scripts = [mod.script().splitlines() for _, mod in sch.history]
    for number, (name, _) in enumerate(sch.history):
        section = f"step-{number}"
        assert page.listing(section, "ins") == scripts[number]
        if number:
            assert f"sch.{name}(" in page.text[section]
            before = [line.strip() for line in page.listing(section, "del")]
            assert before == [line.strip() for line in scripts[number - 1]]
    assert page.listing("source") == (tmp_path / "kernel.cu").read_text().splitlines()
    assert "m16n8k16" in page.text["report"]
    assert page.tags["svg"] == 5


def test_a_step_that_changes_nothing_is_not_taken_for_the_next(tmp_path):
    sch = lt.Schedule(matmul(2, 3, 4))
    i, j, _ = sch.get_loops("C")
    sch.reorder(i, j)
    sch.reorder(j, i)
    last = sch.trace.as_python()[-1]
    page = Page(sch.copy(), tmp_path, "c")
    assert last in page.text[f"step-{len(sch.history) - 1}"]


@pytest.mark.parametrize("target", ["c", "cuda-sim"])
def test_a_users_text_stays_text(tmp_path, target):
    markup = "</div></pre></section><script>alert(1)</script><img src=x>&lt;"
    A = lt.te.placeholder((4,), name=f"A{markup}")
    sch = lt.Schedule(lt.te.create_prim_func([A, lt.te.compute((4,), lambda i: A[i], markup)]))
    sch.annotate(markup, markup, markup)
    page = Page(sch, tmp_path, target)
    assert page.tags["script"] == 1 and not page.tags["img"]
    assert markup in page.text["step-1"]
    assert ("does not build" in page.text["no-kernel"]) == (target == "cuda-sim")


def test_layouts_are_drawn_as_lowering_settles_them():
    pictures = lt.draw_layouts(on_tensor_cores(), "cuda-sim")
    assert pictures["A_shared"].title == "A_shared 16×16 float16, swizzle(32)"
    assert "C_fragment[9, 3]: thread 5, value 3" in pictures["C_fragment"].svg
    with pytest.raises(lt.ArgumentError, match="GPU"):
        lt.draw_layouts(on_tensor_cores(), "c")
