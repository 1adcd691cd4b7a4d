"""Scheduling one block, and having the others follow."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from looptir.schedule import copied_marks, following, nest_joining
from looptir.schedule.api import arguments
from looptir.schedule.api.base import BlockLike, ScheduleBase, step


class PropagationMethods(ScheduleBase):
    @step
    def transform_like(
        self, reference: BlockLike, blocks: Sequence[BlockLike] | None = None
    ) -> None:
        """Give other blocks loops that are split, fused and ordered as those of `reference` are.

        Without `blocks`, all follow that buffers tie to it and that have a plain nest of their own.
        """
        leader = self._block(reference, "reference")
        self._update(following.transform_like(self._func, leader, self._listed(blocks)))

    @step
    def parallelize_like(
        self,
        reference: BlockLike,
        pos: int = -1,
        blocks: Sequence[BlockLike] | None = None,
        kinds: Collection[str] | None = None,
    ) -> None:
        """Copy the marks of the first `pos` loops of `reference` to the loops that match them.

        `kinds` limits that to some thread axes and to "parallel", "vectorize" or "unroll".
        """
        func = copied_marks.parallelize_like(
            self._func,
            self._block(reference, "reference"),
            self._integer(pos, "pos"),
            self._listed(blocks),
            self._kinds(kinds),
        )
        self._update(func)

    @step
    def inline_most(self, blocks: Sequence[BlockLike] | None = None) -> None:
        """Move each block under the deepest loop of its readers that its own loops match.

        It keeps its inner loops. Unrolled and vectorized loops are not entered.
        """
        self._update(nest_joining.inline_most(self._func, self._listed(blocks)))

    def _listed(self, blocks: object) -> list[int] | None:
        if blocks is None:
            return None
        given = arguments.listed(blocks, "blocks", may_be_empty=True)
        return [self._block(block, "each of blocks") for block in given]

    def _kinds(self, kinds: object) -> tuple[str, ...] | None:
        if kinds is None:
            return None
        if isinstance(kinds, set | frozenset):
            kinds = sorted(kinds, key=str)
        given = arguments.listed(kinds, "kinds", may_be_empty=True)
        for kind in given:
            if not isinstance(kind, str) or kind not in copied_marks.KINDS:
                known = ", ".join(copied_marks.KINDS)
                arguments.reject("each kind", "the name of a mark", kind, f"one of {known}")
        self._recorded["kinds"] = names = tuple(map(str, given))
        return names
