"""Tiles for a chain on Hopper, and a model of their time, fitted to attention on an H100."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from looptir.auto.cost.gemm import LAUNCH, rates_of, smooth_max
from looptir.auto.patterns.operator import ceil_div
from looptir.ir.lowered.limits import Limits

_CLOCK = 1500.0  # cycles in a microsecond, on a card that is at its power limit
_REGISTERS = {1: 208, 2: 208, 3: 132}  # for fragments, by the number of warpgroups
_KEYS = (192, 176, 160, 128, 112, 96, 80, 64, 48, 32)
_WIDEST = 256  # of a wgmma
_MASK = 5.6  # cycles for each key of a tile that a mask crosses
_PANEL = 64 * 128  # bytes
_STREAMING = 128 << 10  # bytes in flight for each SM. With more, DRAM is 2% slower.


@dataclass(frozen=True)
class ChainShape:
    batch: int
    group: int  # members of the batch that share their streamed operands
    rows: int
    keys: int
    repeats: int  # how often the loop over the keys runs for one tile
    depths: tuple[int, ...]  # of each GEMM of scores, in bytes
    widths: tuple[int, ...]  # of each GEMM sink, in elements of 2 bytes
    key_bytes: int  # of all the streamed operands, for one key
    is_masked: bool

    def count_tiles(self, rows: int, folds_group: bool) -> int:
        """Of that many rows each."""
        folded = self.group if folds_group else 1
        return self.batch // folded * ceil_div(self.rows * folded, rows)


@dataclass(frozen=True)
class ChainConfig:
    warpgroups: int
    keys: int
    stages: int = 2
    in_registers: bool = False  # whether the resident operands are, rather than in shared memory
    rotated: bool = True
    ping_pong: bool = True
    panels: int = 2  # of shared memory that results leave through; with 0, from registers
    cluster: int = 1
    parts: int = 1
    folds_group: bool = False
    zigzag: bool = False
    resident_stages: int = 1
    streamed: bool = False  # whether each key is read once, so that L2 need not keep it

    def __str__(self) -> str:
        notes = {
            f"{self.stages} stages": True,
            "rows in registers": self.in_registers,
            "rows prefetched": self.resident_stages > 1,
            "rotated": self.rotated,
            "ping-pong": self.ping_pong,
            f"clusters of {self.cluster}": self.cluster > 1,
            "heads as rows": self.folds_group,
            f"keys in {self.parts} parts": self.parts > 1,
            "zigzag": self.zigzag,
            "streamed": self.streamed,
            "stored from registers": not self.panels,
        }
        return ", ".join([f"{64 * self.warpgroups}×{self.keys} tiles", *filter(notes.get, notes)])


def registers(p: ChainShape, c: ChainConfig) -> int:
    """Unless it is rotated, the weights take the place of the scores that they come from."""
    weights = c.keys // 4 * len(p.widths) if c.rotated else c.keys // 16
    resident = sum(p.depths) // 8 * c.in_registers
    is_ragged = p.keys % c.keys > 0 and len(p.depths) == 1
    spare = 8 * (is_ragged or len(p.widths) > 1)  # for a mask, or for the keys' own values
    return sum(p.widths) // 2 + c.keys // 2 * len(p.depths) + weights + resident + spare


def shared_bytes(p: ChainShape, c: ChainConfig) -> int:
    resident = 64 * sum(p.depths) * c.resident_stages
    panels = c.panels * _PANEL * len(p.widths)
    vectors = 8 * (len(p.depths) > 1)  # A backward pass may stream two floats with each key.
    return c.warpgroups * (resident + panels) + c.stages * c.keys * (p.key_bytes + vectors) + 1024


def count_tiles(p: ChainShape, c: ChainConfig) -> int:
    return c.parts * p.count_tiles(64 * c.warpgroups * c.cluster, c.folds_group) * c.cluster


def configs(p: ChainShape, limits: Limits, can_fold: bool) -> Iterator[ChainConfig]:
    """Those that fit."""
    folds = (False, True) if can_fold and p.rows % 128 else (False,)
    whole = ceil_div(p.keys, 16) * 16
    sizes = [n for n in dict.fromkeys((whole, *_KEYS)) if n <= min(whole, _WIDEST)]
    for groups, keys, folds_group in itertools.product((2, 3, 1), sizes, folds):
        is_read_once = groups == 1 and p.rows * p.group <= 64 and (folds_group or p.group == 1)
        plain = ChainConfig(groups, keys, folds_group=folds_group, streamed=is_read_once)
        for rotated, in_registers in itertools.product((True, False), repeat=2):
            # Over many steps, two such warpgroups find their own turns, 1% faster.
            is_free = rotated and in_registers and len(p.depths) == 1 and p.keys >= 1024
            c = replace(
                plain,
                rotated=rotated and bool(p.widths),
                in_registers=in_registers,
                ping_pong=groups > 1 + is_free,
            )
            if registers(p, c) <= _REGISTERS[groups] and (fitted := _fitted(p, c, limits)):
                yield from _shared_out(p, fitted, limits)


def _fitted(p: ChainShape, c: ChainConfig, limits: Limits) -> ChainConfig | None:
    """With as many buffers as shared memory has room for, the most useful first."""
    is_read_twice = p.key_bytes < sum(p.depths) + 2 * sum(p.widths)  # It then stays for two steps.
    c = replace(c, panels=0, stages=2 + (c.rotated and is_read_twice))
    wishes: list[dict[str, Any]] = [{}, {"panels": 1}, {"panels": 2}, {"stages": 3}]
    place = 4 if is_read_twice and p.keys > 16 * c.keys else 3  # Long tiles rarely wait for rows.
    wishes[place:place] = [{"resident_stages": 2}] * (not c.in_registers)
    wishes += [{"stages": 4}] * (c.warpgroups == 1)
    for wish in wishes:
        larger = replace(c, **wish)
        is_calm = not c.streamed or larger.stages * c.keys * p.key_bytes <= _STREAMING
        if is_calm and shared_bytes(p, larger) <= limits.shared_per_block:
            c = larger
        elif not wish:
            return None
    return replace(c, panels=0) if c.folds_group else c


def _shared_out(p: ChainShape, c: ChainConfig, limits: Limits) -> Iterator[ChainConfig]:
    yield c
    tiles = count_tiles(p, c)
    if tiles > limits.sm_count and not c.folds_group and p.rows > 64 * c.warpgroups:
        yield replace(c, zigzag=True) if p.is_masked else replace(c, cluster=2)
    parts = min(limits.sm_count // tiles, p.keys // max(2 * c.keys, 128))
    if parts > 1 and p.repeats == 1:
        yield replace(c, parts=parts, panels=0)


def predicted_microseconds(p: ChainShape, c: ChainConfig, limits: Limits) -> float:
    rows, tiles, sms = 64 * c.warpgroups, count_tiles(p, c), limits.sm_count
    step, startup = _step_cycles(p, c), _tile_cycles(p, c)
    longest = ceil_div(ceil_div(p.keys, c.parts), c.keys) * p.repeats
    average: float = longest
    if p.is_masked and c.parts == 1 and p.rows > rows:  # Most masks are causal.
        spare = 0 if rows % c.keys == 0 else c.keys / 2
        seen = (p.keys + ceil_div(p.rows, rows) * rows - p.rows + rows) / 2 + spare
        average = min(seen / c.keys * p.repeats, longest)
        startup += _MASK * (rows + 2 * spare)
    elif p.keys % c.keys:
        startup, step = startup + _MASK * c.keys, step * 1.04  # Each step branches.
    # Idle SMs leave their power to the others, so a partial wave costs only half of its gap.
    waves = ceil_div(tiles, sms << c.zigzag) << c.zigzag
    cycles = max((waves + tiles / sms) / 2, 1) * (average * step + startup)
    cycles += (longest - average) * step * 2 * (not c.zigzag)
    streams = p.batch // p.group * p.repeats * p.keys * p.key_bytes
    own = p.batch * p.rows * (sum(p.depths) + 2 * sum(p.widths))
    merge = (LAUNCH + 8 * c.parts * p.batch * p.rows * sum(p.widths) / 2e6) * (c.parts > 1)
    return LAUNCH + smooth_max(cycles / _CLOCK, (streams + own) / rates_of(limits).dram) + merge


def _step_cycles(p: ChainShape, c: ChainConfig) -> float:
    scores, sinks = c.keys * sum(p.depths) / 64, c.keys * sum(p.widths) / 32
    if not c.in_registers:  # Reading the rows again costs bandwidth and power.
        scores *= 1 + 8 / c.keys + (0.3 if c.keys < 64 else 0)
    work = c.keys * (1 if len(p.depths) == 1 else 0.6)  # A backward pass takes no maximum.
    latency = scores + 12 * work + 340 + (-3.7 * c.keys if c.rotated else sinks)
    tensor, arithmetic = scores + sinks + 125, 4.1 * work + 190 * max(len(p.widths), 1) ** 1.5
    step = smooth_max(c.warpgroups * tensor, c.warpgroups * arithmetic, latency)
    return step * (1.01 if c.cluster > 1 else 1)


def _tile_cycles(p: ChainShape, c: ChainConfig) -> float:
    waits = 300 * (max(p.depths) > 128) if c.in_registers else 2400 * (c.resident_stages == 1)
    return 300 + waits + sum(p.widths) * (42, 17, 8)[c.panels]
