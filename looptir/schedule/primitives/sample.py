"""The `sample_*` steps: each draws a choice, or checks the decision that a trace gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from random import Random

from looptir.ir.expr import Const, Var
from looptir.ir.make import constant_of
from looptir.ir.stmt import Block, For
from looptir.schedule.analysis.locate import Located, Refusal, consumers, find_block
from looptir.schedule.arguments import as_data, integer, listed, reject
from looptir.schedule.primitives.compute.compute_at import compute_at
from looptir.schedule.primitives.compute.compute_inline import compute_inline
from looptir.schedule.recheck import is_accepted

ROOT, INLINE = -1, -2  # the locations that are no loop
_MAX_FACTORS = 64
THE_REST = -1  # the outermost factor of a symbolic extent, which `split` takes as None


def perfect_tile(
    loop: For, n: int, innermost_limit: int, decision: object, rng: Random
) -> list[int]:
    """`n` factors of the loop's extent. An `innermost_limit` of -1 is none."""
    count = _count(n)
    if integer(innermost_limit, "max_innermost_factor", least=-1) == 0:
        reject("max_innermost_factor", "positive, or -1 for no limit", 0)
    if not isinstance(loop.extent, Const):
        return [THE_REST, *([1] * (count - 1) if decision is None else _inner(count, decision))]
    if decision is not None:
        return _refitted(loop, count, decision)
    extent = _extent(loop)
    if count == 1:
        return [extent]
    divisors = {1}
    for prime in _prime_factors(extent):
        divisors |= {divisor * prime for divisor in divisors}
    limit = extent if innermost_limit == -1 else innermost_limit
    innermost = rng.choice(sorted(divisor for divisor in divisors if divisor <= limit))
    outer = [1] * (count - 1)
    for prime in _prime_factors(extent // innermost):
        outer[rng.randrange(count - 1)] *= prime
    return [*outer, innermost]


def partitioned_tile(
    loop: For, n: int, position: int, inner: int, decision: object, rng: Random
) -> list[int]:
    """`n` factors of the loop's extent, with those of `inner` all from `position` on."""
    count, position = _count(n), integer(position, "partition_pos", least=0)
    inner = integer(inner, "innerpart_factor", least=1)
    if position >= count:
        reject("partition_pos", f"below n, which is {count}", position)
    if decision is not None:
        factors = _refitted(loop, count, as_data(decision))
        if math.prod(factors[position:]) % inner:
            why = f"the factors from position {position} on give no multiple of {inner}"
            raise Refusal(None, why, "leave the decision out, so that a new one is drawn")
        return factors
    if (extent := _extent(loop)) % inner:
        why = f"innerpart_factor {inner} does not divide the extent {extent}"
        raise Refusal(loop, why, "call pad_einsum first")
    factors = [1] * count
    for first, part in ((position, inner), (0, extent // inner)):
        for prime in _prime_factors(part):
            factors[rng.randrange(first, count)] *= prime
    return factors


def _inner(count: int, decision: object) -> list[int]:
    """A decision's factors, but for the outermost."""
    if len(given := listed(decision, "decision")) != count:
        reject("decision", f"a list of {count} factors", list(given))
    if integer(given[0], "a factor", least=THE_REST) == 0:
        reject("a factor", "positive", 0)
    return [integer(factor, "a factor", least=1) for factor in given[1:]]


def _refitted(loop: For, count: int, decision: object) -> list[int]:
    """An earlier decision, with its outermost factor changed to suit the loop's present extent."""
    factors = _inner(count, decision)
    extent, inner = _extent(loop), math.prod(factors)
    if extent % inner:
        why = f"the inner factors multiply to {inner}, which does not divide the extent {extent}"
        raise Refusal(loop, why, "leave the decision out, so that a new one is drawn")
    return [extent // inner, *factors]


def _count(n: int) -> int:
    if (count := integer(n, "n", least=1)) > _MAX_FACTORS:
        reject("n", f"at most {_MAX_FACTORS}", count)
    return count


def _extent(loop: For) -> int:
    extent = constant_of(loop.extent)
    if extent is None or extent < 1:
        why = f"the extent {loop.extent} is not a positive constant, so it has no factors to draw"
        raise Refusal(loop, why, "draw a tile size with sample_categorical, and split by that")
    return extent


def _prime_factors(number: int) -> list[int]:
    primes, candidate = [], 2
    while candidate * candidate <= number:
        if number % candidate:
            candidate += 1
        else:
            primes.append(candidate)
            number //= candidate
    return [*primes, number] if number > 1 else primes


def categorical(candidates: Sequence[int], probs: object, decision: int | None, rng: Random) -> int:
    """The index of a candidate."""
    count, offered = len(listed(candidates, "candidates")), listed(probs, "probs")
    weights = [p for p in offered if isinstance(p, int | float) and 0 <= p < 1e300]
    if not count == len(offered) == len(weights) or not math.fsum(weights):
        reject("probs", f"{count} weights, none negative and not all zero", list(offered))
    if decision is None:
        [decision] = rng.choices(range(count), weights)
    if (index := integer(decision, "decision", least=0)) >= count:
        reject("decision", f"an index below {count}", index)
    return index


def compute_location(
    found: Located[Block], decision: int | None, rng: Random
) -> tuple[int, Var | None]:
    """A position among its first consumer's loops where `compute_at` accepts it, and that loop."""
    func, uid = found.func, found.node.uid
    locations: dict[int, Var | None] = {ROOT: None}
    if is_accepted(func, partial(compute_inline, block=uid)):
        locations[INLINE] = None
    for consumer in consumers(found)[:1]:
        for position, loop in enumerate(find_block(func, consumer.uid).loops):
            move = partial(compute_at, block=uid, loop=loop.var, preserve_unit_loops=True, index=-1)
            if is_accepted(func, move):
                locations[position] = loop.var
    chosen = rng.choice(sorted(locations)) if decision is None else integer(decision, "decision")
    if chosen not in locations:
        why = f"the block cannot be computed at location {chosen}"
        raise Refusal(None, why, f"one of the decisions {sorted(locations)}")
    return chosen, locations[chosen]
