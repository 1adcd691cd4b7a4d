"""Tuned kernels beside cuBLAS, cuDNN and Triton: `python -m benchmarks.tuning [CASE ...]`.

The sizes are real models', and the rules were fitted to none. All are in float16 with float32 sums.
Both tuners start from an empty cache, so their times include compiling. Needs a GPU and PyTorch.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import looptir as lt
from benchmarks.accuracy import relative_error
from benchmarks.timing import copies_to_miss_l2, median_microseconds
from looptir import ops

_TOLERANCE = 5e-4  # of ‖result − exact‖ / ‖exact‖: a little above float16's rounding


@dataclass(frozen=True)
class Case:
    func: lt.PrimFunc  # of an input, a weight and the result
    library: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    is_matmul: bool


def linear(tokens: int, outputs: int, inputs: int) -> Case:
    x = ops.placeholder((tokens, inputs), "float16", "x")
    w = ops.placeholder((outputs, inputs), "float16", "w")
    return Case(ops.function([x, w], ops.dense(x, w)), torch.nn.functional.linear, True)


def convolution(batch: int, side: int, channels: int, filters: int, stride: int = 1) -> Case:
    """3×3 with a padding of 1, in NHWC."""
    x = ops.placeholder((batch, side, side, channels), "float16", "x")
    w = ops.placeholder((filters, 3, 3, channels), "float16", "w")

    def cudnn(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        x, w = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)  # PyTorch's channels_last
        return torch.nn.functional.conv2d(x, w, None, stride, 1).permute(0, 2, 3, 1)

    y = ops.conv2d(x, w, stride=stride, padding=1, layout="NHWC")
    return Case(ops.function([x, w], y), cudnn, False)


CASES = {
    "gemma2-9b-down": linear(2048, 3584, 14336),
    "phi3-mini-qkv": linear(4096, 9216, 3072),
    "falcon-7b-up": linear(1024, 18176, 4544),
    "qwen2.5-14b-decode": linear(32, 13824, 5120),
    "whisper-large-up": linear(6000, 5120, 1280),
    "bert-base-down": linear(512, 768, 3072),
    "vgg16-conv3": convolution(32, 56, 256, 256),
    "stable-diffusion-unet": convolution(8, 32, 640, 640),
    "resnet50-downsample": convolution(128, 14, 512, 512, stride=2),
    "darknet53": convolution(16, 52, 128, 256),
}


def _tensors(case: Case, device: str) -> list[torch.Tensor]:
    shapes = [[int(size) for size in buffer.shape] for buffer in case.func.buffers]
    return [torch.randn(shape, device=device).half() for shape in shapes]


def _check(case: Case, kernels: dict[str, Callable], tensors: list[torch.Tensor]) -> None:
    x, w, y = tensors
    exact = case.library(x.float(), w.float())
    for name, kernel in kernels.items():
        y.fill_(float("nan"))
        kernel(x, w, y)
        error = relative_error(y, exact)
        assert error <= _TOLERANCE, f"{name} has a relative error of {error:.1e}"


def contest(case: Case, seconds: float, with_triton: bool, database: Path | None) -> dict:
    started = time.monotonic()
    tuned = lt.tune(case.func, "cuda", 1000, database, seconds=seconds, progress=False)
    tuning = {"tuned": time.monotonic() - started}
    kernels = {"tuned": lt.build(tuned.schedule, "cuda"), "untuned": lt.compile(case.func, "cuda")}
    first = _tensors(case, "cuda")
    if with_triton and case.is_matmul:
        from benchmarks.triton_matmul import matmul

        started = time.monotonic()
        matmul(*first)
        torch.cuda.synchronize()
        tuning["triton"], kernels["triton"] = time.monotonic() - started, matmul
    _check(case, kernels, first)

    count = copies_to_miss_l2(sum(tensor.nbytes for tensor in first))
    copies = [_tensors(case, "cuda") for _ in range(count)]
    launches = {name: lambda n, run=kernel: run(*copies[n]) for name, kernel in kernels.items()}
    held = {}  # The library allocates its result. One for each copy makes it miss L2 as ours does.
    launches["library"] = lambda n: held.update({n: case.library(*copies[n][:2])})
    return {
        "microseconds": median_microseconds(launches, count),
        "tuning_seconds": tuning,
        "tuner_microseconds": tuned.seconds * 1e6,
        "trials": dict(tuned.counts),
        "schedule": tuned.label,
    }


def _speedup(result: dict, name: str) -> float:
    return result["microseconds"]["library"] / result["microseconds"][name]


def _line(name: str, result: dict) -> str:
    times, tuning = result["microseconds"], result["tuning_seconds"]
    parts = [f"{name:22} library {times['library']:7.1f} µs"]
    for kind in (kind for kind in times if kind != "library"):
        took = f" in {tuning[kind]:.0f} s" if kind in tuning else ""
        parts.append(f"{kind} {_speedup(result, kind):.3f}×{took}")
    return "  ".join([*parts, str(result["trials"]), result["schedule"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seconds", type=float, default=60, help="to tune each case")
    parser.add_argument("--no-triton", action="store_true")
    parser.add_argument("--database", type=Path, metavar="FILE", help="keep the trials here")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no case named {', '.join(unknown)}")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # float32 is what results are checked against.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    results = {}
    report = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "cases": results}
    print(f"{report['device']}, PyTorch {torch.__version__}, at most {options.seconds:g} s each")
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(
            LOOPTIR_CACHE_DIR=f"{caches}/looptir", TRITON_CACHE_DIR=f"{caches}/triton"
        )
        for name in options.cases or CASES:
            settings = (options.seconds, not options.no_triton, options.database)
            results[name] = contest(CASES[name], *settings)
            print(_line(name, results[name]), flush=True)
            if options.json:
                options.json.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n")
    for kind in ("tuned", "untuned", "triton"):
        if ratios := [_speedup(r, kind) for r in results.values() if kind in r["microseconds"]]:
            mean = statistics.geometric_mean(ratios)
            print(
                f"{kind}: geometric mean {mean:.3f}× over {len(ratios)}, least {min(ratios):.3f}×"
            )


if __name__ == "__main__":
    main()
