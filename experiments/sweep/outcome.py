"""What a sweep found: its best settings, how they did on fresh seeds, and its result against each setting."""

import math
from collections.abc import Sequence

from magellax.experiments.formatting import counted, slug
from magellax.experiments.pages.parts import Cell, Chart, Fold, Point, Row, Section, Series, Table, Tally, cell_text
from magellax.experiments.statistics import Estimate, differences, gap, iqm, rate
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
    labels = "; ".join(entry.one.label for entry in tied[:_MAX_TIED]) + "; ..." * (len(tied) > _MAX_TIED)
    value = iqm(list(tied[0].results.values()))
    return (
        f"{len(tied):,} variants tie for the highest {_result(tied[0], plan)}, at {value:.3f}: {labels}. "
        "A larger budget, more seeds or another rank_by may part them."
    )


def best_file(environment: str, number: int) -> str:
    """The name of the file with the best settings in a sweep's environment."""
    return f"{BEST_OF_EACH}/{number}-{slug(environment)[-_MAX_NAMES:].strip('-')}.toml" if environment else BEST


def best_settings(
    found: Sequence[Ranked], plan: Plan, folder: SweepFolder, environment: str, file: str
) -> list[Section]:
    """`found` is from `best_of`, and `file` has its settings."""
    if len(found) != 1:
        return [Section(within("No best settings", environment), tie_words(found, plan))] if found else []
    variant = (best := found[0]).one.variant
    result = cell_text(rate(best.results, statistic=iqm))
    about = (
        f"Of the finished variants, this has the highest {_result(best, plan)}: {result}. That is too favourable, as "
        f"the same seeds chose it. To train it, give {file} to magellax train --config."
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
    results = [_summary(entry, bar=len(shown) <= _MAX_BARS) for entry in shown]
    charts = [_against(name, shown, results, _result(known[0], plan)) for name in plan.axes if name not in ENVIRONMENT]
    about = "A dot is a variant's interquartile mean over its finished seeds, and a bar its 95% interval."
    about += f" These are {len(shown):,} of the variants, evenly spaced by rank." * (len(shown) < len(known))
    if any(entry.one.stopped_at for entry in shown):
        about += " A variant that halving stopped has its result up to there, so compare dots of one colour."
    return [Section(within("Result against each setting", environment), about, [Row(charts)])]


def _summary(entry: Ranked, *, bar: bool) -> Estimate:
    """The interquartile mean. Its interval is bootstrapped, which takes too long for thousands of variants."""
    return rate(entry.results, statistic=iqm) if bar else Estimate(float(iqm(list(entry.results.values()))))


def _result(entry: Ranked, plan: Plan) -> str:
    return f"{entry.one.maximises} {_WHEN[plan.rank_by]}"


def _confirmation(best: Ranked, plan: Plan, folder: SweepFolder) -> list[Fold]:
    """The results on fresh seeds, unless they are of an earlier best or length, or the seeds are no longer fresh."""
    if not folder.has(MANIFEST):
        return []
    stored, store = folder.read_plan()
    tried, variant = stored.variants[-1], best.one.variant
    is_current = (tried.name, tried.budget) == (variant.name, variant.budget)
    if not is_current or {*stored.seeds} & {*plan.seeds}:
        return []
    variants = by_variant(read_states(folder, stored, store))
    base = variants[0].result(plan.rank_by)
    rows: list[list[Cell]] = []
    for one in variants:
        results = one.result(plan.rank_by)
        ahead = [x > 0 for x in differences(results, base).values()]
        gain: list[Cell] = ["", ""] if one is variants[0] else [gap(results, base), Tally(sum(ahead), len(ahead))]
        rows.append([one.label, Tally(len(results), len(one.runs)), rate(results, statistic=iqm), *gain])
    header = ["settings", "finished", _result(best, plan), "minus the base, paired by seed", "seeds ahead"]
    return [Fold(f"On {counted(len(stored.seeds), 'fresh seed')}", [Table(header, rows)], open=True)]


def _against(name: str, entries: Sequence[Ranked], results: Sequence[Estimate], result: str) -> Chart:
    """A dot for each variant: against a numeric setting, or in a row for each value of any other."""
    values = [entry.one.variant.value(name) for entry in entries]
    numeric = all(type(value) in (int, float) for value in values) and len(set(values)) > 1
    rows = [] if numeric else list(dict.fromkeys(map(str, values)))[:_MAX_NAMES]  # the best first

    dots: dict[str, list[Point]] = {}
    for value, (one, _), (mean, low, high, *_) in zip(values, entries, results, strict=True):
        if numeric or str(value) in rows:
            x, y = (value, mean) if numeric else (mean, rows.index(str(value)))
            label = f"stopped at {one.variant.budget}" if one.stopped_at else "trained furthest"
            dots.setdefault(label, []).append(Point(x, y, low, high, one.label))
    series = [Series(label if len(dots) > 1 else name, points) for label, points in dots.items()]
    if not numeric:
        return Chart(name, series, name, result, kind="dots", rows=rows)
    log = min(values) > 0 and max(values) >= _LOG_RATIO * min(values)
    return Chart(name, series, result, name, kind="dots", log_x=log)
