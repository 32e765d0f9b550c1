"""A study's report.html, its figures as files, and its verdicts as plain lines."""

from collections.abc import Container, Mapping
from html import escape

from magellax.experiments.pages.document import as_html, header
from magellax.experiments.pages.parts import Drawing, Page, Part, Section, Table
from magellax.experiments.studies.findings import MIN_SEEDS, Cell, Claim, Findings
from magellax.experiments.studies.folder import StudyState
from magellax.experiments.studies.plots import as_charts, as_svg
from magellax.experiments.studies.protocol import Arm
from magellax.experiments.sweep.tables import common_settings

_RULE = (
    "A claim is reproduced if every interval lies where it says, and not reproduced if any lies wholly elsewhere. "
    f"Otherwise, and with under {MIN_SEEDS} seeds, it is undecided. Differences are paired by seed. Rates have Korn "
    "and Graubard's interval, and the rest Student's t. Curves have a band wherever their seeds differ."
)


def draw_page(stored: StudyState, question: str, findings: Findings) -> tuple[Page, dict[str, str]]:
    """The page, and the text of each figure by its path in the study's folder."""
    files = {}
    about = f"{question} {stored.status} Figures are means over seeds, with 95% intervals."
    parts: list[Part] = [header("study", stored.study, about)]
    if findings.claims:
        parts.append(Section("Claims", _RULE, list(map(_claim, findings.claims))))
    for figure in findings.figures:
        if any(panel.series for panel in figure.panels):
            shown = figure._replace(panels=[panel for panel in figure.panels if panel.series])
            drawn = files[f"figures/{figure.name}.svg"] = as_svg(shown)
            parts.append(Section(figure.title, figure.about, [Drawing(drawn, as_charts(shown))]))
    for one in findings.tables:
        if one.rows:
            rows = [list(map(_cell, row)) for row in one.rows]
            parts.append(Section(one.title, one.about, [Table(one.header, rows)]))
    return Page(stored.study, [*parts, _arms(stored)]), files


def verdict_lines(findings: Findings) -> list[str]:
    return [f"{claim.verdict}: {claim.text}" for claim in findings.claims]


def arm_words(arm: Arm, common: Container[str] = ()) -> str:
    """A branch's parent and settings, or another arm's settings apart from those in `common`."""
    if arm.parent:
        return _words({"branch of": arm.parent, **arm.settings})
    return _words({name: value for name, value in arm.settings.items() if name not in common})


def _words(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in settings.items())


def _cell(cell: Cell) -> str:
    return f"{cell:,}" if isinstance(cell, int) else str(cell)


def _claim(claim: Claim) -> str:
    style = {"reproduced": " good", "not reproduced": " bad"}.get(claim.verdict, "")
    heading = f'<span class="badge wide{style}">{claim.verdict}</span>{escape(claim.text)}'
    rows = ([test.quantity, str(test.found), str(test.found.seeds), test.wanted, test.verdict] for test in claim.tests)
    tests = as_html([Table(["quantity", "ours", "seeds", "the claim needs", ""], list(rows))])
    summary = f"<summary>{heading}<small>{escape(claim.source)}</small></summary>"
    return f'<details class="episode" open>{summary}{tests}</details>'


def _arms(stored: StudyState) -> Section:
    common = common_settings([arm.settings for arm in stored.arms if arm.parent is None])
    rows = (
        [
            arm.label,
            f"{sum(stored.has(arm.label, seed) for seed in arm.seeds)} of {len(arm.seeds)}, from {arm.seeds[0]}",
            arm_words(arm, common),
        ]
        for arm in stored.arms
    )
    machines = ([", ".join(one["devices"]), _words(one["versions"])] for one in stored.machines)
    parts = Table(["arm", "seeds", "its own settings"], list(rows)), Table(["devices", "versions"], list(machines))
    return Section("Runs", f"In common: {_words(common)}.", parts)
