"""`lt.interpret`: the checks of a built module's call, and then `ir/interpreter.py`."""

from __future__ import annotations

import numpy as np

from looptir.ir.arith.widths import widened
from looptir.ir.builder.operators import describe
from looptir.ir.errors import ArgumentError
from looptir.ir.expr import Buffer, Var
from looptir.ir.function import IRModule, PrimFunc
from looptir.ir.interpreter import execute
from looptir.ir.lowered.foreign import refuse_escapes
from looptir.ir.lowered.kernel import Argument, Assumption, Program
from looptir.ir.visit import buffers_written
from looptir.runtime.binding import bind, check_count, refusal
from looptir.runtime.facts import check_facts


def interpret(func: PrimFunc | IRModule, *args: object) -> None:
    """Run a function, or a module's only function, on NumPy arrays and numbers, in place.

    Every loop runs in sequence, whatever its kind or binding, so any step of a schedule can be run.

    Raises:
        ArgumentError: The arguments do not fit the function. Nothing has run.
        SimulationError: An index or a block's axis went out of bounds.
    """
    if isinstance(func, IRModule):
        if len(func) != 1:
            raise ArgumentError(f"choose one of the module's functions {list(func)}: mod[name]")
        (func,) = func.functions.values()
    if not isinstance(func, PrimFunc):
        raise ArgumentError(f"interpret takes a function or a module, not {describe(func)}")
    refuse_escapes(func, ArgumentError)
    written = buffers_written(func.body)
    arguments = tuple(_argument(param, param in written) for param in func.params)
    assumptions = tuple(Assumption(widened(x), reason) for x, reason in func.reasons.items())
    program = Program(func.name, arguments, (), assumptions=assumptions)
    check_count(program, args)
    arrays = {}
    for argument, array in zip(arguments, args, strict=True):
        if isinstance(argument.param, Buffer):
            if not isinstance(array, np.ndarray):
                raise refusal(program, argument, f"must be a NumPy array, not {describe(array)}")
            if not array.flags.aligned:
                raise refusal(program, argument, "is not aligned to its element size; pass a copy")
            arrays[argument.param] = array
    check_facts(program, binding := bind(program, args))
    execute(func, arrays, binding.values)


def _argument(param: Buffer | Var, written: bool) -> Argument:
    if isinstance(param, Var):
        return Argument(param.name, param.dtype, param)
    shape = tuple(map(widened, param.shape))
    strides = param.strides and tuple(map(widened, param.strides))
    return Argument(
        param.name, param.dtype, param, shape, strides, written=written, facts=param.facts
    )
