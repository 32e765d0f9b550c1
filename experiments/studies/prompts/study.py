"""How much of an oracle's gain each sampler wins for a simulated policy, and at what cost."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from magellax.experiments.config.choices import curriculum_class
from magellax.experiments.goal_sampler import GoalSampler
from magellax.experiments.goal_sampler.chooser import weighted_draw
from magellax.experiments.goal_sampler.informative import Informative
from magellax.experiments.goal_sampler.sampler import CHOOSERS, DEFAULT
from magellax.experiments.pages.parts import Cell, Chart, Section, section
from magellax.experiments.statistics import Estimate, differences, estimate
from magellax.experiments.studies.findings import Claim, Results, Test, mean_curve
from magellax.experiments.studies.prompts.sets import SETS, Policy
from magellax.experiments.studies.records import Record, entry
from magellax.experiments.studies.study import Arm, Settings, Study

STEPS, PROMPTS, EVERY = 100, 32, 10
SHARE, MARGIN = 0.7, 0.005  # of the oracle's gain; and the loss in success that counts as none
RIVALS = [name for name in CHOOSERS if name != DEFAULT]

_BASELINES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "uniform": np.ones_like,
    "oracle": lambda p: p * (1 - p),
    "greedy oracle": lambda p: (p * (1 - p)) ** Informative.SETTINGS["power"].default,  # ours, if it knew every p
}
SAMPLERS = [*_BASELINES, *CHOOSERS]


def trial(settings: Settings, seed: int) -> Record:
    policy, name, generator = (
        Policy(SETS[settings["set"]], seed),
        settings["curriculum"],
        np.random.default_rng([seed, 1]),
    )
    numbers, sampler = {prompt: number for number, prompt in enumerate(policy.prompts)}, None
    if name not in _BASELINES:
        is_told = CHOOSERS[name].uses_groups if name in CHOOSERS else curriculum_class(name)().expert_knowledge
        groups = list(map(str, policy.family)) if is_told else None
        own = {key: value for key, value in settings.items() if key.startswith("curriculum.")}
        sampler = GoalSampler(policy.prompts, name, groups=groups, seed=seed, settings=own)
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


def final(record: Record) -> float:
    return record["success"][-1]


def share_won(results: Results, name: str) -> Estimate:
    """Of the oracle's gain over uniform draws, on one set."""
    ours, best = (differences(results.each(one, final), results.each("uniform", final)) for one in (name, "oracle"))
    return estimate({seed: ours[seed] / best[seed] for seed in ours.keys() & best if best[seed] > 0}, ".2f")


def analyse(results: Results) -> Iterator[Claim | Section]:
    sets = {one: own for one in SETS if (own := results.within(one)).labels}

    def row(label: str) -> dict[str, Cell]:
        one, name = label.split(": ")
        return {
            "arm": label,
            "final success": results.estimate(label, final),
            "share of the oracle's gain": share_won(sets[one], name),
            "groups with a signal": results.estimate(label, entry("signal"), ".2f"),
            "distinct prompts": results.estimate(label, entry("distinct"), ",.0f"),
            "processor ms a step": results.estimate(label, entry("ms"), ".1f"),
        }

    def chart(one: str, own: Results) -> Chart:
        steps = EVERY * np.arange(1, len(own.first()["success"]) + 1)
        return Chart(
            one,
            [mean_curve(name, steps, own.each(name, entry("success"))) for name in own.settings],
            "success",
            "steps",
        )

    shown = [Test(one, share_won(sets[one], DEFAULT), above=SHARE) for one in sets if SETS[one].shown > 0.5]
    rivals = [sets[one].ahead(DEFAULT, rival, final, one, -MARGIN) for one in sets for rival in RIVALS]
    yield Claim(f"Where text shows difficulty, {DEFAULT} wins {SHARE:.0%} of the oracle's gain", "our target", shown)
    yield Claim("On every set it is no worse than any rival", "our target", rivals)
    about = "The oracle draws by p(1 - p), and the greedy one by its fourth power. Only sec is told the families."
    yield section("Samplers", about, map(row, results.labels), map(chart, sets, sets.values()))


STUDY = Study(
    "Which sampler should choose a trainer's prompts?",
    {"steps": STEPS},
    [Arm(f"{one}: {name}", {"set": one, "curriculum": name}, range(10)) for one in SETS for name in SAMPLERS],
    None,
    analyse,
    quick={"steps": EVERY},
    quick_arms=[f"repeated: {name}" for name in SAMPLERS],
    trial=trial,
    rival="uniform",
)
