"""A kernel broken on purpose for each fault that needs no Hopper feature."""

import re

import numpy as np
import pytest

from looptir.intrin.mma.ptx import ldmatrix
from looptir.ir.dtype import FLOAT32
from looptir.ir.errors import SimulationError
from looptir.ir.lowered.helper import Helper
from looptir.target.emit.atomics import atomic_function
from tests.support.cuda_kernels import Fresh, TestKernel

SHARED = {"S": ("float32", 64, 0), "next": ("float32", 64, 256), "reuse": ("float32", 64, 0)}
PUT = Helper("put", "__device__ __forceinline__ void put(float* p) {\n  *p = 1;\n}")
ADD = atomic_function("atomic_add", FLOAT32, "old + value", on_gpu=True)

# A line that ends in `//!` must be quoted, and no other.
FAULTS = {
    "global past the end": (
        "out[t + 65] = 1;  //!",
        r"out of bounds in kernel kernel: out\[128\]: the write by thread 63 of block 0 at line",
    ),
    "global before the start": ("out[t] = x[t - 1];  //!", r"out of bounds.*x\[-1\]: the read"),
    "far away": ("out[t] = x[t + (1ll << 58)];  //!", "out of bounds.*outside every buffer"),
    "null": ("*(float*)(long long)x[0] = 1;  //!", "out of bounds.*writes outside every buffer"),
    "inside a helper": ("put(&out[200]);  //!", r"out of bounds.*out\[200\]"),
    "into a shared neighbour": ("S[t + 1] = 1;  //!", r"out of bounds.*S\[64\].*S has 64 elements"),
    "local array": (
        "float tile[4] = {};\nout[t] = x[t] + tile[(int)x[0] + t];  //!",
        r"out of bounds.*tile\[4\]: thread 4 of block 0",
    ),
    "local operand": (
        "float r[4];\ncopy_vector<16>(&r[2], x);  //!\nout[t] = r[2];",
        "out of bounds.*16 bytes of a local array, which has 8",
    ),
    "misaligned vector": ("copy_vector<16>(&S[2], x);  //!", r"misaligned.*S\[2\].*8 past"),
    "misaligned ldmatrix": ("float r;\nldmatrix_x1(&r, &S[t + 1]);  //!", r"misaligned.*S\[1\]"),
    "wrong space": ("float r;\nldmatrix_x1(&r, x);  //!", r"wrong memory space.*x\[0\]"),
    "const": ("((float*)x)[t] = 1;  //!", r"read-only memory.*x\[0\]"),
    "read before a write": (
        "S[t] = t;  //!\nout[t] = S[63 - t];  //!",
        r"race.*S\[31\]: the write by thread 31 of block 0 at line \d+ is not ordered with "
        r"the read by thread 32 of block 0 at line|race.*S\[32\].*thread 32.*thread 31",
    ),
    "a read among atomics": (
        "if (t == 0) atomic_add(&out[0], 1);  //!\n"
        "if (t == 1) { atomic_add(&out[0], 1);\n  out[1] = out[0]; }  //!",
        r"race.*out\[0\]: the read by thread 1 .* the atomic by thread 0",
    ),
    "an atomic beside the store that clears it": (
        "if (t == 0) S[0] = 0;  //!\nif (t < 2) atomic_add(&S[0], 1);  //!",
        r"race.*S\[0\]: the atomic by thread 1 .* the write by thread 0",
    ),
    "write after a read": (
        "S[t] = t;\nsync_threads();\nout[t] = S[0];  //!\nif (t == 62) S[0] = 5;  //!",
        r"race.*S\[0\]",
    ),
    "one reader of many is left out": (
        "S[t] = t;\nsync_threads();\n"
        "if (t == 0 || t >= 32) for (int i = 0; i < 40; ++i) { out[t] += S[0];  //!\n"
        "  copy_vector<4>(&next[t], x); }\n"
        "if (t >= 32) sync_warp();\nif (t == 40) S[0] = 5;  //!",
        r"race.*S\[0\].*thread 40.*thread 0 ",
    ),
    "no lockstep": (
        "float v = 0;\nS[t] = t;  //!\nshuffle_xor(&v, &v, 1);\nout[t] = S[t ^ 1];  //!",
        "race",
    ),
    "a warp's barrier is not the block's": (
        "S[t] = t;  //!\nsync_warp();\nout[t] = S[t ^ 32];  //!",
        "race",
    ),
    "different values": ("out[0] = t / 33;  //!", r"race.*out\[0\].*thread 33"),
    "equal stores, then another value": (
        "out[0] = 1;  //!\ncopy_vector<4>(&S[t], x);\nif (t == 63) out[0] = 2;  //!",
        r"race.*out\[0\]",
    ),
    "a byte of a vector": (
        "if (t == 0) copy_vector<16>(S, x);  //!\nif (t == 1) ((char*)S)[9] = 1;  //!",
        r"race.*S\[2\]",
    ),
    "overlapping lifetimes": (
        "S[t] = t;  //!\nreuse[63 - t] = -1;  //!",
        "race.*made through (S|reuse) in the same memory",
    ),
    "unwritten": (
        "if (t < 63) S[t] = t;\nsync_threads();\nout[t] = S[63 - t];  //!",
        r"uninitialised read.*S\[63\]: the read by thread 0 .* nothing wrote",
    ),
    "written as another buffer": (
        "S[t] = t;  //!\nsync_threads();\nout[t] = reuse[t];  //!",
        r"uninitialised read.*reuse\[\d+\].*left in S",
    ),
    "fresh workspace": ("out[t] = scratch[t];  //!", r"uninitialised read.*scratch\[0\]"),
    "barrier under a guard": (
        "if (t < 40) sync_threads();  //!",
        r"(?s)deadlock.*threads 40-63 of block 0: exited.*threads 0-39 of block 0: waiting at",
    ),
    "two barriers": (
        "if (t < 32) sync_threads();  //!\nelse sync_threads();  //!",
        "deadlock.*diverged: thread 0 .* but thread 32",
    ),
    "half a warp": (
        "float v = 0;\nif (t % 32 < 16) shuffle_xor(&v, &v, 1);  //!",
        "(?s)deadlock.*threads 0-15, 32-47 of block 0: waiting at the shuffle_xor",
    ),
    "named barrier of half warps": (
        "if (t % 2) named_barrier<32>(1);  //!",
        "deadlock.*only part of a warp",
    ),
    "no cp_async_wait": (
        "cp_async<4>(&S[t], &x[t]);  //!\ncp_async_commit();\nout[t] = S[t];  //!",
        r"missing wait.*S\[0\].*cp_async by thread 0 .* in flight",
    ),
    "no cp_async_commit": (
        "cp_async<4>(&S[t], &x[t]);  //!\ncp_async_wait<0>();\nout[t] = S[t];  //!",
        "missing wait",
    ),
    "too many groups pending": (
        "cp_async<4>(&S[t], &x[t]);  //!\ncp_async_commit();\ncp_async_wait<1>();\n"
        "out[t] = S[t];  //!",
        "missing wait",
    ),
    "the wait after the barrier": (
        "cp_async<4>(&S[t], &x[t]);  //!\ncp_async_commit();\nsync_threads();\n"
        "cp_async_wait<0>();\nout[t] = S[t ^ 1];  //!",
        "missing wait|race",
    ),
    "a relaxed meeting orders no memory": (
        "S[t] = t;  //!\ncluster_meet();\nout[t] = S[t ^ 32];  //!",
        "race",
    ),
    "a relaxed meeting without the init fence": (
        "if (t == 0) mbarrier_init(S, 64);\ncluster_meet();\nmbarrier_arrive(S);  //!",
        "missing fence",
    ),
    "an election in half a warp": (
        "bool first;\nif (t % 2) elect_one(&first);  //!",
        "(?s)deadlock.*waiting at the elect_one",
    ),
    **{
        f"{name} of an mbarrier": (
            f"if (t == 0) {{\nmbarrier_init(S, 1);  //!\n{statement};  //!\n}}",
            r"barrier in use.*S\[\d\]",
        )
        for name, statement in [
            ("a second init", "mbarrier_init(S, 2)"),
            ("a read", "out[0] = S[1]"),
            ("a reuse", "S[1] = 0"),
        ]
    },
    "a phase that nobody waited for": (
        "if (t == 0) {\nmbarrier_init(S, 1);\nmbarrier_arrive(S);\nmbarrier_arrive(S);  //!\n}",
        "extra arrival.*before any thread has waited",
    ),
    "division by zero": ("out[t] = 5 / (int)x[0];  //!", "division by zero"),
    "crash": ("if (t == 3) __builtin_trap();", "crash.*thread 3 of block 0"),
}


