"""Whole GEMM schedules: small against NumPy, and at full size to see that each step is accepted."""

import random
from dataclasses import dataclass

import numpy as np
import pytest

from tests.support.block_motion import (
    blocks,
    check,
    extents,
    nest,
    node,
    numbers,
    predicate,
    schedule,
    shrinks_under,
)


@dataclass(frozen=True)
class Tiles:
    rows: int = 64
    cols: int = 256
    steps: int = 4
    depth: int = 16
    panel: int = 64
    group: int = 16
    blocks: int = 132


SMALL = Tiles(rows=2, cols=4, steps=2, depth=2, panel=2, group=2, blocks=4)
FULL = Tiles()
VARIANTS = ["plain", "cluster", "turns"]


def gemm(m, n, k, batch=None, sizes=""):
    lead, at = ({"b": batch}, "vb, ") if batch else ({}, "")
    outer = (batch,) if batch else ()
    acc = f"acc[{at}vi, vj]"
    product = f'A[{at}vi, vk].astype("float32") * B[{at}vj, vk].astype("float32")'
    params = {"A": ((*outer, m, k), "float16"), "B": ((*outer, n, k), "float16"), "bias": (n,)}
    kinds = "S" * len(lead) + "SSR"
    return schedule(
        {**params, "C": ((*outer, m, n), "float16")},
        {"acc": (*outer, m, n)},
        nest("mma", {**lead, "i": m, "j": n, "k": k}, f"{acc} += {product}", kinds, f"{acc} = 0.0"),
        nest("out", {**lead, "i": m, "j": n}, f"C[{at}vi, vj] = {acc} + bias[vj]"),
        sizes=sizes,
    )


def check_gemm(sch, m, n, k, batch=None):
    outer = (batch,) if batch else ()
    a, b = numbers(*outer, m, k, dtype="float16"), numbers(*outer, n, k, dtype="float16")
    bias = numbers(n)
    check(sch, [a, b, bias], a @ np.swapaxes(b, -1, -2) + bias, every_step=False)


def tile(sch, mma, tiles, variant, loops=None):
    """Returns the warpgroup loop and the loop over slabs of k."""
    i, j, k = loops or sch.get_loops(mma)[-3:]
    *rows, i = sch.split(
        i, [None, *[2] * {"plain": 1, "cluster": 2, "turns": 0}[variant], tiles.rows]
    )
    col, j = sch.split(j, [None, tiles.cols])
    ko, ki, k = sch.split(k, [None, tiles.steps, tiles.depth])
    sch.reorder(rows[0], col, *rows[1:], ko, ki, i, j, k)
    position = sch.rasterize(rows[0], col, group=tiles.group)
    if variant == "turns":
        wave, wg, sm = sch.split(position, [None, 2, tiles.blocks])
        sch.reorder(sm, wave, wg)
    else:
        wg, (wave, sm) = rows[-1], sch.split(position, [None, tiles.blocks])
        sch.reorder(sm, wave)
    sch.bind(sm, "blockIdx.x")
    sch.bind(wg, "warpgroup", turns=variant == "turns")
    if variant == "cluster":
        sch.bind(rows[1], "cluster.x")
    return wg, ko


def store_by_panels(sch, out, tiles):
    rows, cols = sch.get_loops(out)[-2:]
    panel, cols = sch.split(cols, [None, tiles.panel])
    sch.reorder(panel, rows, cols)
    store = sch.cache_write(out, 0, "shared")
    sch.reverse_compute_at(store, panel)
    assert extents(sch, store)[-2:] == [tiles.rows, tiles.panel]
    assert shrinks_under(sch, "C_shared") == panel.name
    return store


