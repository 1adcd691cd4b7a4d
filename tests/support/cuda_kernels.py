"""Kernels written directly in CUDA, for tests of the PTX helpers and the simulator."""

from looptir.ir.helper import Helper
from looptir.target.source import Source


def make_source(kernels: str, *helpers: Helper) -> Source:
    ordered: dict[str, Helper] = {}

    def add(helper: Helper) -> None:
        for need in helper.needs:
            add(need)
        ordered.setdefault(helper.name, helper)

    for helper in helpers:
        add(helper)
    return Source(tuple(ordered.values()), kernels)
