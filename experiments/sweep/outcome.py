"""What a sweep found: its best settings, how they did on fresh seeds, and its result against each setting."""

import math
import re
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np

from magellax.experiments.formatting import counted
from magellax.experiments.pages.parts import GREY, PALETTE, Chart, Fold, Legend, Row, Section, Series, Table
from magellax.experiments.statistics import format_interval, interval, iqm, paired, summary_of
from magellax.experiments.sweep.folder import BEST, BEST_OF_EACH, CONFIRMATION, ENVIRONMENT, MANIFEST, Plan, SweepFolder
from magellax.experiments.sweep.status import read_states
from magellax.experiments.sweep.variants import Ranked, by_variant, leaders, within

_WHEN = {"mean": "over training", "final": "at the end"}
_MAX_DOTS, _MAX_BARS, _MAX_NAMES, _MAX_TIED = 2000, 200, 60, 10
_LOG_RATIO = 8  # between the largest and smallest value of a setting, from which its axis is logarithmic


def best_of(order: Sequence[Ranked], plan: Plan) -> list[Ranked]:
    """The best of an environment, or all that tie for that. None unless it is finished, and had a rival."""
    found = len(order) > 1 and order[0].is_complete and not order[0].one.variant.stopped and not plan.rounds_left
    return leaders(order) if found else []


def tie_words(tied: Sequence[Ranked], plan: Plan) -> str:
    labels = "; ".join(entry.one.variant.label for entry in tied[:_MAX_TIED]) + "; ..." * (len(tied) > _MAX_TIED)
    value = iqm(list(tied[0].results.values()))
    return (
        f"{len(tied):,} variants tie for the highest {_result(tied[0], plan)}, at {value:.3f}: {labels}. "
        "More episodes or seeds, or another rank_by, may part them."
    )


def best_file(environment: str, number: int) -> str:
    """The name of the file with the best settings in a sweep's environment."""
    slug = re.sub("[^a-z0-9]+", "-", environment.lower())[-_MAX_NAMES:].strip("-")
    return f"{BEST_OF_EACH}/{number}-{slug}.toml" if environment else BEST


def best_settings(
    found: Sequence[Ranked], plan: Plan, folder: SweepFolder, environment: str, file: str
) -> list[Section]:
    """`found` is from `best_of`, and `file` has its settings."""
    if len(found) != 1:
        return [Section(within("No best settings", environment), tie_words(found, plan))] if found else []
    variant = (best := found[0]).one.variant
    about = (
        f"Of the finished variants, this has the highest {_result(best, plan)}: {summary_of(best.results)}. That is "
        f"too favourable, as the same seeds chose it. To train it, give {file} to magellax train --config."
    )
    values = [[name, str(variant.value(name))] for name in plan.axes if name == "preset" or name in variant.settings]
    confirmed = _confirmation(best, plan, SweepFolder(folder.path / CONFIRMATION))
    if not (confirmed or environment):
        about += " To try it on N fresh seeds, repeat the sweep's command with --confirm N."
    table = Table(["setting", "value"], [["variant", variant.label], *values])
    return [Section(within("Best settings", environment), about, [table, *confirmed])]


def against_settings(order: Sequence[Ranked], plan: Plan, environment: str) -> list[Section]:
    known = [entry for entry in order if entry.results]
    if len(known) < 2:
        return []
    shown = known[:: math.ceil(len(known) / _MAX_DOTS)]
    charts = [_against(name, shown, _result(known[0], plan)) for name in plan.axes if name not in ENVIRONMENT]
    about = "A dot is a variant's interquartile mean over its finished seeds, and a bar its 95% interval."
    about += f" These are {len(shown):,} of the variants, evenly spaced by rank." * (len(shown) < len(known))
    if any(entry.one.variant.stopped for entry in shown):
        about += " A variant that halving stopped has its result up to there, so compare dots of one colour."
    legend = [Legend(chart.series) for chart in charts[:1] if len(chart.series) > 1]
    return [Section(within("Result against each setting", environment), about, [*legend, Row(charts)])]


def _result(entry: Ranked, plan: Plan) -> str:
    return f"{entry.one.maximises} {_WHEN[plan.rank_by]}"


def _confirmation(best: Ranked, plan: Plan, folder: SweepFolder) -> list[Fold]:
    """The results on fresh seeds, unless they are of an earlier best or length, or the seeds are no longer fresh."""
    if not folder.has(MANIFEST):
        return []
    stored, store = folder.read_plan()
    tried, variant = stored.variants[-1], best.one.variant
    if (tried.name, tried.value("episodes")) != (variant.name, variant.value("episodes")) or {*stored.seeds} & {
        *plan.seeds
    }:
        return []
    entries = [Ranked(one, one.result(plan.rank_by)) for one in by_variant(read_states(folder, stored, store))]
    rows = [
        [one.variant.label, f"{len(results)} of {len(one.runs)}", summary_of(results), ""] for one, results in entries
    ]
    if len(entries) > 1 and (gain := paired(entries[-1].results, entries[0].results)):
        rows[-1][-1] = f"{format_interval(gain.difference, '+.3f')}, ahead on {gain.wins} of {gain.pairs}"
    table = Table(["settings", "finished", _result(best, plan), "minus the base, paired by seed"], rows)
    return [Fold(f"On {counted(len(stored.seeds), 'fresh seed')}", [table], open=True)]


def _against(name: str, entries: Sequence[Ranked], result: str) -> Chart:
    values = [entry.one.variant.value(name) for entry in entries]
    numeric = all(type(value) in (int, float) for value in values) and len(set(values)) > 1
    rows = [] if numeric else list(dict.fromkeys(map(str, values)))[:_MAX_NAMES]  # the best first

    groups: dict[int | None, list[tuple[Any, Ranked]]] = {}
    for value, entry in zip(values, entries, strict=True):
        variant = entry.one.variant
        if numeric or str(value) in rows:
            groups.setdefault(variant.value("episodes") if variant.stopped else None, []).append((value, entry))
    series = []
    for (stopped, members), color in zip(groups.items(), cycle([*PALETTE[:3], GREY])):
        results = [list(entry.results.values()) for _, entry in members]
        means = [float(iqm(own)) for own in results]
        points = [
            (value, mean) if numeric else (mean, rows.index(str(value)))
            for (value, _), mean in zip(members, means, strict=True)
        ]
        bounds = [tuple(np.array(interval(own)[1:]).tolist()) for own in results if len(entries) <= _MAX_BARS]
        label = "trained furthest" if stopped is None else f"stopped at {stopped:,} episodes"
        tips = [entry.one.variant.label for _, entry in members]
        series.append(Series(label, color, points, bounds=bounds, tips=tips))
    if len(series) == 1:
        series = [series[0]._replace(name=name)]
    if not numeric:
        return Chart(name, series, name, result, kind="dots", rows=rows)
    log = min(values) > 0 and max(values) >= _LOG_RATIO * min(values)
    return Chart(name, series, result, name, kind="dots", log_x=log)
