"""Matching a tensorized block with its intrinsic, and wording a mismatch."""

from __future__ import annotations

import difflib

from looptir.intrin.base import Intrinsic, find_intrinsic, intrinsic_names
from looptir.intrin.tile import Mismatch, Tile, tile_of
from looptir.ir.analysis.access import Site
from looptir.ir.stmt import Block


def named(name: str) -> Intrinsic:
    intrinsic = find_intrinsic(name)
    if intrinsic is None:
        close = difflib.get_close_matches(name, intrinsic_names())
        instead = " or ".join(map(repr, close)) or "a name from looptir.intrin.intrinsic_names()"
        raise Mismatch(f"no intrinsic is registered as {name!r}", instead)
    return intrinsic


def match(name: str, block: Block, site: Site) -> tuple[Intrinsic, Tile]:
    """Raises a `Mismatch` that shows both sides and the first difference."""
    intrinsic = named(name)
    tile = tile_of(block, site)
    try:
        intrinsic.check(tile)
    except Mismatch as mismatch:
        sides = f"{name} is   {intrinsic.meaning}\n{'the nest':{len(name)}} is   {tile.describe()}"
        raise Mismatch(f"{mismatch.difference}\n{sides}", mismatch.instead) from None
    return intrinsic, tile
