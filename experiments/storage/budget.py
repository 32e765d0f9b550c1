"""A run's one clock, episodes or environment steps. Its end, evaluations, goal changes and checkpoints count on it."""

from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

EPISODES, STEPS = "episodes", "env_steps"
CLOCKS = {EPISODES: "episodes", STEPS: "steps"}
"""Each clock's unit, by its name. That is also the name of its setting, and of its count in a metrics line."""
AXES = {**CLOCKS, "tokens": "tokens", "flops": "FLOPs", "seconds": "seconds"}
"""What a report may plot against, likewise."""


class Budget(NamedTuple):
    clock: str
    length: int

    @classmethod
    def of(cls, setting: Callable[[str], Any]) -> "Budget":
        return cls(clock := STEPS if setting(STEPS) else EPISODES, setting(clock))

    @property
    def flag(self) -> str:
        return f"--{self.clock.replace('_', '-')}"

    def words(self, count: int) -> str:
        return f"{count:,} {CLOCKS[self.clock]}"

    def __str__(self) -> str:
        return self.words(self.length)


def check_axis(against: str | None, logged: Container[str]) -> None:
    if against is not None and against not in logged:
        raise ValueError(
            f"these results have no count of {AXES[against]}; plot them against episodes, steps or seconds"
        )


def axis_title(budgets: Iterable[Budget]) -> str:
    return " or ".join(sorted({CLOCKS[budget.clock] for budget in budgets}))
