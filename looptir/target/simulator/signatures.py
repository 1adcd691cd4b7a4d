"""The kernels that a source file defines, read from its text."""

from __future__ import annotations

import re
from dataclasses import dataclass

from looptir.ir.errors import BuildError
from looptir.target.launch import Pointer, Scalar, TensorMapValue

_HEAD = re.compile(r'extern\s+"C"\s+__global__([^{]*)\{')
_NAME_AND_PARAMETERS = re.compile(r"(\w+)\s*\(([^()]*)\)\s*$")


@dataclass(frozen=True, slots=True)
class Parameter:
    text: str

    @property
    def takes(self) -> type[Pointer | Scalar | TensorMapValue]:
        if "*" in self.text:
            return Pointer
        return TensorMapValue if "__grid_constant__" in self.text else Scalar

    @property
    def points_to_const(self) -> bool:
        return self.takes is Pointer and "const" in self.text.partition("*")[0].split()


@dataclass(frozen=True, slots=True)
class Signature:
    parameters: tuple[Parameter, ...]
    max_threads: int | None
    cluster: int | None


def read_signatures(kernels: str) -> dict[str, Signature]:
    signatures = {}
    for head in _HEAD.findall(re.sub(r"//.*", "", kernels)):
        found = _NAME_AND_PARAMETERS.search(head)
        if found is None:
            raise BuildError(f"the simulator cannot read the kernel signature {head.strip()!r}")
        texts = [" ".join(text.split()) for text in found[2].split(",")]
        signatures[found[1]] = Signature(
            tuple(Parameter(text) for text in texts if text not in ("", "void")),
            _first_number("__launch_bounds__", head),
            _first_number("__cluster_dims__", head),
        )
    return signatures


def _first_number(attribute: str, head: str) -> int | None:
    found = re.search(rf"{attribute}\(\s*(\d+)\s*[,)]", head)
    return int(found[1]) if found else None
