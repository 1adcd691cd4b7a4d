"""How long the compiler itself takes, and how that grows with the program and the trace.

    python -m benchmarks.compile_time

Times are CPU time. Each case runs in a fresh process, after a small warm-up that does the imports.
Peak memory is that process's, with Python and NumPy in it.
"""

from __future__ import annotations

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import looptir as lt
from examples.gemm.program import Problem
from examples.gemm.with_mma import MmaConfig, schedule_mma
from examples.gemm.with_wgmma import WgmmaConfig, schedule_wgmma
from looptir import ops
from looptir.script import from_source

TARGET = "nvidia/nvidia-h100"
Case = Callable[
    [int], Iterator[str]
]  # does its work in phases, and yields each one's name after it

TIME_IMPORT = """
import time, numpy
start = time.process_time()
import looptir.ir
print(time.process_time() - start)
"""


def mma_gemm(size: int) -> Iterator[str]:
    sch = schedule_mma(Problem(size, size, size), MmaConfig())
    yield "schedule"
    emit(sch)
    yield "lower"


def wgmma_gemm(size: int) -> Iterator[str]:
    config = WgmmaConfig(cluster=(2, 1))
    sch = schedule_wgmma(Problem(size, size, size), config, lt.Target(TARGET).sm_count)
    yield "schedule"
    emit(sch)
    yield "lower"


def attention(length: int) -> Iterator[str]:
    q, k, v = (ops.placeholder((4, 16, length, 128), "bfloat16") for _ in range(3))
    sch = lt.auto_schedule(ops.function([q, k, v], ops.attention(q, k, v, causal=True)), TARGET)
    yield "schedule"
    emit(sch)
    yield "lower"


def attention_layer(length: int) -> Iterator[str]:
    """A norm, four projections, scores, softmax and their product with the values, by rule."""
    batch, heads, width = 8, 16, 1024
    x = ops.placeholder((batch, length, width), "float16")
    weights = [ops.placeholder((width, width), "float16") for _ in range(4)]
    biases = [ops.placeholder((width,), "float16") for _ in range(4)]
    normed = ops.layer_norm(x)
    q, k, v = (
        ops.transpose(ops.dense(normed, w, b).reshape(batch, length, heads, -1), (0, 2, 1, 3))
        for w, b in zip(weights[:3], biases[:3], strict=True)
    )
    attended = ops.softmax(q @ ops.transpose(k, (0, 1, 3, 2)) * 0.125) @ v
    joined = ops.transpose(attended, (0, 2, 1, 3)).reshape(x.shape)
    func = ops.function([x, *weights, *biases], x + ops.dense(joined, weights[3], biases[3]))
    sch = lt.auto_schedule(func, TARGET)
    yield "schedule"
    emit(sch)
    yield "lower"


def many_blocks(count: int) -> Iterator[str]:
    """A chain of blocks, each of which is scheduled into a kernel."""
    func = from_source(chain(count))
    yield "parse"
    sch = lt.Schedule(func)
    for number in range(count):
        (loop,) = sch.get_loops(sch.get_block(f"add{number}"))
        block, thread = sch.split(loop, [None, 128])
        sch.bind(block, "blockIdx.x")
        sch.bind(thread, "threadIdx.x")
    yield "schedule"
    emit(sch)
    yield "lower"


def long_trace(steps: int) -> Iterator[str]:
    """One loop, split and fused again and again, so that only the trace grows."""
    func = from_source(chain(1))
    sch = lt.Schedule(func)
    (loop,) = sch.get_loops(sch.get_block("add0"))
    for _ in range(steps // 2 - 1):
        loop = sch.fuse(*sch.split(loop, [None, 4]))
    yield "record"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.py")
        sch.trace.save(path)
        yield "save"
        trace = lt.Trace.load(path)
        yield "load"
    again = lt.Schedule(func)
    trace.apply_to_schedule(again)
    yield "replay"
    assert len(trace) == steps
    lt.ir.assert_structural_equal(again.mod, sch.mod)


def emit(sch: lt.Schedule) -> str:
    """Lower as far as the CUDA text. NVRTC's time is not the compiler's own."""
    return lt.lower(sch, target=TARGET).source.text


def chain(count: int) -> str:
    lines = [
        "@T.prim_func",
        f'def chain(X0: T.Buffer((1024,), "float32"), X{count}: T.Buffer((1024,), "float32")):',
        *(f'    X{number} = T.alloc_buffer((1024,), "float32")' for number in range(1, count)),
    ]
    for number in range(count):
        lines += [
            "    for i in range(1024):",
            f'        with T.block("add{number}"):',
            "            vi = T.axis.spatial(1024, i)",
            f"            X{number + 1}[vi] = X{number}[vi] + 1",
        ]
    return "\n".join(lines)


def measure(case: Case, warm_up: int, size: int) -> str:
    list(case(warm_up))
    figures, start = [], time.process_time()
    for phase in case(size):
        now = time.process_time()
        figures.append(f"{phase} {now - start:.3f} s")
        start = now
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{', '.join(figures)}; peak {peak:.0f} MiB"


def import_seconds() -> float:
    command = [sys.executable, "-c", TIME_IMPORT]
    return min(float(subprocess.check_output(command)) for _ in range(3))


def main() -> None:
    print(f"{'import looptir.ir':24}{import_seconds():.3f} s on top of NumPy")
    cases = [
        ("mma GEMM of {}³", mma_gemm, 512, (1024, 16384)),
        ("wgmma GEMM of {}³", wgmma_gemm, 512, (1024, 16384)),
        ("attention over {}", attention, 128, (4096,)),
        ("a layer over {}", attention_layer, 128, (1024,)),
        ("{} blocks", many_blocks, 2, (50, 500)),
        ("trace of {} steps", long_trace, 4, (100, 1000)),
    ]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for label, case, warm_up, sizes in cases:
            for size in sizes:
                figures = fresh.submit(measure, case, warm_up, size).result()
                print(f"{label.format(size):24}{figures}", flush=True)


if __name__ == "__main__":
    main()
