"""The benchmark of curricula: tasks on which uniform draws fail, each for its own reason, and a control."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from magellax.experiments.config.choices import curriculum_class
from magellax.experiments.pages.aggregates import aggregate_sections
from magellax.experiments.pages.parts import INK, Cell, Section, section
from magellax.experiments.studies import learning
from magellax.experiments.studies.findings import Claim, Results
from magellax.experiments.studies.records import Finished, Record, mean
from magellax.experiments.studies.study import Arm, Settings, Study

MIN_GAIN = 0.2  # of the oracle over uniform draws, for a task to count
MAX_HARM = 0.02  # on the control
EVALUATIONS, SEEDS = 10, 5
UNIFORM, ORACLE, DEFAULT, CONTROL = "uniform", "oracle", "default", "flashcards"
BASELINES = (UNIFORM, "ek-uniform", ORACLE, DEFAULT, "balanced", "magellan", "learnability", "plr", "syllabus-lp")
PPO_ORACLE = "oracle with PPO"  # so that a weak default learner cannot lower the bar


class Task(NamedTuple):
    steps: int
    settings: Settings = MappingProxyType({})  # beside the environment, which has the task's name
    scored: Sequence[str] = ()  # categories; by default all that can be reached
    held_out: bool = False  # no curriculum may be tuned on it
    listed: bool = True  # it has few enough goals for MAGELLAN to score them all


_PPO = {"learner": "ppo", "learner.epochs": 1, "learner.learning_rate": 3e-3, "rollout.envs": 32, "rollout.steps": 8}
TASKS = {
    "little-zoo": Task(256_000),
    "crafting": Task(204_800, held_out=True),
    "programs": Task(204_800, listed=False),
    "frozen-lake": Task(153_600, scored=("wet", "firm")),
    "sokoban": Task(153_600, scored=("medium", "hard"), held_out=True),
    "chain": Task(153_600, scored=[f"stretch-{number}" for number in range(1, 7)]),
    "reasoning": Task(
        76_800, {"preset": "reasoning", "goals": "reversal,sorting,rare"}, ("reversal-2", "sorting-2"), listed=False
    ),
    CONTROL: Task(76_800),
}


def arms(base: Settings) -> Iterator[Arm]:
    for name, task in TASKS.items():
        common = {"env": name, "env_steps": task.steps, "evaluation.every": task.steps // EVALUATIONS, **task.settings}
        for baseline in BASELINES:
            chosen: dict[str, Any] = {} if baseline == DEFAULT else {"curriculum": baseline}
            if baseline == "magellan":  # the paper's schedule in steps, as an update here has four times its steps
                chosen |= {"curriculum.epsilon_decay": 80.0} | ({} if task.listed else {"curriculum.pool_size": 4096})
            more = baseline == DEFAULT or (name, baseline) == (CONTROL, UNIFORM)  # the control's gap is paired
            yield Arm(f"{name}: {baseline}", {**common, **chosen}, range(2 * SEEDS if more else SEEDS))
        if "preset" not in task.settings:  # its learner chooses actions
            yield Arm(f"{name}: {PPO_ORACLE}", {**common, "curriculum": ORACLE, **_PPO}, range(SEEDS))


def record(run: Finished) -> Record:
    task = TASKS.get(run.run.label.partition(": ")[0])
    scored = (task and task.scored) or run.categories()
    found = {"success": {name: run.values(f"success/train/{name}") for name in scored}}
    wasted = {"impossible": run.values("share/impossible")} if "share/impossible" in run.lines[-1] else {}
    return run.grid() | found | wasted


def best_oracle(task: Results) -> str:
    """The oracle under whichever learner does better."""
    oracles = [name for name in (ORACLE, PPO_ORACLE) if name in task.labels]
    return max(oracles, key=lambda name: task.estimate(name, learning.area).mean, default=ORACLE)


def shares_of_gain(task: Results, method: str) -> dict[int, float]:
    """For each seed: 0 at the mean of uniform draws, and 1 at the better oracle's."""
    low, high = (task.estimate(name, learning.area).mean for name in (UNIFORM, best_oracle(task)))
    return {seed: (area - low) / (high - low) for seed, area in task.each(method, learning.area).items()}


