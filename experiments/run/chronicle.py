"""One world of a town as plain data, for the report's replay and for `magellax play`."""

from typing import Any

import jax
import numpy as np

from magellax.engine import Engine
from magellax.engine.collectors.town.census import Census, summarize_census
from magellax.engine.collectors.town.lives import Story
from magellax.engine.episodes import Played
from magellax.engine.evaluation import Estimates, Suite, summarize
from magellax.envs import spell
from magellax.envs.town import Town
from magellax.envs.town.maps import NOWHERE
from magellax.experiments.storage.metrics import Line


def census_line(engine: Engine, suite: Suite, census: Census, estimates: Estimates) -> Line:
    """Success is the share of all the people of all the worlds."""
    assert isinstance(engine.env, Town)
    played = Played(census.successes / engine.env.people, np.zeros(0))  # type: ignore[arg-type]
    return summarize(suite, played, estimates) | summarize_census(census, engine.env.people)


def chronicle(engine: Engine, story: Story) -> dict[str, Any]:
    """A frame for each step, as things stood before it, and one for the end. A cell is [row, column] of `map`."""
    town = engine.env
    assert isinstance(town, Town) and engine.mind is not None
    steps, cycles, end, success = jax.device_get(story)
    layout, every = town.layout, engine.mind.think_every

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
        told = {"cell": cell(steps.people[step, who]), "alive": bool(steps.alive[step, who])}
        if not told["alive"]:
            return told
        said: dict[str, Any] = {"heard": words(steps.heard[step, who])}
        if step % every == 0:
            thoughts = jax.tree.map(lambda x: x[step // every, who], cycles)
            said |= {"insight": words(thoughts.insight), "score": int(thoughts.score)}
            said |= {"question": words(thoughts.question), "answer": words(thoughts.answer)}
        said["action"] = words(town.words.actions[steps.action[step, who]])
        return told | {name: value for name, value in said.items() if value}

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
