import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import looptir as lt
from looptir.script import tir as T
from tests.support.backends import build


@T.prim_func
def double(A: T.Buffer((8,), "float32"), B: T.Buffer((8,), "float32")):
    for i in range(8):
        with T.block("out"):
            vi = T.axis.spatial(8, i)
            B[vi] = A[vi] * 2


@T.prim_func
def negate(A: T.Buffer((8,), "float32"), B: T.Buffer((8,), "float32")):
    for i in range(8):
        with T.block("out"):
            vi = T.axis.spatial(8, i)
            B[vi] = -A[vi]


def result_of(function):
    a, b = np.arange(8, dtype="float32"), np.zeros(8, "float32")
    function(a, b)
    return b


def on_threads():
    sch = lt.Schedule(double)
    outer, inner = sch.split(sch.get_loops(sch.get_sblock("out"))[0], [None, 4])
    sch.bind(outer, "blockIdx.x")
    sch.bind(inner, "threadIdx.x")
    return sch


def test_a_schedule_builds(target):
    mod = build(on_threads(), target)
    for function in (mod, mod["main"], mod["double"], mod[mod.entry_name]):
        assert_array_equal(result_of(function), 2 * np.arange(8))
    assert "__global__" in mod.imported_modules[0].get_source()


def test_each_way_to_name_the_target_and_the_function():
    with lt.Target("llvm"):
        from_context = lt.build(double, name="twice")
    for mod in (from_context, lt.build(double, "c"), lt.build(double, None, "cpu")):
        assert mod.target.kind == "c"
        assert_array_equal(result_of(mod), 2 * np.arange(8))
    assert from_context.entry_name == "twice"


def test_a_module_of_two_functions_has_no_entry():
    mod = lt.build(lt.IRModule({"f": double, "g": negate, "h": double}), "c")
    assert [result_of(mod[name])[1] for name in "fgh"] == [2, -1, 2]
    with pytest.raises(lt.ArgumentError, match=r"no function 'main'.*\['f', 'g', 'h'\]"):
        result_of(mod)


def test_lowering_prints_the_kernels():
    assert str(lt.lower(double, target="c")) in lt.build(double, "c").get_source()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("text",), "expected a PrimFunc"),
        ((lt.IRModule(),), "no function"),
        ((double, [1, 2]), "create_prim_func"),
        ((double, "c", "c"), "twice"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(lt.ArgumentError, match=message):
        lt.build(*arguments)


def test_a_dump_has_every_step_the_trace_and_the_source(tmp_path):
    sch = on_threads()
    sch.dump(tmp_path / "new" / "folder", "cuda-sim")
    files = {path.name: path.read_text() for path in (tmp_path / "new" / "folder").glob("[!.]*")}
    assert files.pop("kernel.cu") == lt.build(sch, "cuda-sim").get_source()
    assert files.pop("trace.py").strip() == str(sch.trace).strip()
    assert files.pop("schedule.html").startswith("<!doctype html>")
    assert len(files) == len(sch.history)
    for name, (step, mod) in zip(sorted(files), sch.history, strict=True):
        assert step in name
        assert lt.ir.structural_equal(lt.script.from_source(files[name]), mod)


def test_a_dump_replaces_the_last_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "07_notes.py").write_text("mine")
    on_threads().copy().dump(tmp_path, "cuda-sim")
    lt.Schedule(double).dump(tmp_path, "cuda-sim")  # No loop is bound yet.
    assert "blockIdx.x" in (tmp_path / "no_kernel.txt").read_text()
    assert not (tmp_path / "kernel.cu").exists()
    lt.Schedule(double).dump(tmp_path, "c")
    names = sorted(path.name for path in tmp_path.glob("[!.]*"))
    assert names[1:] == ["07_notes.py", "kernel.cpp", "schedule.html", "trace.py"]
    with pytest.raises(lt.ArgumentError, match="cannot dump"):
        lt.Schedule(double).dump(tmp_path / "07_notes.py", "c")


def test_a_dump_overwrites_no_file_of_the_users(tmp_path):
    (tmp_path / "trace.py").write_text("# mine")
    with pytest.raises(lt.ArgumentError, match=r"trace\.py is not from a dump"):
        lt.Schedule(double).dump(tmp_path, "c")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"trace.py": "# mine"}


FORKING = """
import os, signal, numpy as np, looptir as lt
from looptir import te
B = te.compute((64,), lambda i: i * 2, "B")
sch = lt.Schedule(te.create_prim_func([B]))
sch.parallel(*sch.get_loops("B"))
mod = lt.build(sch, "c")
def check():
    mod(b := np.zeros(64, "int32"))
    assert (b == 2 * np.arange(64)).all()
check()
if (child := os.fork()) == 0:
    signal.alarm(30)
    check()
    os._exit(0)
check()
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_forked_child_runs_parallel_loops():
    root, environment = Path(lt.__path__[0]).parent, {**os.environ, "OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", FORKING], cwd=root, env=environment, check=True)
