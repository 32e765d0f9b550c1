"""A town's run hook: introspection metrics, and one episode as plain data for replays."""

from typing import Any

import jax
import numpy as np

from magellax.engine import Engine, Network, TrainState
from magellax.engine.collectors import TownCollector
from magellax.engine.collectors.town.evaluation import mind_metrics
from magellax.engine.collectors.town.lives import Story
from magellax.engine.evaluation import play_goals
from magellax.envs import spell
from magellax.envs.town import Town
from magellax.envs.town.maps import NOWHERE
from magellax.envs.town.words import SCORES
from magellax.experiments.run.hooks import Evaluated, RunHook
from magellax.experiments.storage.metrics import Line

_THOUGHTS = {"insights": "insights", "changes": "changes of strategy", "calls": "model calls"}
_CHARTS = {
    "Success after each self-score": [f"mind/success_after_score/{score}" for score in range(1, SCORES + 1)],
    "Thoughts in a life": ["mind/insights", "mind/revisions", "mind/changes"],
}


class TownHook(RunHook):
    def metrics(self, evaluated: Evaluated) -> Line:
        return mind_metrics(evaluated.played)

    def details(self, evaluated: Evaluated) -> dict[str, Any]:
        return {"world": _frames(self.engine, evaluated.played.first), "charts": _CHARTS}

    @staticmethod
    def remark(summary: Line) -> str:
        return "a life has " + ", ".join(f"{summary[f'mind/{name}']:.1f} {words}" for name, words in _THOUGHTS.items())

    def play(self, state: TrainState, rows: np.ndarray, seed: int) -> list[dict[str, Any]]:
        raise ValueError("the people of a town play together; call follow instead")

    def follow(self, state: TrainState, seed: int) -> dict[str, Any]:
        return play_world(self.engine, state.policy, state.estimator.network, seed)


def play_world(engine: Engine, policy: Network, estimator: Network, seed: int) -> dict[str, Any]:
    """The map of one world, and each step's positions, actions and thoughts."""
    return _frames(engine, play_goals(engine, policy, np.zeros((1, 1), np.int32), np.uint32(seed), estimator).first)


def _frames(engine: Engine, story: Story) -> dict[str, Any]:
    """Return a frame of the state before each step, and of the last. A cell is [row, column] of `map`."""
    town = engine.env
    assert isinstance(town, Town) and isinstance(engine.collector, TownCollector)
    steps, cycles, end, success = jax.device_get(story)
    layout, every = town.layout, engine.collector.mind.think_every

    def cell(number: Any) -> list[int]:
        return list(divmod(int(number), len(layout.rows[0])))

    def words(ids: Any) -> str:
        ids, first = np.atleast_1d(ids), len(town.phrases)
        if (ids < first).all():
            return spell(town.phrases, ids).strip(" ,")
        return engine.agent.backbone.tokenizer.decode((ids[ids > 0] - first).tolist()).strip()  # type: ignore[attr-defined]

    def person(step: int, who: int) -> dict[str, Any]:
        if step == town.steps:
            return {"cell": cell(end.people[who]), "alive": bool(end.alive[who]), "success": bool(success[who])}
        status = {"cell": cell(steps.people[step, who]), "alive": bool(steps.alive[step, who])}
        if not status["alive"]:
            return status
        said: dict[str, Any] = {"heard": words(steps.heard[step, who])}
        if step % every == 0:
            thoughts = jax.tree.map(lambda x: x[step // every, who], cycles)
            said |= {"insight": words(thoughts.insight), "score": int(thoughts.score)}
            said |= {"question": words(thoughts.question), "answer": words(thoughts.answer)}
        said["action"] = words(town.words.actions[steps.action[step, who]])
        return status | {name: value for name, value in said.items() if value}

    frames = [
        {
            "people": [person(step, who) for who in range(town.people)],
            "zombies": [cell(at) for at in zombies if at != NOWHERE],
        }
        for step, zombies in enumerate([*steps.zombies, end.zombies])
    ]
    places = [{"name": name, "cell": cell(at)} for name, at in zip(layout.places, layout.centres, strict=True)]
    about = {"goal": town.goal, "hosted": town.hosted, "haven": layout.places[end.haven], "think_every": every}
    return about | {"map": list(layout.rows), "places": places, "frames": frames}
