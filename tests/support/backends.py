"""Running one test body on several back ends."""

import pytest

import looptir as lt
from looptir.target.cuda_driver import present_gpus

GPU_TARGETS = ["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)]
ALL_TARGETS = ["c", *GPU_TARGETS]


def has_gpu():
    return bool(present_gpus())


def build(func_or_schedule, target, **options):
    """`lt.build`. What is built for the simulator must also compile with NVRTC."""
    return checked_by_nvrtc(lt.build(func_or_schedule, target=target, **options))


def checked_by_nvrtc(mod):
    if mod.target.kind == "cuda-sim":
        mod.get_source("ptx")
    return mod
