"""The intermediate representation: its nodes, their meaning and their text."""

from looptir.ir.equality import assert_structural_equal, structural_equal
from looptir.ir.function import IRModule, PrimFunc
from looptir.ir.index_map import IndexMap

__all__ = ["IRModule", "IndexMap", "PrimFunc", "assert_structural_equal", "structural_equal"]