def analyse(results: Results) -> Iterator[Claim | Section]:
    tasks = {name: results.within(name) for name, _, _ in (label.partition(": ") for label in results.settings)}
    shown = {method: _marked(method, own) for task in tasks.values() for method, own in task.settings.items()}
    judged = [method for method in shown if method not in (*BASELINES, PPO_ORACLE)] or [DEFAULT]
    gains = {name: one.gap(best_oracle(one), UNIFORM, learning.area) for name, one in tasks.items() if name != CONTROL}
    admitted = [name for name in gains if gains[name].mean >= MIN_GAIN]

    for method in judged if CONTROL in tasks else ():
        test = tasks[CONTROL].ahead(method, UNIFORM, learning.area, "success over training", -MAX_HARM)
        yield Claim(f"On the control, {method} is at most {MAX_HARM} worse than uniform", "our target", [test])
    compared = [method for method in shown if method != PPO_ORACLE]
    scores = {shown[method]: {name: shares_of_gain(tasks[name], method) for name in admitted} for method in compared}
    yield from aggregate_sections(scores, "share of the oracle's gain", shown.get(judged[-1], DEFAULT))

    def task_row(name: str) -> dict[str, Cell]:
        role = "held out: never tune on it" if name in TASKS and TASKS[name].held_out else "for tuning"
        return {"task": name, "the oracle's gain": gains[name], "use": role if name in admitted else "not admitted"}

    about = f"A task counts if its better oracle beats uniform draws by {MIN_GAIN} in success over training."
    about += f" {DEFAULT} is the curriculum of the task's preset. Baselines have stored results where those apply."
    yield section("Tasks", about, (task_row(name) for name in gains if gains[name].seeds))
    yield from (_task_section(name, task, shown) for name, task in tasks.items())


def _marked(method: str, settings: Settings) -> str:
    told = "curriculum" in settings and getattr(curriculum_class(settings["curriculum"]), "expert_knowledge", False)
    return method + " (told the categories)" * told


def _task_section(name: str, task: Results, shown: Mapping[str, str]) -> Section:
    def row(method: str) -> dict[str, Cell]:
        cells: dict[str, Cell] = {
            "curriculum": shown[method],
            "success over training": task.rate(method, learning.area),
            f"minus {UNIFORM}": task.gap(method, UNIFORM, learning.area),
            f"minus {DEFAULT}": task.gap(method, DEFAULT, learning.area),
            "at the end": task.rate(method, lambda record: learning.success(record)[-1]),
        }
        wasted = task.rate(method, mean("impossible"), ".2f")
        return cells | ({"share impossible": wasted} if wasted.seeds else {})

    about = f"The mean of the categories {', '.join(task.first()['success'])}." if task.labels else ""
    chart = task.chart("success", learning.success, "success")
    own = [one.name for one in chart.series if one.name not in (*BASELINES, PPO_ORACLE)][-1:]
    series = [one._replace(color=INK) if one.name in own else one for one in chart.series]  # the user's stands out
    return section(name, about, map(row, task.labels), [replace(chart, series=series)])


STUDY = Study(
    "How much of an oracle's gain over uniform draws does a curriculum get, on tasks where uniform draws fail?",
    {"evaluation.train": 64, "evaluation.held_out": 0, "keep_best": False},
    arms,
    record,
    analyse,
    fixed=["preset", "episodes"],
    quick={"env_steps": 1280, "evaluation.every": 640, "evaluation.train": 8, "rollout.envs": 16},
    quick_arms=[f"programs: {name}" for name in (UNIFORM, ORACLE)],
    rival=UNIFORM,
    baselines=Path(__file__).with_suffix(".json"),
)