def fault_of(kernel):
    x, out = np.zeros(64, "float32"), np.full(128, 7, "float32")
    x.flags.writeable = False
    arguments = {"x": x, "out": out, "scratch": Fresh(np.zeros(64, "float32"))}
    with pytest.raises(SimulationError) as caught:
        kernel.run(**arguments)
    assert (out == 7).all()
    lines = kernel.prepare(**arguments)[0].text.splitlines()
    quoted = re.findall(r"(?m)^ +(\d+) \| (.*)$", str(caught.value))
    marked = [(str(n), line.strip()) for n, line in enumerate(lines, 1) if line.endswith("//!")]
    assert quoted == marked, caught.value
    return str(caught.value)


@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_fault(body, message):
    kernel = TestKernel(body, 64, shared=SHARED, helpers=(ldmatrix(1, False), PUT, ADD))
    assert re.match(message, fault_of(kernel))


@pytest.mark.parametrize(
    "body",
    [
        "out[t] = blockIdx.x;  //!",
        "if (blockIdx.x == 0) scratch[t] = 1;  //!\nelse out[t] = scratch[t];  //!",
        "if (blockIdx.x == 1) scratch[t] = 1;  //!\nelse out[t] = scratch[t];  //!",
    ],
)
def test_blocks_are_never_ordered(body):
    assert re.match("race.*of block 1 .* of block 0", fault_of(TestKernel(body, blocks=2)))


def test_shared_memory_does_not_survive_its_block():
    body = "if (blockIdx.x == 0) S[t] = 1;\nelse out[t] = S[t];  //!"
    assert fault_of(TestKernel(body, blocks=2, shared=SHARED)).startswith("uninitialised read")


def test_a_dependent_launch_must_wait_before_it_uses_global_memory():
    body = "float v = x[t];  //!\ngrid_dependency_wait();\nout[t] = v;"
    assert "before grid_dependency_wait" in fault_of(TestKernel(body, dependent_launch=True))


def test_one_threads_wait_for_the_previous_kernel_serves_others_only_after_a_barrier():
    body = "if (t == 0) grid_dependency_wait();\nout[t] = t;  //!"
    assert "thread 1 of block 0" in fault_of(TestKernel(body, dependent_launch=True))
    out = np.zeros(32, "int32")
    TestKernel(body.replace("\n", " sync_threads();\n"), dependent_launch=True).run(out=out)
    assert list(out) == list(range(32))
