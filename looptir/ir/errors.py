"""The errors that looptir raises. Each names its cause."""


class LooptirError(Exception):
    """Base of every error that bad input can cause. Its message is made of these parts.

    Attributes:
        headline: What is wrong. An error that lacks the other parts has its whole message here.
        why: The reason for a refusal, with a witness if there is one.
        instead: What would work.
        excerpt: The script around the culprit, which is underlined.
    """

    def __init__(self, headline: str, why: str = "", instead: str = "", excerpt: str = "") -> None:
        self.headline, self.why, self.instead, self.excerpt = headline, why, instead, excerpt
        lines = [headline, excerpt] if excerpt else [headline]
        for label, text in (("  why:     ", why), ("  instead: ", instead)):
            if text:
                lines.append(label + text.replace("\n", "\n" + " " * len(label)))
        super().__init__("\n".join(lines))


class ScriptError(LooptirError):
    """A script, a `te` definition or a trace file is malformed."""


class ScheduleError(LooptirError):
    """A schedule primitive was refused. The schedule is unchanged."""


class BuildError(LooptirError):
    """A function cannot be mapped to the target, or the compiler is missing or failed."""


class ArgumentError(LooptirError):
    """A call's arguments do not fit the function. Nothing has run."""


class SimulationError(LooptirError):
    """A simulated or interpreted program did something whose result is undefined."""


class CheckError(SimulationError):
    """An `assert` failed as the function ran, so the call's results are incomplete."""


class BoundsError(CheckError):
    """An index that only the call could tell was outside its buffer, and the access was skipped."""
