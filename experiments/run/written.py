"""The run hook of written episodes: their rewards, and the answers and conversations as text."""

from typing import Any, cast

import jax
import numpy as np

from magellax.engine import TrainState
from magellax.engine.collectors.acting import INVALID, preamble
from magellax.engine.collectors.games import TOO_LONG
from magellax.engine.collectors.writing import Written
from magellax.engine.completions import writer
from magellax.engine.conversation import CUE, Dialogue
from magellax.engine.evaluation import play_goals
from magellax.engine.hosted import judge
from magellax.engine.script import Script
from magellax.engine.tallies import KINDS, Sample
from magellax.envs import spell
from magellax.experiments.run.diagnostics import EpisodicHook
from magellax.experiments.run.hooks import Evaluated
from magellax.experiments.storage.folder import warn
from magellax.models import PAD

_CHARTS = {
    "Mean reward": ["reward"],
    "Groups with no signal, and completions cut off": ["no_signal", "cut_off"],
    "Tokens written in an episode": ["length"],
}


class WritingHook(EpisodicHook):
    plays_any_text = True
    _warned: frozenset[str] = frozenset()

    def metrics(self, evaluated: Evaluated) -> dict[str, Any]:
        played, suite = evaluated.played, evaluated.selection
        columns = {"reward": played.reward}
        if played.dialogue:
            columns |= {name: flags.sum(axis=1) for name, flags in played.dialogue.events.items()}
            self._warn_of_lost_text(played.dialogue)
        cut = writer(self.engine.agent).cut_off(np.asarray(played.tokens))[suite.episodes]
        groups = {} if self.engine.rollout.constrained else suite.groups
        return (
            super().metrics(evaluated)
            | {f"cut_off/{name}": cut[rows].mean() for name, rows in groups.items()}
            | {
                f"{name}/{split}": column[suite.episodes[rows]].mean()
                for name, column in columns.items()
                for split, rows in suite.splits.items()
            }
        )

    def details(self, evaluated: Evaluated) -> dict[str, Any]:
        has_kl, dialogue = getattr(self.engine.learner, "kl_weight", None) is not None, evaluated.played.dialogue
        charts = _CHARTS | ({"KL from the start": ["kl"]} if has_kl else {})
        charts |= {"Turns and mishaps in an episode": ["turns", *dialogue.events]} if dialogue else {}
        return super().details(evaluated) | {"charts": charts}

    def transcripts(self, evaluated: Evaluated, chosen: np.ndarray) -> list[dict[str, Any]]:
        suite = evaluated.selection
        return self._episodes(suite.rows[chosen], jax.tree.map(lambda x: x[suite.episodes[chosen]], evaluated.played))

    def rollouts(self, sample: Sample) -> dict[str, list[dict[str, Any]]]:
        def of_kind(number: int) -> list[dict[str, Any]]:
            rows, played = jax.tree.map(lambda x: np.asarray(x)[number][sample.lot[number] > 0], sample.episodes)
            episodes = zip(self._episodes(rows, played), played.reward.tolist(), strict=True)
            return [episode | {"reward": reward} for episode, reward in episodes]

        return {kind: found for number, kind in enumerate(KINDS) if (found := of_kind(number))}

    def play(self, state: TrainState, rows: np.ndarray, seed: int) -> list[dict[str, Any]]:
        played = jax.device_get(play_goals(self.engine, state.policy, rows, np.uint32(seed)))
        return self._episodes(rows, judge(self.engine, rows, played)[0])

    def _episodes(self, rows: np.ndarray, played: Written) -> list[dict[str, Any]]:
        """An answer is an episode of one step. Its success is None if it has no reward."""

        def episode(number: int) -> dict[str, Any]:
            success, reward, tokens, dialogue = jax.tree.map(lambda x: x[number], played)
            goal, agent = self.engine.env.format_goal(rows[number]), writer(self.engine.agent)
            steps = self._turns(tokens, dialogue) if dialogue else [_step(f"{goal}\n", agent.text_of(tokens))]
            return {"goal": goal, "success": None if np.isnan(reward) else bool(success), "steps": steps}

        return list(map(episode, range(len(rows))))

    def _turns(self, tokens: np.ndarray, dialogue: Any) -> list[dict[str, Any]]:
        agent, phrases, steps = writer(self.engine.agent), self.engine.env.phrases, []
        script = cast(Script, agent.script)
        replies = tokens.reshape(script.turns, -1)
        for turn, reply in enumerate(replies[replies[:, 0] != PAD]):
            thought, action = map(agent.text_of, np.split(reply, [script.thinking]))
            said = f"{thought}{CUE} {action.strip()}" if script.thought else action.strip()
            if dialogue.text:
                prompt, *candidates = (
                    spell(phrases, ids).strip() for ids in (dialogue.text.prompt[turn], *dialogue.text.candidates[turn])
                )
                said += "  (not an action)" * bool(dialogue.events[INVALID][turn])
            else:
                message, before = (
                    (dialogue.messages[turn - 1], script.frame.to_message)
                    if turn
                    else (dialogue.opening, script.frame.opening)
                )
                message = message[message != PAD]
                prompt, candidates = agent.text_of(message[len(before) : len(message) - len(script.frame.to_reply)]), []
            steps.append(_step(f"{prompt}\n", said, list(filter(None, candidates))))
            steps[-1]["reward"] = float(dialogue.reward[turn])
        if dialogue.closing is not None:
            steps[-1]["closing"] = (
                agent.text_of(dialogue.closing) + "  (too long)" * dialogue.events[TOO_LONG].any().item()
            )
        elif rules := preamble(self.engine.env, self.engine.rollout):
            steps[0]["prompt"] = rules + steps[0]["prompt"]
        return steps

    def _warn_of_lost_text(self, dialogue: Dialogue) -> None:
        unknown = getattr(self.engine.agent.backbone.tokenizer, "unknown", None)
        found = {
            "some episodes end early, as too_long; to fit them, start a run with a higher rollout.message_tokens or "
            "rollout.episode_tokens, or with a rollout.window": np.any(dialogue.events.get(TOO_LONG, False)),
            "the model's tokenizer turns some of the game's words into unknown tokens, so different observations may "
            "look alike to it; use a pretrained model": not dialogue.text and np.any(dialogue.messages == unknown),
        }
        for message in (message for message in found if found[message] and message not in self._warned):
            self._warned |= {message}
            warn(message)


def _step(prompt: str, action: str, candidates: list[str] | None = None) -> dict[str, Any]:
    return {"prompt": prompt, "candidates": candidates or [], "action": action}
