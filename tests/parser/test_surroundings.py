"""What a decorated function sees of the Python around it."""

import linecache
import runpy

import pytest

from looptir.ir.errors import ScriptError

PROGRAM = """
from looptir.script import ir as I, tir as T

rows = columns = value = 99

def make(rows, dtype):
    value = 7

    def inner(columns):
        @I.ir_module
        class Module:
            depth = 5

            @T.prim_func
            def main(A: T.Buffer((rows, columns, depth), dtype)):
                A[0, 0, 0] = value

        return Module

    return inner(3)

module = make(2, "int8")
"""


def check(module):
    assert 'A: T.Buffer((2, 3, 5), "int8")' in module.script()
    assert "A[0, 0, 0] = 7" in module.script()


@pytest.mark.parametrize("first_line", ["", "from __future__ import annotations"])
def test_values_that_only_annotations_use(tmp_path, first_line):
    path = tmp_path / "program.py"
    path.write_text(first_line + PROGRAM)
    check(runpy.run_path(str(path))["module"])


def test_a_notebook_cell(monkeypatch):
    """A notebook compiles each cell under a made-up name, and puts its text in `linecache`."""
    name = "<cell-1>"
    monkeypatch.setitem(linecache.cache, name, (len(PROGRAM), None, PROGRAM.splitlines(True), name))
    namespace = {}
    exec(compile(PROGRAM, name, "exec"), namespace)
    check(namespace["module"])


def test_a_function_without_text_points_to_from_source():
    with pytest.raises(ScriptError, match="from_source"):
        exec(compile(PROGRAM, "<stdin>", "exec"), {})
