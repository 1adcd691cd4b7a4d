"""Checking what a caller promised of an array, where the host can read it."""

from __future__ import annotations

import numpy as np

from looptir.ir.lowered.kernel import Program
from looptir.runtime.binding import Binding, refusal


def check_facts(program: Program, binding: Binding) -> None:
    for array in binding.arrays:
        argument = array.argument
        for fact in argument.facts:
            values = array.view.as_bits().view(argument.dtype.to_numpy())
            rows = values.reshape(-1) if fact == "distinct" else values
            if fact == "sorted":
                broken = rows[..., 1:] < rows[..., :-1]
            else:
                rows = np.sort(rows)
                broken = (rows[..., 1:] == rows[..., :-1]) & (rows[..., 1:] >= 0)
            if broken.any():
                *row, place = map(int, np.argwhere(broken)[0])
                before, after = rows[tuple(row)][place : place + 2]
                where = f" in row {row}" if row else ""
                problem = f"holds {after} more than once{where}"
                if fact == "sorted":
                    problem = f"falls from {before} to {after} at {[*row, place + 1]}"
                raise refusal(program, argument, f"is declared {fact}=True, but {problem}")
