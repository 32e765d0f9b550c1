"""A sweep's report.html, results.csv and best.toml."""

from collections.abc import Sequence
from pathlib import Path

from magellax.experiments.formatting import as_toml, counted
from magellax.experiments.pages.document import document, header
from magellax.experiments.pages.parts import PALETTE, Page, Part
from magellax.experiments.storage.folder import REPORT
from magellax.experiments.storage.metrics import Line
from magellax.experiments.suggestions import suggest
from magellax.experiments.sweep import charts, outcome, tables
from magellax.experiments.sweep.folder import BEST, RESULTS, SweepFolder
from magellax.experiments.sweep.results import as_csv, check_metrics, rows
from magellax.experiments.sweep.status import count_states, read_states
from magellax.experiments.sweep.tables import MAX_ROWS
from magellax.experiments.sweep.variants import Ranked, VariantRuns, by_variant, ranked


def write_sweep_report(folder: SweepFolder) -> Path:
    folder.write(REPORT, document(sweep_page(folder, None, folder.path.resolve())))
    return folder.path / REPORT


def sweep_page(folder: SweepFolder, baseline: str | None, place: Path) -> Page:
    """The page for the folder `place`. The sweep's other files are written too, if that is its own folder."""
    plan, store = folder.read_plan()
    runs = list(map(check_metrics, read_states(folder, plan, store)))
    variants = by_variant(runs)
    order, reference = ranked(variants, plan.rank_by), find_baseline(variants, baseline)
    best = outcome.best_of(order, plan)
    if place == folder.path.resolve():
        folder.write(RESULTS, as_csv(rows(plan.axes, runs)))
        if best is None:
            (folder.path / BEST).unlink(missing_ok=True)
        else:
            folder.write(BEST, as_toml(best.one.variant.settings))

    title = folder.path.resolve().name
    about = f"{counted(len(variants), 'variant')} and {counted(len(plan.seeds), 'seed')}: {count_states(runs)}."
    about += f" {RESULTS} has every evaluation."
    if plan.rounds_left:
        about += f" Halving has {counted(plan.rounds_left, 'round')} to go after this one; repeat the sweep's command."
    found = [*outcome.best_settings(best, plan, folder), *outcome.against_settings(order, plan)]
    parts = variant_sections(variants, order, reference, plan.axes, place, found)
    return Page(title, [header("sweep", title, about + cut_note(variants)), *parts])


def find_baseline(variants: Sequence[VariantRuns], label: str | None) -> VariantRuns:
    """The variant with this label, or by default the first that halving has not stopped."""
    labels = [one.variant.label for one in variants]
    if label is not None and label not in labels:
        raise ValueError(f"there is no variant {label!r}; {suggest(label, labels[:MAX_ROWS])}")
    return variants[labels.index(label)] if label else min(variants, key=lambda one: one.variant.stopped)


def cut_note(variants: Sequence[VariantRuns]) -> str:
    return f" The tables show the baseline and the best variants, {MAX_ROWS} in all." * (len(variants) > MAX_ROWS)


def variant_sections(
    variants: Sequence[VariantRuns],
    order: Sequence[Ranked],
    reference: VariantRuns,
    varied: Sequence[str],
    place: Path,
    first: Sequence[Part] = (),
) -> list[Part]:
    """What a sweep and a comparison both show, after the sections `first`. `varied` are the settings that differ."""

    def best(count: int) -> list[VariantRuns]:
        if len(variants) <= len(PALETTE):  # a few read best in the order that they were given
            return list(variants)
        return [reference, *(entry.one for entry in order if entry.one is not reference)][:count]

    listed, plotted = best(MAX_ROWS), best(len(PALETTE))
    names: Line = {name: None for one in listed for lines in one.lines.values() for line in lines for name in line}
    parts: list[Part] = [*tables.mixed(listed), *tables.unlike(listed), *first]
    if names:
        # A variant that halving stopped at another length has no result to compare.
        alike = [one for one in listed if _length(one) == _length(reference)]
        parts += [charts.success(plotted, names, len(variants)), tables.scores(listed, names)]
        parts += [tables.comparisons(alike, reference)] if len(alike) > 1 else []
        parts += [tables.mastery(listed, names), *charts.causes(plotted, names)]
    runs = [run for one in variants for run in one.runs]
    return [*parts, *tables.unfinished(runs), tables.settings(listed, varied, place)]


def _length(one: VariantRuns) -> int | None:
    return one.variant.value("episodes") if one.variant.stopped else None
