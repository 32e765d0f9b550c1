"""How much of an oracle's gain each sampler wins for a simulated policy, and at what cost."""

import time
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from magellax.experiments.goal_sampler import GoalSampler
from magellax.experiments.goal_sampler.chooser import weighted_draw
from magellax.experiments.goal_sampler.informative import Informative
from magellax.experiments.goal_sampler.sampler import CHOOSERS, DEFAULT
from magellax.experiments.studies.findings import (
    Cell,
    Claim,
    Figure,
    Findings,
    Panel,
    Series,
    Table,
    Test,
    estimate,
    gap,
)
from magellax.experiments.studies.prompts.sets import SETS, Policy
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import BySeed, Record, Results

STEPS, PROMPTS, EVERY = 100, 32, 10
SHARE, MARGIN = 0.7, 0.005  # of the oracle's gain; and the loss in success that counts as none
RIVALS = [name for name in CHOOSERS if name != DEFAULT]
REPORTED = [name for name in SETS if not name.startswith("tuning")]

_BASELINES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "uniform": np.ones_like,
    "oracle": lambda p: p * (1 - p),
    "greedy oracle": lambda p: (p * (1 - p)) ** Informative.SETTINGS["power"].default,  # ours, if it knew every p
}


def arms(options: Options) -> list[Arm]:
    if options.model or options.preset or options.episodes or options.settings:
        raise ValueError("the study prompts trains no model; give it only seeds")
    sets, steps = (["repeated"], EVERY) if options.quick else (REPORTED, STEPS)
    each = {f"{one}: {name}": {"set": one, "sampler": name} for one in sets for name in (*_BASELINES, *CHOOSERS)}
    return options.arms({"steps": steps}, each, 10)


def trial(settings: Mapping[str, Any], seed: int) -> Record:
    policy, name, generator = Policy(SETS[settings["set"]], seed), settings["sampler"], np.random.default_rng([seed, 1])
    numbers, sampler = {prompt: number for number, prompt in enumerate(policy.prompts)}, None
    if name not in _BASELINES:
        groups = list(map(str, policy.family)) if CHOOSERS[name].uses_groups else None
        sampler = GoalSampler(policy.prompts, name, groups=groups, seed=seed)
    success, signal, drawn, started = [], [], set(), time.process_time()
    for step in range(1, settings["steps"] + 1):
        if sampler is None:
            weights = _BASELINES[name](policy.success())
            chosen = weighted_draw(weights / weights.sum(), generator, PROMPTS, distinct=True)
            rewards = policy.train(chosen)
        else:
            batch = sampler.sample(PROMPTS, distinct=True)
            chosen = np.array([numbers[prompt] for prompt in batch])
            rewards = policy.train(chosen)
            sampler.update(batch, rewards)
        drawn.update(chosen.tolist())
        signal.append(np.mean(rewards.std(axis=1) > 0))
        success += [policy.success().mean()] * (step % EVERY == 0)
    milliseconds = 1e3 * (time.process_time() - started) / settings["steps"]
    return {"success": success, "signal": np.mean(signal), "distinct": len(drawn), "ms": milliseconds}


def analyse(results: Results) -> Findings:
    sets = [one for one in REPORTED if any(label.startswith(f"{one}:") for label in results.labels)]

    def final(one: str, name: str) -> BySeed:
        return results.each(f"{one}: {name}", lambda record: record["success"][-1])

    def won(one: str, name: str) -> BySeed:
        ours, low, high = (final(one, sampler) for sampler in (name, "uniform", "oracle"))
        seeds = ours.keys() & low.keys() & high.keys()
        return {seed: (ours[seed] - low[seed]) / (high[seed] - low[seed]) for seed in seeds if high[seed] > low[seed]}

    def row(label: str) -> list[Cell]:
        one, name = label.split(": ")
        signal, distinct, cost = (results.each(label, itemgetter(key)) for key in ("signal", "distinct", "ms"))
        share = "" if name in ("uniform", "oracle") else estimate(won(one, name), ".2f")
        return [
            label,
            estimate(final(one, name)),
            share,
            estimate(signal, ".2f"),
            estimate(distinct, ",.0f"),
            estimate(cost, ".1f"),
        ]

    def panel(one: str) -> Panel:
        labels = [label for label in results.labels if label.startswith(f"{one}:")]
        curves = {label: list(results.each(label, lambda record: record["success"]).values()) for label in labels}
        lines = [Series(label.split(": ")[1], EVERY * np.arange(1, len(y[0]) + 1), y) for label, y in curves.items()]
        return Panel(one, lines, "steps", "success", "lines")

    shown = [Test(one, estimate(won(one, DEFAULT), ".2f"), above=SHARE) for one in sets if SETS[one].shown > 0.5]
    rivals = [
        Test(f"{one}: minus {rival}", gap(final(one, DEFAULT), final(one, rival)), above=-MARGIN)
        for one in sets
        for rival in RIVALS
    ]
    claims = [
        Claim(f"Where text shows difficulty, {DEFAULT} wins {SHARE:.0%} of the oracle's gain", "our target", shown),
        Claim("On every set it is no worse than any rival", "our target", rivals),
    ]
    header = [
        "arm",
        "final success",
        "share of the oracle's gain",
        "groups with a signal",
        "distinct prompts",
        "processor ms a step",
    ]
    about = "The oracle draws by p(1 - p), and the greedy one by its fourth power. Only sec is told the families."
    figure = Figure("success", "Success over training", "The mean over all prompts.", list(map(panel, sets)))
    return Findings(claims, [Table("Samplers", about, header, list(map(row, results.labels)))], [figure])


STUDY = Study("Which sampler should choose a trainer's prompts?", arms, None, analyse, trial=trial)
