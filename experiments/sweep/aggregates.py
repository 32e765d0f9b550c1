"""A sweep or a comparison over its environments: each is a task, and a method is what variants share across them."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence

from magellax.experiments.formatting import counted
from magellax.experiments.pages.aggregates import Scores, aggregate_sections
from magellax.experiments.pages.parts import Section
from magellax.experiments.statistics import BySeed
from magellax.experiments.sweep.folder import ENVIRONMENT, RankBy, Variant
from magellax.experiments.sweep.variants import Ranked, VariantRuns

_NAMED = ("env", "curriculum", "learner", "model", "preset")  # their values need no setting's name
_MODULE = re.compile(r"[\w.]+:(?=\w)")


def over_environments(
    orders: Sequence[Sequence[Ranked]], shown: Sequence[VariantRuns], varied: Sequence[str], rank_by: RankBy
) -> list[Section]:
    """Aggregates for the methods of the variants `shown`. The first of those is the reference."""
    if len(orders) < 2:
        return []
    entries = [entry for order in orders for entry in order]
    variants = [entry.one.variant for entry in entries]
    task_names = _distinguishing(variants, ENVIRONMENT, [None] * len(variants))
    method_names = _method_settings(variants, varied)
    tasks, methods = _labels(variants, task_names), _labels(variants, method_names)

    repeats = Counter(zip(methods, tasks, strict=True))
    found: dict[tuple[str, str], BySeed] = {}
    method_of: dict[int, str] = {}  # by identity, as a comparison's variants may share a name or a label
    for (one, results), method, task in zip(entries, methods, tasks, strict=True):
        method_of[id(one)] = one.label if repeats[method, task] > 1 else method  # no setting tells repeats apart
        found[method_of[id(one)], task] = {} if one.stopped_at else results
    chosen = [method_of[id(one)] for one in shown]
    scores: Scores = {
        method: {task: found.get((method, task), {}) for task in dict.fromkeys(tasks)} for method in chosen
    }

    measure = "success " + ("at the end" if rank_by == "final" else "over training")
    about = f"Each environment is a task. A method is the variants that agree in {', '.join(method_names)}."
    if any(order[0].one.maximises == "reward" for order in orders):
        scores, measure = _rescaled(scores), measure.replace("success", "rescaled result")
        about += " Rewards have no common scale, so each task's results are rescaled: 0 is its worst run, 1 its best."
    if stopped := sum(variant.stopped for variant in variants):
        about += f" Left out, as halving stopped them early: {counted(stopped, 'variant')}."
    if unfinished := sum(len(one.runs) - len(results) for one, results in entries if not one.stopped_at):
        about += f" Left out, as unfinished or failed: {counted(unfinished, 'run')}. That flatters a method that fails."
    sections = aggregate_sections(scores, measure, chosen[0])
    return [Section("Across environments", about), *sections] if sections else []


def _method_settings(variants: Sequence[Variant], varied: Sequence[str]) -> list[str]:
    """The settings that tell an environment's variants apart. One that only follows the environment is the task's."""
    names = sorted(varied, key=lambda name: (name != "curriculum", name == "episodes"))  # halving changes episodes
    found = _distinguishing(variants, names, [variant.environment for variant in variants])
    return list(dict.fromkeys(["curriculum"] * ("curriculum" in varied or not found) + found))


def _distinguishing(variants: Sequence[Variant], names: Sequence[str], groups: Sequence[Hashable]) -> list[str]:
    """Those of `names` that split the variants' groups further than the names before them."""
    found = []
    for name in names:
        finer = [(group, repr(variant.value(name))) for group, variant in zip(groups, variants, strict=True)]
        found += [name] * (len(set(finer)) > len(set(groups)))
        groups = finer
    return found


def _labels(variants: Sequence[Variant], names: Sequence[str]) -> list[str]:
    """Each variant's values of these settings. A class goes without its module, unless another has the same name."""

    def column(name: str) -> list[str]:
        if name not in _NAMED:
            return [f"{name}={variant.value(name)}" * (name in variant.settings) for variant in variants]
        values = [str(variant.value(name)) for variant in variants]
        counts = Counter(_MODULE.sub("", value) for value in set(values))
        return [short if counts[short := _MODULE.sub("", value)] == 1 else value for value in values]

    return [", ".join(filter(None, parts)) or "base" for parts in zip(*map(column, names), strict=True)]


def _rescaled(scores: Scores) -> Scores:
    def on_task(task: str, own: BySeed) -> BySeed:
        every = [x for other in scores.values() for x in other[task].values()]
        low, high = min(every, default=0), max(every, default=0)
        return {seed: (x - low) / (high - low) if high > low else 0.5 for seed, x in own.items()}

    return {method: {task: on_task(task, own[task]) for task in own} for method, own in scores.items()}