def plain_flow(sch, tiles, variant):
    mma, out = sch.get_block("mma"), sch.get_block("out")
    wg, ko = tile(sch, mma, tiles, variant)
    slab = tiles.steps * tiles.depth
    heights = [tiles.rows * (1 if variant == "turns" else 2), tiles.cols]
    for operand, height in enumerate(heights):
        copy = sch.cache_read(mma, operand, "shared")
        sch.compute_at(copy, ko)
        assert extents(sch, copy)[-2:] == [height, slab]
        assert shrinks_under(sch, copy.name) == ko.name
    sch.set_scope(mma, 0, "fragment")
    sch.reverse_compute_at(out, wg)
    sch.decompose_reduction(mma, ko)
    assert shrinks_under(sch, "acc_fragment") == wg.name
    store_by_panels(sch, out, tiles)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("shape", [(24, 12, 8), (19, 10, 7), (17, 9, 5, 2)], ids=str)
def test_persistent_gemm(variant, shape):
    sch = gemm(*shape)
    plain_flow(sch, SMALL, variant)
    check_gemm(sch, *shape)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("shape", [(8192, 8192, 8192), (4000, 3000, 5000, 3)], ids=str)
def test_persistent_gemm_at_full_size(variant, shape):
    plain_flow(gemm(*shape), FULL, variant)


@pytest.mark.parametrize("variant", VARIANTS)
def test_persistent_gemm_of_any_size(variant):
    sch = gemm("m", "n", "depth", sizes=["m", "n", "depth"])
    plain_flow(sch, SMALL, variant)
    for shape in [(19, 10, 7), (1, 1, 1)]:
        check_gemm(sch, *shape)


def padded_flow(sch, tiles, variant, by_inlining):
    mma = sch.get_block("mma")
    sch.pad_einsum(mma, [tiles.rows * 4, tiles.cols, tiles.steps * tiles.depth])
    crop = sch.get_block("acc_pad")
    sch.reverse_compute_inline("out")
    wg, ko = tile(sch, mma, tiles, variant)
    fills = []
    for operand, name in enumerate(["A_pad", "B_pad"]):
        pad = sch.get_block(name)
        if by_inlining:
            fills.append(sch.cache_read(mma, operand, "shared"))
            sch.compute_at(fills[-1], ko)
            sch.compute_inline(pad)
        else:
            fills.append(pad)
            sch.set_scope(pad, 0, "shared")
            sch.compute_at(pad, ko)
        assert shrinks_under(sch, f"{name}_shared") == ko.name
    sch.set_scope(mma, 0, "fragment")
    sch.reverse_compute_at(crop, wg)
    sch.decompose_reduction(mma, ko)
    assert shrinks_under(sch, "acc_pad_fragment") == wg.name
    return fills, crop, store_by_panels(sch, crop, tiles)


