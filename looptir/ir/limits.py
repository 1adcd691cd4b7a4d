"""The limits of a GPU, as data that lowering can plan with."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    """The hardware figures that lowering plans with."""

    arch: str  # as NVRTC spells it, such as "sm_90a"
    sm_count: int
    shared_per_block: int  # bytes
    shared_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int
    threads_per_block: int = 1024
    registers_per_sm: int = 65536

    @property
    def version(self) -> int:
        """89 for sm_89, 90 for sm_90a."""
        return int(self.arch.removeprefix("sm_").rstrip("af"))
