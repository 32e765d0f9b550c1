"""A sweep's report.html, results.csv and best.toml."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from magellax.experiments.formatting import as_toml, counted
from magellax.experiments.pages.document import document
from magellax.experiments.pages.parts import PALETTE, Page, Part, Section
from magellax.experiments.storage.budget import check_axis
from magellax.experiments.storage.folder import REPORT
from magellax.experiments.storage.metrics import Line
from magellax.experiments.suggestions import suggest
from magellax.experiments.sweep import charts, outcome, tables
from magellax.experiments.sweep.aggregates import over_environments
from magellax.experiments.sweep.folder import BEST, BEST_OF_EACH, RESULTS, RankBy, SweepFolder
from magellax.experiments.sweep.results import as_csv, check_metrics, rows
from magellax.experiments.sweep.sizes import over_sizes
from magellax.experiments.sweep.status import count_states, read_states
from magellax.experiments.sweep.tables import MAX_ROWS
from magellax.experiments.sweep.variants import Ranked, VariantRuns, by_variant, rankings


class View(NamedTuple):
    """What the user asks of a report."""

    against: str | None = None  # the metric on the x axis, if not each run's clock
    levels: Sequence[float] = ()  # of success, to fit FLOPs at


_USUAL = View()


def write_sweep_report(folder: SweepFolder) -> Path:
    folder.write(REPORT, document(sweep_page(folder, None, folder.path.resolve())))
    return folder.path / REPORT


def sweep_page(folder: SweepFolder, baseline: str | None, place: Path, view: View = _USUAL) -> Page:
    """The page for the folder `place`. The sweep's other files are written too, if that is its own folder."""
    plan, store = folder.read_plan()
    runs = list(map(check_metrics, read_states(folder, plan, store)))
    variants = by_variant(runs)
    orders, reference = rankings(variants, plan.rank_by), find_baseline(variants, baseline)
    found: list[Part] = []
    files: dict[str, str] = {}
    for number, (environment, order) in enumerate(orders.items(), 1):
        best, file = outcome.best_of(order, plan), outcome.best_file(environment, number)
        found += outcome.best_settings(best, plan, folder, environment, file)
        found += outcome.against_settings(order, plan, environment)
        if len(best) == 1:
            files[file] = as_toml(best[0].one.variant.settings)
    if place == folder.path.resolve():
        folder.write(RESULTS, as_csv(rows(plan.axes, runs)))
        _write_best(folder, files)

    about = f"{counted(len(variants), 'variant')} and {counted(len(plan.seeds), 'seed')}: {count_states(runs)}."
    about += f" {RESULTS} has every evaluation."
    if plan.rounds_left:
        about += f" Halving has {counted(plan.rounds_left, 'round')} to go after this one; repeat the sweep's command."
    parts = variant_sections(variants, orders, reference, plan.axes, place, view, found, plan.rank_by)
    return Page("sweep", folder.path.resolve().name, about, parts)


def _write_best(folder: SweepFolder, files: Mapping[str, str]) -> None:
    """Write the files of best settings, and delete those that no longer hold."""
    for name, text in files.items():
        folder.write(name, text)
    written = {folder.path / name for name in files}
    for path in {folder.path / BEST, *folder.path.glob(f"{BEST_OF_EACH}/[0-9]*-*.toml")} - written:
        path.unlink(missing_ok=True)


def find_baseline(variants: Sequence[VariantRuns], label: str | None) -> VariantRuns:
    """The variant with this label, or by default the first that halving has not stopped."""
    labels = [one.label for one in variants]
    if label is not None and label not in labels:
        raise ValueError(f"there is no variant {label!r}; {suggest(label, labels[:MAX_ROWS])}")
    return variants[labels.index(label)] if label else min(variants, key=lambda one: one.variant.stopped)


def variant_sections(
    variants: Sequence[VariantRuns],
    orders: Mapping[str, Sequence[Ranked]],
    reference: VariantRuns,
    varied: Sequence[str],
    place: Path,
    view: View,
    first: Sequence[Part] = (),
    rank_by: RankBy = "mean",
) -> list[Part]:
    """What a sweep and a comparison both show, after the sections `first`. `varied` are the settings that differ."""

    def best(count: int) -> list[VariantRuns]:
        if len(variants) <= len(PALETTE):  # a few read best in the order that they were given
            return list(variants)
        order = (entry.one for peers in zip_longest(*orders.values()) for entry in peers if entry)  # each one's in turn
        return [reference, *(one for one in order if one is not reference)][:count]

    listed, plotted = best(MAX_ROWS), best(len(PALETTE))
    names: Line = {name: None for one in listed for lines in one.lines.values() for line in lines for name in line}
    parts: list[Part] = [*tables.warnings(listed), *first]
    if len(listed) < len(variants):
        parts.append(Section("A selection", f"The tables show the baseline and the best variants, {MAX_ROWS} in all."))
    if names:
        check_axis(view.against, names)
        parts += over_environments(list(orders.values()), [reference, *listed], varied, rank_by)
        parts += [charts.success(plotted, names, len(variants), view.against), tables.scores(listed, names)]
        parts += over_sizes(listed, varied, view.levels)
        for environment, order in orders.items():
            peers = [one for one in listed if one.variant.environment == order[0].one.variant.environment]
            parts += _comparisons(peers, reference, varied, environment)
        parts += [tables.mastery(listed), *charts.causes(plotted, names, view.against)]
    runs = [run for one in variants for run in one.runs]
    return [*parts, *tables.unfinished(runs), tables.settings(listed, varied, place)]


def _comparisons(
    peers: Sequence[VariantRuns], reference: VariantRuns, varied: Sequence[str], environment: str
) -> list[Part]:
    """Pair an environment's variants with the baseline, or else with the one whose settings are nearest to it."""

    def distance(one: VariantRuns) -> tuple[bool, bool, int]:
        unlike = sum(one.variant.value(name) != reference.variant.value(name) for name in varied)
        return one is not reference, one.stopped_at != reference.stopped_at, unlike

    baseline = min(peers, key=distance, default=reference)
    # A variant that halving stopped at another length has no result to compare.
    alike = [one for one in peers if one.stopped_at == baseline.stopped_at]
    return [tables.comparisons(alike, baseline, environment)] if len(alike) > 1 else []
