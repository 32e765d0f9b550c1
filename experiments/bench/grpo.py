"""Times whole GRPO updates beside TRL's `GRPOTrainer`, with the same model, LoRA, prompts, lengths and cores."""

import json
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from magellax.engine import advance, init_state
from magellax.engine.evaluation import read_metrics
from magellax.engine.hosted import with_rewards
from magellax.experiments.bench.measure import Result, note, peer_or_none, seconds
from magellax.experiments.bench.peers import run_peer
from magellax.experiments.config import make_config
from magellax.experiments.run.assembly import load_weights, plan_run

PROMPTS, GROUP, TOKENS, UPDATES = 8, 8, 32, 2

_NAMES, _GOODS = ("Ada", "Ben", "Cleo", "Dev", "Elif", "Femi"), ("apples", "stamps", "tickets", "candles", "books")


def checksum(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    """A reward that differs within every group, so that no group is left out of the gradient."""
    return [sum(tokens) % 97 / 97 for tokens in completion_ids]


def grpo_speed(name: str, model: str) -> list[Result]:
    """Each side warms up on one update, and keeps its best of `UPDATES`. Ours also trains the competence estimator."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "problems.jsonl")
        rows = ({"prompt": [{"role": "user", "content": text}]} for text in _word_problems(64))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        ours = _completions_a_second(model, path)
        sizes = {"prompts": PROMPTS, "group": GROUP, "tokens": TOKENS, "updates": UPDATES}
        flags = [f"--{flag}={size}" for flag, size in sizes.items()]
        peer = peer_or_none(lambda: run_peer("trl_peer.py", "time", model, str(path), *flags))
    return [Result(name, ours, "completions/s", peer)]


def _completions_a_second(model: str, path: Path) -> float:
    settings = {"model": model, "goals": path, "reward": f"{__name__}:checksum", "sampler": "uniform"}
    settings |= {"rollout.envs": PROMPTS, "rollout.steps": GROUP, "learner.max_tokens": TOKENS}
    config = make_config("problems", settings | {"estimator.batch_size": PROMPTS})
    plan = plan_run(config)
    engine = load_weights(plan.engine, config)
    states = [init_state(engine, plan.goals[0], 0)]

    def update() -> Any:
        states.append(advance(engine, with_rewards(engine, states.pop()), config.episodes, 1))
        return states

    best = min([seconds(update) for _ in range(1 + UPDATES)][1:])
    prompt, completion = engine.agent.lexicon.lengths[2:-2].mean(), read_metrics(engine, states[0])[1]["length"]
    note(f"{PROMPTS} prompts of {prompt:.0f} tokens, each with {GROUP} completions of {completion:.0f}, on average")
    return PROMPTS * GROUP / best


def _word_problems(count: int) -> list[str]:
    """About as long as GSM8K's."""
    draw = random.Random(0)

    def problem() -> str:
        (first, second), goods, numbers = draw.sample(_NAMES, 2), draw.choice(_GOODS), draw.sample(range(3, 99), 4)
        return (
            f"{first} has {numbers[0]} boxes with {numbers[1]} {goods} in each. On Monday {first} gives {numbers[2]} "
            f"of the {goods} to {second}, and on Tuesday buys {numbers[3]} more at the market. How many {goods} does "
            f"{first} have at the end of Tuesday?"
        )

    return [problem() for _ in range(count)]
