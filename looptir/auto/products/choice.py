"""Every way to run a product on the target, with the one predicted to be fastest first."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from looptir.auto.checking import ASSUME_ALIGNED
from looptir.auto.epilogues import final_output
from looptir.auto.options import Option
from looptir.auto.products import tile_model, wgmma_model
from looptir.auto.products.analysis import Contraction, Factor
from looptir.auto.products.canonical import Staging
from looptir.auto.products.cores import cpu_tile, schedule_cores, schedule_cpu
from looptir.auto.products.diagnosis import type_obstacle
from looptir.auto.products.forms import Form, forms_of
from looptir.auto.products.mma import schedule_mma
from looptir.auto.products.shape import Shape
from looptir.auto.products.wgmma import schedule_wgmma
from looptir.auto.products.wgmma_model import WgmmaConfig
from looptir.auto.stages import ceil_div
from looptir.auto.work import Work
from looptir.ir.dtype import FLOAT32
from looptir.schedule import BlockRV
from looptir.target.cpu_compiler import vector_bytes

ALLOW_FAST_FP8 = "allow_fast_fp8_sums"
_THINNEST_TILED = 8  # With fewer rows or columns, CUDA cores do better to treat it as a reduction.
_COMPUTED_LOAD = 2.5  # as a multiple of a plain load's cost
_TMA_RANK = 5
_VARIED = 6  # how many of the best Hopper schedules come with variations, for the tuner


@dataclass(frozen=True)
class _Way:
    family: str
    description: str
    microseconds: float
    tiles: int
    apply: Callable[[Work], BlockRV]


def product_options(work: Work, contraction: Contraction) -> list[Option]:
    forms = forms_of(contraction)
    if work.target.limits is None:
        return list(_cpu_options(forms[0]))
    out_bytes = final_output(work, contraction.stage).dtype.bytes
    obstacle = type_obstacle(work, contraction)
    tensor: list[_Way] = []
    cores: list[_Way] = []
    for form in forms:
        shape = form.shape(out_bytes)
        note = ", tiled along the last axes only" * (form is not forms[0])
        if obstacle is None:
            intrinsic = "mma.tf32" if contraction.a.dtype == FLOAT32 else "mma"
            tensor += _noted(_tile_ways(work, form, shape, intrinsic), note)
            if work.limits.arch == "sm_90a":
                tensor += _noted(_wgmma_ways(work, form, shape), note)
        if min(shape.m, shape.n) >= _THINNEST_TILED:
            cores += _noted(_tile_ways(work, form, shape, None), note)
    ways = [way for ways in (tensor, cores) for way in sorted(ways, key=lambda w: w.microseconds)]
    return [_as_option(work, way, ways[0].microseconds) for way in ways]


def _noted(ways: Iterator[_Way], note: str) -> list[_Way]:
    return [replace(w, family=w.family + note, description=w.description + note) for w in ways]


def _as_option(work: Work, way: _Way, best: float) -> Option:
    sms = work.limits.sm_count
    reason = (
        f"of the schedules that were not refused, the model predicts the least time for it: "
        f"{way.microseconds:.1f} µs, with {way.tiles} tiles for {sms} SMs"
    )
    return Option(way.family, way.description, reason, way.apply, way.microseconds / best)


def _cpu_options(form: Form) -> Iterator[Option]:
    height, width = cpu_tile(form, vector_bytes())
    why = "the accumulator takes half of the vector registers, and a packed panel stays in L2"
    tiles = [(height, width), (height * 2, max(width // 2, 1)), (height + height // 2, width)]
    for rank, tile in enumerate(dict.fromkeys(tiles)):
        text = "{}×{} register tiles on packed panels".format(*tile)
        apply = partial(schedule_cpu, form=form, tile=tile)
        yield Option("register tiles", text, why, apply, 1 + rank / 50)


def _staged(
    work: Work, form: Form, shape: Shape, stored: Sequence[bool], needs_k_last: bool = False
) -> tuple[list[Staging], Shape, float, str]:
    """With these operands stored first: their layouts, the shape, the time it adds, and a note."""
    stagings, time, names = [], 0.0, []
    for factor, is_stored in zip(form.contraction.factors, stored, strict=True):
        stagings.append(
            Staging(form.runs_along_k(factor) or (is_stored and needs_k_last), is_stored)
        )
        if is_stored:
            size = form.stage.size(factor.axes) * factor.dtype.bytes
            time += tile_model.LAUNCH + 2.5 * size / tile_model.rates_of(work.limits).dram
            names.append(("left", "right")[factor.position])
    shape = replace(shape, a_along_k=stagings[0].along_k, b_along_k=stagings[1].along_k)
    note = f", {' and '.join(sorted(names))} factor stored first" if names else ""
    return stagings, replace(shape, straddles=False) if all(stored) else shape, time, note


def _load_cost(work: Work, form: Form, factor: Factor) -> float:
    if factor.load is None:
        return _COMPUTED_LOAD
    return (16 / form.run_bytes(factor, work.allows(ASSUME_ALIGNED))) ** 0.8


def _tile_ways(work: Work, form: Form, shape: Shape, intrinsic: str | None) -> Iterator[_Way]:
    factors, aligned = form.contraction.factors, work.allows(ASSUME_ALIGNED)
    costs = [_load_cost(work, form, factor) for factor in factors]
    # A window would be stored once for each of its taps.
    choices = [
        (False, True) if cost > 1 and not factor.is_window else (False,)
        for factor, cost in zip(factors, costs, strict=True)
    ]
    unit, schedule = (intrinsic, schedule_mma) if intrinsic else ("CUDA cores", schedule_cores)
    for stored in itertools.product(*choices):
        stagings, seen, extra, note = _staged(work, form, shape, stored)
        a, b = (1.0 if is_stored else cost for is_stored, cost in zip(stored, costs, strict=True))
        # cp.async moves at least four bytes.
        can_pipeline = all(
            is_stored or factor.load is None or form.run_bytes(factor, aligned) >= 4
            for factor, is_stored in zip(factors, stored, strict=True)
        )
        for pipelined in (True, False) if can_pipeline else (False,):
            for config in tile_model.configs(seen, work.limits, intrinsic, pipelined):
                if config.splits > 1 and not _can_split(form):
                    continue
                time = extra + tile_model.predicted_microseconds(seen, config, work.limits, (a, b))
                plain = ", stored from registers" * bool(intrinsic and not pipelined)
                config = replace(config, through_shared=pipelined)
                family = f"{unit}{note}{plain}, {pipelined}, {config.splits > 1}"
                apply = partial(schedule, form=form, stagings=stagings, c=config)
                tiles = tile_model.count_tiles(seen, config)
                time *= 1.05 if plain else 1
                yield _Way(family, f"{unit}, {config}{plain}{note}", time, tiles, apply)


def _can_split(form: Form) -> bool:
    return not form.outer_k and form.stage.is_constant(form.k)


def _tma_can_read(work: Work, form: Form, factor: Factor, tile: tuple[int, int]) -> bool:
    return (
        factor.load is not None
        and len(factor.load.indices) <= _TMA_RANK
        and form.run_bytes(factor, work.allows(ASSUME_ALIGNED)) == 16
        and (factor.dtype.bytes == 2 or form.runs_along_k(factor))
        and form.is_in_boxes(factor, tile)
    )


def _wgmma_ways(work: Work, form: Form, shape: Shape) -> Iterator[_Way]:
    factors, dtype = form.contraction.factors, form.contraction.a.dtype
    intrinsic = "wgmma.tf32" if dtype == FLOAT32 else "wgmma"
    if dtype.is_fp8 and work.allows(ALLOW_FAST_FP8):
        intrinsic = "wgmma.fast"
    promotes = dtype.is_fp8 and intrinsic == "wgmma"
    for stored in itertools.product((False, True), repeat=2):
        if any(is_stored and x.is_window for x, is_stored in zip(factors, stored, strict=True)):
            continue
        stagings, seen, extra, note = _staged(work, form, shape, stored, dtype.bytes != 2)
        timed = []
        for config in wgmma_model.configs(seen, work.limits, intrinsic, promotes):
            sides = (
                (config.columns, config.rows)
                if config.transposed
                else (config.rows, config.columns)
            )
            depth = config.depth * 32 // dtype.bytes
            if (config.splits == 1 or _can_split(form)) and all(
                is_stored or _tma_can_read(work, form, factor, (side, depth))
                for factor, is_stored, side in zip(factors, stored, sides, strict=True)
            ):
                sms, costs = work.limits.sm_count, wgmma_model.Costs()
                timed.append((wgmma_model.predicted_microseconds(seen, config, sms, costs), config))
        timed.sort(key=lambda pair: pair[0])
        for rank, (time, config) in enumerate(timed):
            for text, varied, share in _variations(config) if rank < _VARIED else [("", config, 1)]:
                family = f"wgmma{note}, {varied.panels}, {varied.splits > 1}"
                apply = partial(schedule_wgmma, form=form, stagings=stagings, c=varied)
                description = f"{intrinsic}, {varied}{text}{note}"
                tiles = wgmma_model.count_tiles(seen, varied)
                yield _Way(family, description, time * share + extra, tiles, apply)


def _variations(c: WgmmaConfig) -> Iterator[tuple[str, WgmmaConfig, float]]:
    """What the model does not tell apart, each with a guess at its time."""
    yield "", c, 1
    for group in (c.group * 2, ceil_div(c.group, 2), 1):
        yield f", tiles in groups of {group}", replace(c, group=group), 1.03
    if c.cluster != (1, 1):
        yield "", replace(c, cluster=c.cluster[::-1], group=c.group * 2), 1.02
    if c.stages > 3:
        yield "", replace(c, stages=c.stages - 1), 1.04
    yield "", replace(c, streamed=not c.streamed), 1.06
    yield ", stored from registers", replace(c, panels=0), 1.08
