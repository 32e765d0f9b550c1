"""Times whole updates on a game of many turns, beside a loop of transformers and PEFT that plays the same."""

import json
from collections.abc import Iterator

from magellax.engine import TrainState, advance, init_state
from magellax.engine.collectors.acting import preamble
from magellax.engine.evaluation import read_metrics
from magellax.envs import GoalList
from magellax.envs.goals import rows_of
from magellax.experiments.bench.measure import PEER_LORA, Result, note, run_peer, seconds
from magellax.experiments.config import make_config
from magellax.experiments.run.assembly import load_weights, plan_run

UPDATES = 2  # that are timed together, after one that warms up
_MAPS = 16  # few, so that both sides play much the same ones


def turns_speed(name: str, model: str, goals: int, group: int) -> Iterator[Result]:
    """Both sides limit decoding to the four moves, and skip groups with no signal. Ours also trains the estimator."""
    settings = {"model": model, "curriculum": "uniform", "rollout.envs": goals, "rollout.group_size": group}
    config = make_config("games", settings | {"env": "random-lake", "estimator.batch_size": goals} | PEER_LORA)
    engine, (all_maps,) = plan_run(config)
    engine, maps = load_weights(engine, config), rows_of(all_maps)[:_MAPS]
    state = init_state(engine, GoalList.of(maps), 0)

    def update(count: int) -> TrainState:
        nonlocal state
        state = advance(engine, state, config.budget.length, count)
        return state

    seconds(update, 1)
    speed = UPDATES * goals * group / seconds(update, UPDATES)
    note(f"{goals} maps, each with {group} episodes of {read_metrics(engine, state)[1]['turns']:.1f} turns")
    game = {"maps": list(map(engine.env.format_goal, maps)), "preamble": preamble(engine.env, engine.rollout)}
    sizes = f"--goals={goals}", f"--group={group}", f"--turns={engine.env.max_steps}", f"--updates={UPDATES}"
    yield Result(name, speed, "episodes/s", run_peer("turns_peer.py", model, json.dumps(game), *sizes))
