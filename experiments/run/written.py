"""The run hook of written answers: their rewards, and the answers as text."""

from typing import Any

import jax
import numpy as np

from magellax.engine import TrainState
from magellax.engine.collectors.writing import Written
from magellax.engine.completions import WritingAgent
from magellax.engine.evaluation import play_goals
from magellax.engine.hosted import judge
from magellax.experiments.run.diagnostics import EpisodicHook
from magellax.experiments.run.hooks import Evaluated

_CHARTS = {
    "Mean reward": ["reward"],
    "Groups with no signal, and completions cut off": ["no_signal", "cut_off"],
    "Tokens in a completion": ["length"],
}


class WritingHook(EpisodicHook):
    plays_any_text = True

    def metrics(self, evaluated: Evaluated) -> dict[str, Any]:
        reward, splits = evaluated.played.reward[evaluated.selection.episodes], evaluated.selection.splits
        return super().metrics(evaluated) | {f"reward/{name}": reward[rows].mean() for name, rows in splits.items()}

    def details(self, evaluated: Evaluated) -> dict[str, Any]:
        has_kl = getattr(self.engine.learner, "kl_weight", None) is not None
        return super().details(evaluated) | {"charts": _CHARTS | ({"KL from the start": ["kl"]} if has_kl else {})}

    def transcripts(self, evaluated: Evaluated, chosen: np.ndarray) -> list[dict[str, Any]]:
        suite = evaluated.selection
        return self._answers(suite.rows[chosen], Written(*(x[suite.episodes[chosen]] for x in evaluated.played)))

    def play(self, state: TrainState, rows: np.ndarray, seed: int) -> list[dict[str, Any]]:
        played = jax.device_get(play_goals(self.engine, state.policy, rows, np.uint32(seed)))
        return self._answers(rows, judge(self.engine, rows, played)[0])

    def _answers(self, rows: np.ndarray, played: Written) -> list[dict[str, Any]]:
        """Each completion as an episode of one step. Its success is None if it has no reward."""
        env, agent = self.engine.env, self.engine.agent
        assert isinstance(agent, WritingAgent)
        return [
            {
                "goal": (goal := env.format_goal(row)),
                "success": None if np.isnan(reward) else bool(success),
                "steps": [{"prompt": f"{goal}\n", "candidates": [], "action": agent.text_of(tokens)}],
            }
            for row, success, reward, tokens in zip(rows, *played, strict=True)
        ]
