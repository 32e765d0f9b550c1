"""An agent's episodes as lines of text, which `magellax play` prints. A town's have its map and people's thoughts."""

import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from magellax.engine.evaluation import build_suite
from magellax.envs import Environment, GoalSpace
from magellax.experiments.config import make_config
from magellax.experiments.config.choices import environment
from magellax.experiments.formatting import counted
from magellax.experiments.run.assembly import load_weights, plan_run
from magellax.experiments.run.stored import Run, check_seed
from magellax.experiments.run.town import play_world
from magellax.experiments.scenarios import is_town
from magellax.experiments.storage.metrics import IMPOSSIBLE

_ZOMBIE, _DEAD = "!", "+"  # not letters, as any letter may mark a place
_MARKS = "123456789@"  # one per person; the tenth and later share the last
_VERBS = {"heard": "hears", "insight": "reflects", "score": "scores", "question": "asks", "answer": "answers"}


def watch(run: Run, goal: str | None, seed: int) -> Iterator[str]:
    """Tell a run's episode on `goal`, or one in each category. The people of a town share one."""
    if is_town(run.config.env):
        _check_goal(run.config.env, goal)
        yield from tell(run.follow(seed))
        return
    for episode in run.play([goal] if goal is not None else one_of_each(run.engine.env, run.state.goals, seed), seed):
        yield f"=== {episode['goal']}\n"
        yield from (f"{step['prompt']} {step['action']}\n" for step in episode["steps"])
        yield from (f"{step['closing']}\n" for step in episode["steps"] if "closing" in step)
        if episode["success"] is not None:
            yield f"{verdict(episode['success'], len(episode['steps']))}\n"


def watch_untrained(env: str | None, model: str, goal: str | None, seed: int) -> Iterator[str]:
    """Tell an episode of a town whose people are driven by a pretrained model as it comes."""
    if env is None or not is_town(env):
        raise ValueError(
            "--model finds the model of a run, or drives a town's agents; give the run's folder, or --env zombies"
        )
    _check_goal(env, goal)
    return tell(untrained_world(env, model, seed))


def seed_or_random(seed: int | None) -> int:
    check_seed(seed := secrets.randbits(32) if seed is None else seed)
    return seed


def one_of_each(env: Environment, goals: GoalSpace, seed: int) -> list[str]:
    """Sample one goal from each feasible category."""
    suite, generator = build_suite(env, goals, {"train": 256}), np.random.default_rng(seed)
    groups = [suite.rows[members] for name, members in suite.groups.items() if name != f"train/{IMPOSSIBLE}"]
    return [env.format_goal(generator.choice(rows)) for rows in groups]


def verdict(success: bool, steps: int) -> str:
    return f"{'Goal reached' if success else 'Goal not reached'} after {counted(steps, 'step')}."


def untrained_world(env: str, model: str, seed: int) -> dict[str, Any]:
    """Play one town episode with an untuned pretrained model that thinks in free text, and return its record."""
    settings = {"env": env, "model": model, "mind.thoughts": "free", "backbone.scoring": "mean-log-prob"}
    config = make_config("default", settings)
    engine = load_weights(plan_run(config, training=False).engine, config)
    network = jax.jit(lambda agent: agent.init_network(agent.critic_head, jax.random.key(0)))(engine.agent)
    return play_world(engine, network, network, seed)


def tell(world: Mapping[str, Any]) -> Iterator[str]:
    """Yield the map at each thinking step, and then what each person thinks and does until the next one."""
    frames, every = world["frames"], world["think_every"]
    yield f"Goal: {world['goal']}. Digits are people, {_ZOMBIE} a zombie, and {_DEAD} someone dead."
    yield "Places: " + ", ".join(f"{_letter(world, place)} {place['name']}" for place in world["places"])
    for step in range(0, len(frames) - 1, every):
        yield from ["", f"Step {step}", *_draw_map(world["map"], frames[step])]
        for who in range(len(frames[0]["people"])):
            stretch = [frame["people"][who] for frame in frames[step : step + every]]
            if stretch[0]["alive"]:
                thoughts = dict.fromkeys(
                    f"{verb}: {person[name]}" for person in stretch for name, verb in _VERBS.items() if name in person
                )
                actions = ", ".join(person["action"] for person in stretch if person["alive"])
                died = ["dies"] * (not frames[step + every]["people"][who]["alive"])
                yield f"{who + 1:>2}  " + " | ".join([*thoughts, actions, *died])
    people = frames[-1]["people"]
    place = f"The party was in the {world['haven']}" if world["hosted"] else f"The haven was the {world['haven']}"
    yield from ["", "The end", *_draw_map(world["map"], frames[-1])]
    yield f"{sum(person['success'] for person in people)} of {len(people)} reached the goal. {place}."


def _check_goal(town: str, goal: str | None) -> None:
    if goal is not None:
        environment(town).parse_goal(goal)


def _letter(world: Mapping[str, Any], place: Mapping[str, Any]) -> str:
    row, column = place["cell"]
    return world["map"][row][column]


def _draw_map(rows: list[str], frame: Mapping[str, Any]) -> list[str]:
    grid = [list(row) for row in rows]
    people = [(p["cell"], _MARKS[min(i, 9)] if p["alive"] else _DEAD) for i, p in enumerate(frame["people"])]
    marks = sorted([*people, *((cell, _ZOMBIE) for cell in frame["zombies"])], key=lambda mark: mark[1] != _DEAD)
    for (row, column), mark in marks:
        grid[row][column] = mark
    return ["".join(row) for row in grid]
