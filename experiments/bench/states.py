"""The Little-Zoo states on which both we and the PyTorch peer are timed."""

import json
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np

from magellax.envs import LittleZoo, Text, spell
from magellax.envs.little_zoo.objects import CARNIVORE, HERBIVORE, KIND, NAMES, PLANT
from magellax.envs.little_zoo.rules import GRASP
from magellax.experiments.bench.measure import run_peer


def sample_states(count: int) -> Text:
    """Sample states from all five categories. Every other episode follows an expert, if its goal can be reached."""
    env, generator = LittleZoo(), np.random.default_rng(0)
    goals = env.evaluation_goals(env.goal_space(), {"train": 2 * -(-count // 40)}, 0)["train"]
    reset, step, render, category = jax.jit(env.reset), jax.jit(env.step), jax.jit(env.render), env.category
    key, seen = jax.random.key(0), []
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


def peer_speed(benchmark: str, model: str, states: Text, *flags: str) -> float | None:
    """Run the benchmark on these states in transformers with PEFT, if they are installed."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "states.json")
        path.write_text(json.dumps([strings(Text(*state)) for state in zip(*states, strict=True)]), encoding="utf-8")
        return run_peer("torch_peer.py", benchmark, model, str(path), *flags)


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
    if verb == GRASP:
        return [f" Go to {_young(target)}", " Grasp"]
    chain = [*(next(thing for thing in scene if KIND[thing] == kind) for kind in range(KIND[target])), target]
    actions = [" Go to water"]
    for food, eater in pairwise(chain):
        actions += [" Grasp", f" Go to {_young(eater)}", f" Release {NAMES[food]}"]
    return actions


def _young(thing: int) -> str:
    return {PLANT: "{} seed", HERBIVORE: "baby {}", CARNIVORE: "baby {}"}.get(KIND[thing], "{}").format(NAMES[thing])
