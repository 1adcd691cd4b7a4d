"""Lowered programs written by hand, for testing what comes after lowering."""

import numpy as np

from looptir.driver.code import LoweredModule
from looptir.driver.module import Module
from looptir.ir import make
from looptir.ir.dtype import INT32, as_dtype
from looptir.ir.expr import Buffer, Call, Const, Load, Var
from looptir.ir.kernel import Argument, Kernel, Program
from looptir.ir.stmt import For, If, Let, Store, seq
from looptir.ir.visit import buffers_written
from looptir.target import Target
from tests.support.backends import checked_by_nvrtc

ONE = Const(1)
THREADS = 64


def flat(name, size, dtype="float32", scope="global"):
    return Buffer(name, (make.as_expr(size),), as_dtype(dtype), scope)


def hardware(name):
    return Call(name, (), INT32)


def kernel_of(params, body, name="main", grid=ONE, **options):
    written = frozenset(buffers_written(body)) & frozenset(params)
    return Kernel(name, tuple(params), written, body, (grid, ONE, ONE), **options)


def for_each(params, size, body_at, target, name="main"):
    """A kernel that runs `body_at(i)` for each i below `size`: a thread each on a GPU."""
    i, size = Var("i"), make.as_expr(size)
    if Target(target).kind == "c":
        return kernel_of(params, For(i, size, body_at(i)), name)
    position = make.add(make.mul(hardware("blockIdx.x"), THREADS), hardware("threadIdx.x"))
    body = Let(i, position, If(make.less(i, size), body_at(i)))
    return kernel_of(params, body, name, make.ceildiv(size, THREADS), block=(THREADS, 1, 1))


def program_of(params, *kernels, **options):
    """Each parameter becomes an argument that is as flat as it is."""
    written = {buffer for kernel in kernels for buffer in kernel.written}
    arguments = tuple(
        Argument(param.name, param.dtype, param)
        if isinstance(param, Var)
        else Argument(param.name, param.dtype, param, param.shape, written=param in written)
        for param in params
    )
    return Program("main", arguments, kernels, **options)


def build_program(program, target):
    return checked_by_nvrtc(Module(LoweredModule.from_programs({"main": program}, Target(target))))


def map_program(inputs, compute, target):
    """A program that stores each expression of `compute(*elements)` in an output of its own."""
    size = len(inputs[0])
    sources = [flat(f"x{n}", size, array.dtype) for n, array in enumerate(inputs)]
    dtypes = [expr.dtype for expr in compute(*(Load(source, (ONE,)) for source in sources))]
    results = [flat(f"y{n}", size, dtype) for n, dtype in enumerate(dtypes)]

    def body_at(i):
        exprs = compute(*(Load(source, (i,)) for source in sources))
        return seq(Store(out, (i,), expr) for out, expr in zip(results, exprs, strict=True))

    params = [*sources, *results]
    return program_of(params, for_each(params, size, body_at, target))


def run_map(inputs, compute, target):
    program = map_program(inputs, compute, target)
    results = program.arguments[len(inputs) :]
    outputs = [np.zeros(len(inputs[0]), result.dtype.to_numpy()) for result in results]
    build_program(program, target)(*inputs, *outputs)
    return outputs
