"""How learning scales with the size of the model, and speed and memory with that of the batch and the goal space."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from magellax.experiments.compile.stored import modelled_ms
from magellax.experiments.config.stored import stored_config
from magellax.experiments.pages.parts import Cell, Chart, Section, Series, points, section
from magellax.experiments.pages.scaling import Curve, Size, scaling_sections
from magellax.experiments.statistics import estimate, t_interval
from magellax.experiments.storage.folder import SUMMARY
from magellax.experiments.studies.findings import Results
from magellax.experiments.studies.learning import all_mastered, median_mastery
from magellax.experiments.studies.paper.estimation import GOALS
from magellax.experiments.studies.records import Finished, Reading, Record, entry
from magellax.experiments.studies.study import BALANCED_RUN, MASTERY, Arm, Settings, Study, curriculum_settings
from magellax.experiments.sweep.sizes import parameters_of, scaling_curve
from magellax.models.builtin import SIZES

SIZED = "size"  # the group of the arms that differ in their model's width
WIDTHS = (4, 8, 16, 32, 64, 128)
WIDEST, UNSCALED = f"width {WIDTHS[-1]}", f"width {WIDTHS[-1]} without muP"
# The oracle draws the goals, so that what a size can learn is not mixed with what its curriculum can find.
_TASK = {"env": "sokoban", "curriculum": "oracle", "backbone.lora_rank": None, "evaluation.held_out": 0}
_STEPS, _EVALUATIONS = 204_800, 20

AXES: dict[str, dict[str, tuple[int, Settings]]] = {
    "environments": {
        "32 envs": (32, {"rollout.envs": 32}),
        "128 envs": (128, {}),
        "512 envs": (512, {"rollout.envs": 512, "episodes": 200_000, "evaluation.every": 10_000}),
        "4096 envs": (4096, {"rollout.envs": 4096, "episodes": 800_000, "evaluation.every": 40_000}),
    },
    "goals": {f"{one} goals": (GOALS[one], {} if one == "25k" else {"goals": one}) for one in ("25k", "100k", "full")},
}
"""For each axis and arm, its size and its settings."""

_MEASURES: dict[str, Reading] = {
    "env steps/s": entry("steps_per_second"),
    "MB in the step": lambda record: record["step_bytes"] and record["step_bytes"] / 1e6,
    "episodes to mastery": lambda record: all_mastered(record) or record["trained"],
}
_modelled_ms = functools.cache(modelled_ms)  # seeds share a program


def arms(base: Settings) -> Iterator[Arm]:
    asked = {name: base[name] for name in base.keys() & {"episodes", "evaluation.every"}}
    preset = {"preset": base.get("preset", BALANCED_RUN["preset"])}
    steps = {} if "episodes" in asked else {"env_steps": _STEPS, "evaluation.every": _STEPS // _EVALUATIONS}
    models: dict[str, Settings] = {f"width {width}": {"backbone.width": width} for width in WIDTHS}
    models[UNSCALED] = {**models[WIDEST], "backbone.mup": False}
    for label in models if base.get("model") in SIZES else ():
        yield Arm(f"{SIZED}: {label}", {**_TASK, **curriculum_settings(base), **models[label], **steps, **asked})
    for axis in AXES.values():
        for label, (_, own) in axis.items():
            yield Arm(label, {**preset, "episodes": 150_000, **own, **asked}, stretch=25_000)


def record(run: Finished) -> Record:
    if run.run.label.startswith(f"{SIZED}: ") and (curve := scaling_curve(run.folder, run.lines)):
        return {"parameters": parameters_of(run.folder), **curve._asdict()}
    steps, seconds = (np.diff([0, *(line[name] for line in run.lines)]) for name in ("env_steps", "seconds"))
    summary = run.folder.read_json(SUMMARY) or {}  # it has none while another study takes it further
    found: Record = {
        # The 90th percentile between evaluations, which other load on the machine hardly affects.
        "steps_per_second": round(float(np.quantile(steps / seconds, 0.9))),
        "step_bytes": summary.get("step_bytes") or None,
        "mastered": run.mastered(),
        "trained": run.schedule[-1],
    }
    if (last := all_mastered(found)) and run.run.label in AXES["environments"]:
        config = dataclasses.replace(stored_config(run.folder.read_record()["settings"]), seed=0, episodes=1)
        found |= {
            "updates": run.values("updates")[run.schedule.index(last)],
            "modelled_ms": _modelled_ms(config.to_json()),
        }
    return found


def analyse(results: Results) -> Iterator[Section]:
    def size(label: str) -> Size:
        curves = sized.each(label, lambda record: Curve(record["flops"], record["success"]))
        return Size(label, sized.first(label)["parameters"], curves)

    def row(label: str) -> dict[str, Cell]:
        costs = {name: results.estimate(label, _MEASURES[name], ",.0f") for name in ("env steps/s", "MB in the step")}
        return {"arm": label, **costs, "episodes to mastery": median_mastery(results, label)}

    def width_row(label: str) -> dict[str, Cell]:
        seconds = results.estimate(
            label, lambda one: one.get("modelled_ms") and one["updates"] * one["modelled_ms"] / 1e3, ".2f"
        )
        return {
            "arm": label,
            "updates": results.estimate(label, entry("updates"), ",.0f"),
            "modelled ms an update": results.estimate(label, entry("modelled_ms"), ".2f"),
            "modelled seconds": seconds,
        }

    def area(record: Record) -> float:
        return float(np.mean(record["success"][1:]))

    def mup_row(label: str) -> dict[str, Cell]:
        gap = sized.gap(label, WIDEST, area)
        return {"model": label, "success over training": sized.rate(label, area), f"minus {WIDEST}": gap}

    sized = results.within(SIZED)
    if family := [size(label) for label in sized.labels if label != UNSCALED]:
        yield from scaling_sections("The size of the model", family)
    yield section("At equal steps", "Every size has the same learning rates.", map(mup_row, sized.labels))
    about = "Throughput includes evaluations and saves. Memory is the compiled step's arguments and working space."
    yield section("Measurements", about, (row(label) for label in results.labels if "mastered" in results.first(label)))
    yield _trends(results)
    about = (
        "Of the seeds that mastered every category. Times are for training alone, and come from the cost model of "
        "`magellax compile`, not from measurement. They need the extra cuda, here or in MAGELLAX_CUDA_PYTHON."
    )
    widths = [label for label in AXES["environments"] if results.each(label, entry("updates"))]
    yield section("Time to mastery on an H100", about, map(width_row, widths))


def _trends(results: Results) -> Section:
    rows: dict[str, dict[str, Cell]] = {}
    charts = []
    for measure, read in _MEASURES.items():
        for axis, sized in AXES.items():
            by_size = {size: results.each(label, read) for label, (size, _) in sized.items() if label in results.labels}
            if len(by_size) > 1 and (seeds := set.intersection(*map(set, by_size.values()))):
                sizes, logs = list(by_size), np.log([[own[seed] for own in by_size.values()] for seed in seeds])
                exponents = np.polyfit(np.log(sizes), logs.T, 1)[0]
                rows.setdefault(axis, {"against": axis})[measure] = estimate(dict(enumerate(exponents)), "+.2f")
                series = Series(measure, points(sizes, *np.exp(t_interval(logs))))
                charts.append(Chart(measure, [series], measure, axis, log_x=True, log_y=True))
    about = (
        "Geometric means over seeds, and the exponent b of value = a x size^b, fitted for each seed. A run that never "
        "masters counts with its whole budget, which makes that trend flatter than the truth."
    )
    return section("Trends", about, rows.values(), charts)


STUDY = Study(
    "How do speed, memory and learning scale with the model, the environments and the goals?",
    {"model": BALANCED_RUN["model"], **MASTERY},
    arms,
    record,
    analyse,
    needs=MASTERY,
    quick_arms=["25k goals", "100k goals"],
    timed=True,
)
