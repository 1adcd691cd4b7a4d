"""Small spaces to tune. Importing this registers intrinsics that break their promise."""

import looptir as lt
from looptir import ops
from looptir.intrin import TensorIntrin
from looptir.script import tir as T

FAULTS = {
    "right": "b[i] = 2 * a[i];",
    "wrong": "b[i] = i == 7 ? b[i] : 2 * a[i];",  # It misses one element.
    "crash": "__builtin_trap();",
    "hang": "for (volatile bool forever = true; forever;) {}",
}


def doubling(size=64):
    x = ops.placeholder((size,), name="x")
    return ops.function([x], x * 2)


def split_anyhow(sch):
    (loop,) = sch.get_loops("multiply")
    sch.split(loop, sch.sample_perfect_tile(loop, 3, -1))


def space():
    """28 schedules."""
    return lt.Space(doubling(), split_anyhow)


@T.prim_func
def _desc(A: T.Buffer((8,)), B: T.Buffer((8,))):
    for i in range(8):
        with T.block("twice"):
            vi = T.axis.spatial(8, i)
            B[vi] = A[vi] * 2


def _register(name, statement):
    source = f"void twice(float* b, const float* a) {{ for (int i = 0; i < 8; ++i) {statement} }}"

    @T.prim_func
    def impl(A: T.Buffer((8,)), B: T.Buffer((8,))):
        T.func_attr({"c_source": source})
        T.evaluate(T.call_extern("void", "twice", B.access_ptr("w"), A.access_ptr("r")))

    TensorIntrin.register(f"twice_{name}", _desc, impl, override=True)


for _fault in FAULTS.items():
    _register(*_fault)


def with_faults(sch):
    """Each intrinsic, and one choice that `tensorize` refuses."""
    choice = sch.get(sch.sample_categorical(list(range(5)), [1] * 5))
    _, inner = sch.split(sch.get_loops("multiply")[0], [None, 8 if choice < 4 else 4])
    sch.tensorize(inner, f"twice_{list(FAULTS)[choice % 4]}")
