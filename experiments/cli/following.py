"""`magellax play` for a town: one episode as text, with the map and each person's thoughts."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax

from magellax.experiments.config import make_config
from magellax.experiments.run.assembly import load_weights, plan_run
from magellax.experiments.run.town import play_world

_ZOMBIE, _DEAD = "!", "+"  # not letters, as any letter may mark a place
_MARKS = "123456789@"  # one per person; the tenth and later share the last
_VERBS = {"heard": "hears", "insight": "reflects", "score": "scores", "question": "asks", "answer": "answers"}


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
