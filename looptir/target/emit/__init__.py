"""Printing lowered programs as C++: for CUDA, or for the host's compiler."""

from looptir.target.emit.cpu import emit_cpu
from looptir.target.emit.cuda import emit_cuda
from looptir.target.emit.names import kernel_symbols
from looptir.target.emit.statements import helpers_invoked

__all__ = ["emit_cpu", "emit_cuda", "helpers_invoked", "kernel_symbols"]
