"""The report sections for a town: introspection metrics, and a replay of one episode."""

import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

from magellax.experiments.pages.parts import Row, Section
from magellax.experiments.pages.sections import History
from magellax.experiments.storage.metrics import names_under


def thinking(history: History) -> list[Section]:
    if "mind/calls" not in history.names:
        return []
    chart, figures = history.metrics_chart, []
    if scores := sorted(names_under(history.names, "mind/success_after_score/")):
        after = {score: f"mind/success_after_score/{score}" for score in scores}
        figures.append(chart("Success after each self-score", after, "success", "how those lives ended"))
    counts = {name: f"mind/{name}" for name in ("insights", "revisions", "changes")}
    figures.append(chart("Thoughts in a life", counts, "count", "a change is a revision to another strategy"))
    return [Section("Lives", "The sampled policy, in the same worlds at every evaluation.", [Row(figures)])]


def replay(world: Mapping[str, Any]) -> Section:
    data = json.dumps(world, separators=(",", ":")).replace("<", "\\u003c")  # so that no text can close the script
    script = resources.files(__package__).joinpath("replay.js").read_text(encoding="utf-8")
    controls = (
        '<p class="controls"><button data-move="-1">Back</button><button data-play>Play</button>'
        '<button data-move="1">Next</button><input type="range" value="0" aria-label="Step"><output></output></p>'
    )
    stage = '<div class="stage"><svg role="img" aria-label="The map"></svg><ol></ol></div>'
    about = "The first world of the latest evaluation. Circles are people and squares zombies. The haven is green."
    parts = f'<div id="replay">{controls}{stage}</div><noscript>The replay needs JavaScript.</noscript>'
    scripts = f'<script type="application/json" id="world">{data}</script><script>{script}</script>'
    return Section("Replay", about, [parts, scripts])
