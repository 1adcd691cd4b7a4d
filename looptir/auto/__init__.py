"""Schedules that write themselves: rules that take ordinary steps, and a tuner over them."""

from looptir.auto.compile import auto_schedule
from looptir.auto.explanation import FusionWarning, ParallelismWarning, TensorCoreWarning
from looptir.auto.scheduler import Candidate, candidates

__all__ = [
    "Candidate",
    "FusionWarning",
    "ParallelismWarning",
    "TensorCoreWarning",
    "auto_schedule",
    "candidates",
]
