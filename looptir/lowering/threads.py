"""The threads of a thread block, and the barriers between them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from looptir.intrin.ptx.sync import NAMED_BARRIER, SYNC_THREADS, SYNC_WARP
from looptir.ir import make
from looptir.ir.arith import Sum
from looptir.ir.expr import Const, Expr, Var
from looptir.ir.stmt import Invoke, Reach

WARP = 32
WARPGROUP = 128
_CONSUMER_BARRIER = 1  # barrier 0 is the whole thread block's
_FIRST_GROUP_BARRIER = 2
_BARRIER_COUNT = 16


@dataclass(frozen=True, slots=True)
class HardwareAxis:
    """All loops bound to one axis become its one variable."""

    name: str
    var: Var
    extent: Expr

    @property
    def size(self) -> int:
        assert isinstance(self.extent, Const)
        return int(self.extent)


@dataclass(frozen=True, slots=True)
class Threads:
    """The threads that run the loop nest, fastest axis first. The first axis is the lane."""

    axes: tuple[HardwareAxis, ...]
    producers: int = 0  # further threads, which only feed pipelines
    ping_pong: Var | None = None  # the axis whose warpgroups take turns on the tensor cores

    @property
    def lane(self) -> HardwareAxis:
        return self.axes[0]

    @property
    def count(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def variables(self) -> frozenset[Var]:
        """Those of the axes that have more than one thread."""
        return frozenset(axis.var for axis in self.axes if axis.size > 1)

    @property
    def weights(self) -> dict[Var, int]:
        """How far apart in the thread block neighbours along each axis are."""
        sizes = [axis.size for axis in self.axes]
        return {axis.var: math.prod(sizes[:n]) for n, axis in enumerate(self.axes)}

    def number(self, among: Iterable[Var] | None = None) -> Sum:
        """A thread's number among those that differ from it only along the given axes."""
        chosen = self.variables if among is None else self.variables.intersection(among)
        number, weight = Sum(), 1
        for axis in self.axes:
            if axis.var in chosen:
                number += Sum({axis.var: weight})
                weight *= axis.size
        return number

    def first_along(self, variables: Iterable[Var]) -> Expr:
        """The condition that picks one thread along each of these axes."""
        chosen = self.variables.intersection(variables)
        return make.all_of(make.equal(axis.var, 0) for axis in self.axes if axis.var in chosen)

    def reach_across(self, variables: Iterable[Var]) -> Reach:
        """The narrowest barrier between threads that differ along these axes."""
        apart = self.variables.intersection(variables)
        if not apart:
            return Reach.NONE
        lanes, groups = self.lane.size, self.count // self.lane.size
        has_id = lanes % WARP == 0 and 1 < groups <= _BARRIER_COUNT - _FIRST_GROUP_BARRIER
        return (
            Reach.GROUP
            if apart == {self.lane.var} and (lanes == WARP or has_id)
            else Reach.THREAD_BLOCK
        )

    @property
    def spare_barrier(self) -> int:
        """The first number that `barrier` leaves free."""
        return _FIRST_GROUP_BARRIER + self.count // self.lane.size

    def barrier(self, reach: Reach) -> Invoke:
        if reach is Reach.THREAD_BLOCK:
            if self.producers:
                return Invoke(NAMED_BARRIER, (Const(_CONSUMER_BARRIER),), (self.count,))
            return Invoke(SYNC_THREADS)
        if self.lane.size == WARP:
            return Invoke(SYNC_WARP)
        group: Expr = Const(0)
        for axis in reversed(self.axes[1:]):
            group = make.add(make.mul(group, axis.extent), axis.var)
        return Invoke(NAMED_BARRIER, (make.add(group, _FIRST_GROUP_BARRIER),), (self.lane.size,))
