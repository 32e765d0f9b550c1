"""The Little-Zoo states on which both we and the PyTorch peer are timed."""

from itertools import pairwise
from typing import Any

import jax
import numpy as np

from magellax.envs import LittleZoo, Text, spell
from magellax.envs.little_zoo.objects import CARNIVORE, HERBIVORE, KIND, NAMES, PLANT
from magellax.envs.little_zoo.rules import GRASP


def sample_states(count: int, seed: int = 0) -> Text:
    """Sample states from all five categories. Every other episode follows an expert, if its goal can be reached."""
    env, generator = LittleZoo(), np.random.default_rng(seed)
    goals = env.evaluation_goals(env.goal_space(), {"train": 2 * -(-count // 40)}, seed)["train"]
    reset, step, render, category = jax.jit(env.reset), jax.jit(env.step), jax.jit(env.render), env.category
    key, seen = jax.random.key(seed), []
    for number, goal in enumerate(goals):
        script = _solution(goal) if number % 2 and env.categories[category(goal)] != "impossible" else []
        state, done = reset(goal, key), False
        while not done:
            seen.append(jax.device_get(render(state)))
            offered = strings(seen[-1])["candidates"]
            action = offered.index(script.pop(0)) if script else generator.integers(len(offered))
            state, outcome = step(state, np.int32(action), key)
            done = bool(outcome.done)
    return jax.tree.map(lambda *rows: np.stack(rows), *(seen[i] for i in generator.permutation(len(seen))[:count]))


def strings(state: Text) -> dict[str, Any]:
    """Convert one state to the strings that the peer reads."""
    phrases = LittleZoo().phrases
    return {
        "prompt": spell(phrases, state.prompt),
        "candidates": [spell(phrases, row) for row in state.candidates[state.offered]],
    }


def _solution(goal: np.ndarray) -> list[str]:
    """Return a shortest solution: fetch the target, or carry each link of the food chain to the next."""
    verb, target, *scene = goal

    def young(thing: int) -> str:
        return {PLANT: "{} seed", HERBIVORE: "baby {}", CARNIVORE: "baby {}"}.get(KIND[thing], "{}").format(
            NAMES[thing]
        )

    if verb == GRASP:
        return [f" Go to {young(target)}", " Grasp"]
    chain = [*(next(thing for thing in scene if KIND[thing] == kind) for kind in range(KIND[target])), target]
    actions = [" Go to water"]
    for food, eater in pairwise(chain):
        actions += [" Grasp", f" Go to {young(eater)}", f" Release {NAMES[food]}"]
    return actions
