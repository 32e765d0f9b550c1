"""A run's sample episodes: those of its latest evaluation, and those from earlier in training."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from magellax.experiments.formatting import counted
from magellax.experiments.pages.parts import Fold, Section

_ENDS = 4  # steps shown at each end of a long episode from earlier in training


def transcripts(latest: Mapping[str, Any], earlier: Sequence[Mapping[str, Any]]) -> Section:
    def fold(evaluation: Mapping[str, Any]) -> Fold:
        title = f"After {evaluation['episodes']:,} episodes" if evaluation["episodes"] else "Before training"
        whole = evaluation is latest
        return Fold(title, [_episode(one, whole=whole) for one in evaluation["transcripts"]], open=whole)

    about = "The first success and the first failure of each category, in evaluations on training goals."
    return Section("Sample episodes", about, [fold(one) for one in (*earlier, latest)])


def _episode(episode: Mapping[str, Any], *, whole: bool) -> str:
    badge = '<span class="badge good">reached</span>' if episode["success"] else '<span class="badge">failed</span>'
    count = len(episode["steps"])
    shown = [number for number in range(count) if whole or not _ENDS <= number < count - _ENDS]
    aside = f"{episode['category']}, {counted(count, 'step')}" + f", {len(shown)} shown" * (len(shown) < count)
    heading = f"<summary>{badge}{escape(episode['goal'])}<small>{escape(aside)}</small></summary>"
    steps = "".join(_step(number + 1, episode["steps"][number]) for number in shown)
    return f'<details class="episode">{heading}<ol>{steps}</ol></details>'


def _step(number: int, step: Mapping[str, Any]) -> str:
    text = f"<pre>{escape(step['prompt'])} <b>{escape(step['action'])}</b></pre>"
    return f'<li value="{number}">{text}<small>{escape(" · ".join(step["candidates"]))}</small></li>'