@pytest.mark.parametrize("by_inlining", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_padded_gemm(variant, by_inlining):
    sch = gemm(19, 10, 7)
    padded_flow(sch, SMALL, variant, by_inlining)
    check_gemm(sch, 19, 10, 7)


@pytest.mark.parametrize("by_inlining", [True, False])
def test_padded_gemm_of_any_size(by_inlining):
    sch = gemm("m", "n", "depth", sizes=["m", "n", "depth"])
    padded_flow(sch, SMALL, "plain", by_inlining)
    for shape in [(19, 10, 7), (8, 4, 4)]:
        check_gemm(sch, *shape)


@pytest.mark.parametrize("by_inlining", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_padded_gemm_fills_and_clips_plainly(variant, by_inlining):
    sch = gemm(4000, 3000, 5000)
    fills, crop, store = padded_flow(sch, FULL, variant, by_inlining)
    guard = predicate(sch, "mma_update")
    assert guard.count("<") == 1
    assert [predicate(sch, fill) for fill in fills] == [guard, guard]
    value = str(node(sch, fills[0]).body.value)
    assert value.startswith("T.if_then_else(v0 < 4000 and v1 < 5000, A[v0, v1], ")
    for block in (crop, store):
        row, col = (axis.value for axis in node(sch, block).axes)
        assert predicate(sch, block) == f"{guard} and {row} < 4000 and {col} < 3000"


def split_k_flow(sch, tiles, parts, pad):
    mma, out = sch.get_block("mma"), sch.get_block("out")
    if pad:
        sch.pad_einsum(mma, [tiles.rows * 2, tiles.cols, tiles.steps * tiles.depth * parts])
        out = sch.get_block("acc_pad")
        sch.reverse_compute_inline("out")
    part, _ = sch.split(sch.get_loops(mma)[-1], [parts, None])
    rf = sch.rfactor(part, 0)
    i, j, part, k = sch.get_loops(rf)
    sch.reorder(part, i, j, k)
    sch.bind(part, "blockIdx.y")
    wg, ko = tile(sch, rf, tiles, "plain", (i, j, k))
    for operand in (0, 1):
        copy = sch.cache_read(rf, operand, "shared")
        sch.compute_at(copy, ko)
        assert shrinks_under(sch, copy.name) == ko.name
        if pad:
            sch.compute_inline(["A_pad", "B_pad"][operand])
    spill = sch.cache_write(rf, 0, "fragment")
    sch.reverse_compute_at(spill, wg)
    sch.decompose_reduction(rf, ko)
    assert extents(sch, spill)[-2:] == [tiles.rows, tiles.cols]
    assert shrinks_under(sch, spill.name) == wg.name
    i, j, _ = sch.get_loops(mma)
    _, thread = sch.split(sch.fuse(i, j), [None, tiles.cols])
    sch.reverse_compute_at(out, thread)
    assert blocks(sch)[-2:] == ["mma", out.name]
    assert shrinks_under(sch, "acc_pad" if pad else "acc") == thread.name


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize(("shape", "parts"), [((8, 8, 16), 2), ((9, 6, 23), 3), ((5, 5, 13), 6)])
def test_split_k(shape, parts, pad):
    pad = pad and shape[0] % 4 != 0
    sch = gemm(*shape)
    split_k_flow(sch, SMALL, parts, pad)
    check_gemm(sch, *shape)


@pytest.mark.parametrize(
    ("shape", "pad"),
    [((8192, 8192, 8192), False), ((4000, 3000, 5000), True), ((4000, 3000, 5001), False)],
)
def test_split_k_at_full_size(shape, pad):
    split_k_flow(gemm(*shape), FULL, 4, pad)


def shuffled_flow(sch, tiles, rng):
    """The padded flow, with its independent chains of steps interleaved at random."""
    mma = sch.get_block("mma")
    sch.pad_einsum(mma, [1, tiles.rows * 4, tiles.cols, tiles.steps * tiles.depth])
    crop, pads = sch.get_block("acc_pad"), [sch.get_block(name) for name in ("A_pad", "B_pad")]
    wg, ko = tile(sch, mma, tiles, rng.choice(VARIANTS))

    def operand(name):
        copy = sch.cache_read(mma, f"{name}_pad", "shared")
        steps = [
            lambda: sch.compute_at(copy, ko),
            lambda: sch.compute_inline(pads["AB".index(name)]),
        ]
        for step in rng.sample(steps, 2):
            yield
            step()

    def single(step):
        step()
        yield

    chains = [operand("A"), operand("B")]
    chains += map(
        single,
        [
            lambda: sch.reverse_compute_inline("out"),
            lambda: sch.reverse_compute_at(crop, wg),
            lambda: sch.decompose_reduction(mma, ko),
            lambda: sch.set_scope(mma, 0, "fragment"),
        ],
    )
    while chains:
        if next(chain := rng.choice(chains), "done") == "done":
            chains.remove(chain)
    assert shrinks_under(sch, "A_pad_shared") == shrinks_under(sch, "B_pad_shared") == ko.name
    assert shrinks_under(sch, "acc_pad_fragment") == wg.name
    store_by_panels(sch, crop, tiles)


@pytest.mark.parametrize("seed", range(2))
def test_steps_are_accepted_in_any_order(seed):
    shuffled_flow(gemm(4000, 3000, 5000, 2), FULL, random.Random(seed))
    sch = gemm(9, 6, 5, 2)
    shuffled_flow(sch, SMALL, random.Random(seed))
    check_gemm(sch, 9, 6, 5, 2)
