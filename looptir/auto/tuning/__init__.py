"""Finding the fastest schedule by measuring."""

from looptir.auto.tuning.lookup import best_schedule
from looptir.auto.tuning.progress import Progress
from looptir.auto.tuning.records import Trial, read_trials
from looptir.auto.tuning.spaces import Space
from looptir.auto.tuning.tuner import Tuned, tune

__all__ = ["Progress", "Space", "Trial", "Tuned", "best_schedule", "read_trials", "tune"]
