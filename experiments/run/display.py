"""A run's progress output: a live panel on a terminal, and plain lines anywhere else."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, cast

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from magellax.experiments.formatting import duration
from magellax.experiments.run.output import LossyStream
from magellax.experiments.storage.budget import Budget
from magellax.experiments.storage.metrics import (
    IMPOSSIBLE,
    MASTERY_EPISODES,
    REWARD,
    TESTED_TITLE,
    Line,
    categories_of,
    names_under,
    tested,
)

_PACE_SECONDS = 60  # the pace is an average over this long, and plain output is never silent for longer
_MAX_ESTIMATOR_LOSS, _MAX_LOSS = 100, 1e6  # a cross-entropy starts at 0.69, but a critic's loss grows with the rewards


def plain_console(*, stderr: bool = False, quiet: bool = False) -> Console:
    """Make a console that reads no markup in paths or goals, and whose writes never raise."""
    console = Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False)
    console.file = cast(IO[str], LossyStream(console.file))
    if not console.is_terminal:
        console.width = 200
    return console


def exploded_losses(line: Line) -> dict[str, str]:
    """Return a warning for each loss of a metrics line that is finite but huge."""
    return {
        name: f"{name} is {value:.1e} at {line['episodes']:,} episodes, so training has diverged; "
        f"try a lower --{'estimator' if name == 'loss/competence' else 'learner'}.learning-rate"
        for name, value in line.items()
        if name.startswith("loss/") and abs(value) > (_MAX_ESTIMATOR_LOSS if name == "loss/competence" else _MAX_LOSS)
    }


def _pace(steps: float, seconds: float, unit: str = "steps") -> str:
    return f"{steps / seconds:,.{0 if steps > 10 * seconds else 2}f} {unit}/s"


def results_table(line: Line, first: Line | None = None) -> Table:
    """Tabulate success by category and split, with what it rests on, and with draw shares and mastery if present.

    A run that writes gets its success in `first`, before training, where any other gets its predicted competence.
    """
    splits, writes, categories = names_under(line, "success/"), REWARD in line, categories_of(line)
    extras = {"share/": "recent draws"} if len(categories) > 1 and names_under(line, "share/") else {}
    extras |= {"mastered_at/": "mastered at"} if names_under(line, "mastered_at/") else {}
    beside, before = "before training" if writes else "predicted competence", first or {}
    table = Table("category", box=box.SIMPLE_HEAD, caption="success" + f" ({beside})" * bool(before or not writes))

    def success(split: str, category: str) -> str:
        name = f"success/{split}/{category}"
        other = before.get(name) if writes else line.get(f"competence/{split}/{category}")
        return "-" if name not in line else f"{line[name]:.2f}" + ("" if other is None else f" ({other:.2f})")

    def extra(prefix: str, category: str) -> str:
        value = line.get(prefix + category)
        return "-" if value is None else format(value, "," if prefix == "mastered_at/" else ".1%")

    columns: list[tuple[str, Callable[[str], str]]] = []
    for split in splits:
        columns += [(split.replace("_", " "), partial(success, split))]
        columns += [(TESTED_TITLE, lambda category, split=split: tested(line, split, [category]))]
        columns += [("cut off", partial(extra, f"cut_off/{split}/"))] * bool(names_under(line, "cut_off/"))
    columns += [(title, partial(extra, prefix)) for prefix, title in extras.items()]
    for title, _ in columns:
        table.add_column(title, justify="right")
    for category in categories:
        table.add_row(category, *(cell(category) for _, cell in columns))
    return table


class Display:
    def __init__(self, budget: Budget, console: Console) -> None:
        self.budget, self.console = budget, console
        self._live: Live | None = None
        self._line: Line = {}
        self._warned: set[str] = set()
        self._marks: deque[tuple[float, int, int]] = deque()  # time, count on the run's clock, env steps
        self._printed = time.monotonic()

    def note(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)

    def warn(self, message: str) -> None:
        plain_console(stderr=True).print(f"warning: {message}", soft_wrap=True)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.warn(message)

    @contextmanager
    def training(self, at: int, env_steps: int, *, panel: bool = True) -> Iterator[None]:
        self._marks.append((time.monotonic(), at, env_steps))
        self._printed = time.monotonic()
        if not panel or not self.console.is_terminal or self.console.is_dumb_terminal:
            yield
            return
        with Live(self._panel(), console=self.console, auto_refresh=False, transient=True) as self._live:
            yield

    def advanced(self, at: int, env_steps: int) -> None:
        now = time.monotonic()
        self._marks.append((now, at, env_steps))
        while self._marks[1][0] < now - _PACE_SECONDS:
            self._marks.popleft()
        if self._live:
            self._live.update(self._panel(), refresh=True)
        elif now > self._printed + _PACE_SECONDS:
            self._print(self._status())

    def evaluated(self, line: Line) -> None:
        self._line = line
        self._check_losses(line)
        if self._live:
            self._live.update(self._panel(), refresh=True)
        else:
            scores = (f"{name} {value:.2f}" for name, value in self._success())
            self._print("  ".join([self._status(line[self.budget.clock]), *scores]))

    def closing(self, summary: Line, first: Line, report: str, evaluated: int, remark: str = "") -> None:
        """Print the final results. `evaluated` is the number of evaluation episodes per category."""
        self._check_losses(summary)
        writes = REWARD in summary
        judged = evaluated >= MASTERY_EPISODES and not writes
        shown = {name: value for name, value in summary.items() if judged or not name.startswith("mastered")}
        self.console.print(results_table(shown, first))
        if remark:
            self.note(remark)
        elif writes:
            rewards = (f"reward/{split}" for split in names_under(summary, "reward/"))
            each = (
                f"{one[7:]} {summary[one]:.3g}" + (f" ({first[one]:.3g})" if one in first else "") for one in rewards
            )
            self.note(f"mean reward: {', '.join(each)}")
        elif not judged:
            self.note(f"mastery is judged only with --evaluation.train {MASTERY_EPISODES} or more")
        if summary["evaluation_episodes"]:
            self.note(f"the curriculum played {summary['evaluation_episodes']:,} more episodes to measure competence")
        unit, name = ("tokens", "tokens") if writes and "tokens" in summary else ("steps", "env_steps")
        self.note(
            f"{summary['episodes']:,} episodes and {summary[name]:,} {unit} in {duration(summary['seconds'])} "
            f"({_pace(summary[name], max(summary['seconds'], 1e-3), unit)}), "
            f"plus {duration(summary['compile_seconds'])} of compiling\nreport: {report}"
        )

    def _check_losses(self, line: Line) -> None:
        for name, warning in exploded_losses(line).items():
            self.warn_once(name, warning)

    def _print(self, message: str) -> None:
        self.note(message)
        self._printed = time.monotonic()

    def _success(self) -> list[tuple[str, float]]:
        categories = [name for name in names_under(self._line, "success/train/") if name != IMPOSSIBLE]
        return [(name, self._line[f"success/train/{name}"]) for name in categories]

    def _status(self, done: int | None = None) -> str:
        seconds, gained, steps = (new - old for old, new in zip(self._marks[0], self._marks[-1], strict=True))
        done = self._marks[-1][1] if done is None else done  # in a batch, a line may come after later steps
        status = f"{done:,}/{self.budget}"
        if gained and seconds:
            left = max(self.budget.length - done, 0) * seconds / gained
            status += f"  {_pace(steps, seconds)}  {duration(left)} left"
        return status

    def _panel(self) -> Group:
        grid = Table.grid(padding=(0, 2))
        for name, value in self._success():
            beside = f"predicted {self._line[f'competence/train/{name}']:.2f}  draws {self._line[f'share/{name}']:.0%}"
            bar = ProgressBar(1, value, width=28, complete_style="cyan", finished_style="green")
            grid.add_row(name, bar, f"{value:.2f}", Text(beside, "dim"))
        overall = Table.grid(padding=(0, 2))
        overall.add_row(ProgressBar(self.budget.length, self._marks[-1][1], width=20), self._status())
        return Group(grid, overall)
