"""The host's part in evaluating written answers: judging them, and showing them as text."""

from typing import Any

import numpy as np

from magellax.engine import Engine
from magellax.engine.collectors import HostScored
from magellax.engine.collectors.writing import Written
from magellax.engine.completions import WritingAgent
from magellax.envs import RewardError
from magellax.experiments.run.diagnostics import EpisodicHook
from magellax.experiments.run.hooks import Evaluated
from magellax.experiments.run.suites import Selection, narrowed

_CHARTS = {
    "Mean reward": ["reward"],
    "Groups with no signal, and completions cut off": ["no_signal", "cut_off"],
    "Tokens in a completion": ["length"],
}


class WritingHook(EpisodicHook):
    @staticmethod
    def programs(engine: Engine, rows: Any) -> dict[str, Any]:
        return {}

    def metrics(self, evaluated: Evaluated) -> dict[str, Any]:
        reward, splits = evaluated.played.reward[evaluated.selection.episodes], evaluated.selection.splits
        return super().metrics(evaluated) | {f"reward/{name}": reward[rows].mean() for name, rows in splits.items()}

    def details(self, evaluated: Evaluated) -> dict[str, Any]:
        has_kl = getattr(self.engine.learner, "kl_weight", None) is not None
        return super().details(evaluated) | {"charts": _CHARTS | ({"KL from the start": ["kl"]} if has_kl else {})}

    def transcripts(self, evaluated: Evaluated, chosen: np.ndarray) -> list[dict[str, Any]]:
        episodes, suite, *_ = evaluated.selection
        return answers(self.engine, suite.rows[chosen], Written(*(x[episodes[chosen]] for x in evaluated.played)))


def answers(engine: Engine, rows: np.ndarray, played: Written) -> list[dict[str, Any]]:
    """Each completion as an episode of one step. Its success is None if it has no reward."""
    assert isinstance(engine.agent, WritingAgent)
    return [
        {
            "goal": (goal := engine.env.format_goal(row)),
            "success": None if np.isnan(reward) else bool(success),
            "steps": [{"prompt": f"{goal}\n", "candidates": [], "action": engine.agent.text_of(tokens)}],
        }
        for row, success, reward, tokens in zip(rows, *played, strict=True)
    ]


def judged(engine: Engine, rows: np.ndarray, played: Any, selection: Selection) -> tuple[Any, Selection]:
    """Score an evaluation on the host, if its collector needs that. An episode with no reward does not count."""
    if not isinstance(engine.collector, HostScored):
        return played, selection
    played, scored = engine.collector.judge(engine.env, engine.agent, rows, played)
    kept = narrowed(selection, scored[selection.episodes])
    if "train" not in kept.splits:
        raise RewardError("the reward function returned None for every training problem of an evaluation")
    return played, kept
