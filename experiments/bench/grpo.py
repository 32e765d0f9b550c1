"""Times whole GRPO updates beside TRL's `GRPOTrainer`, with the same model, LoRA, prompts, lengths and cores."""

import dataclasses
import json
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from magellax.engine import Engine, TrainState, advance, init_state
from magellax.engine.evaluation import read_metrics
from magellax.engine.hosted import with_rewards
from magellax.experiments.bench.measure import PEER_LORA, Result, note, run_peer, seconds
from magellax.experiments.bench.training import with_random_weights
from magellax.experiments.config import RunConfig, make_config
from magellax.experiments.run.assembly import load_weights, plan_run

UPDATES = 2  # that are timed, after one that warms up. The best counts

QWEN3_06B = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}

_NAMES, _GOODS = ("Ada", "Ben", "Cleo", "Dev", "Elif", "Femi"), ("apples", "stamps", "tickets", "candles", "books")


class Sizes(NamedTuple):
    prompts: int
    group: int
    tokens: int


def checksum(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    """A reward that differs within every group, so that no group is left out of the gradient."""
    return [sum(tokens) % 97 / 97 for tokens in completion_ids]


def grpo_speed(name: str, model: str | dict[str, Any], sizes: Sizes) -> Iterator[Result]:
    """`model` is a name, or a config.json whose weights are drawn at random. Ours also trains the estimator."""
    with _problems() as path:
        flags = [f"--{flag}={size}" for flag, size in (sizes._asdict() | {"updates": UPDATES}).items()]
        if isinstance(model, str):
            ours = _our_speed(model, path, sizes, load_weights)
        else:
            model, flags = _offline_model(path.parent, model), [*flags, "--random-weights"]
            ours = _our_speed(model, path, sizes, lambda engine, _: with_random_weights(engine))
        yield Result(name, ours, "completions/s", run_peer("trl_peer.py", "time", model, str(path), *flags))


def short_speed(name: str, model: str, sizes: Sizes) -> Iterator[Result]:
    """Time completions whose mean length is a quarter of the limit. The peer is ours, when all reach the limit.

    At a high temperature all tokens are about as likely, so the share of them that stop a completion sets its length.
    """

    def load(length: int | None, engine: Engine, config: RunConfig) -> Engine:
        agent: Any = load_weights(engine, config).agent
        stops = tuple(range(0, agent.backbone.tokenizer.size, length)) if length else ()
        sampling = dataclasses.replace(agent.sampling, stops=stops, temperature=100.0)
        return engine.replace(agent=agent.replace(sampling=sampling))

    with _problems() as path:
        short, full = (_our_speed(model, path, sizes, partial(load, length)) for length in (sizes.tokens // 4, None))
    yield Result(name, short, "completions/s", full)


def _our_speed(model: str, path: Path, sizes: Sizes, load: Callable[[Engine, RunConfig], Engine]) -> float:
    settings = {"model": model, "goals": path, "reward": f"{__name__}:checksum", "curriculum": "uniform"}
    settings |= {"rollout.envs": sizes.prompts, "rollout.group_size": sizes.group, "learner.max_tokens": sizes.tokens}
    config = make_config("problems", settings | {"estimator.batch_size": sizes.prompts} | PEER_LORA)
    engine, (goals,) = plan_run(config)
    engine = load(engine, config)
    state = init_state(engine, goals, 0)

    def update() -> TrainState:
        nonlocal state
        state = advance(engine, with_rewards(engine, state), config.budget.length, 1)
        return state

    seconds(update)
    best = min(seconds(update) for _ in range(UPDATES))
    prompt, length = engine.agent.lexicon.lengths[2:-2].mean(), read_metrics(engine, state)[1]["length"]
    note(f"{sizes.prompts} prompts of {prompt:.0f} tokens, each with {sizes.group} completions of {length:.0f}")
    return sizes.prompts * sizes.group / best


@contextmanager
def _problems() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "problems.jsonl")
        rows = ({"prompt": [{"role": "user", "content": text}]} for text in _word_problems())
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        yield path


def _offline_model(folder: Path, config: dict[str, Any]) -> str:
    """Write a model with no weights. Its tokens are the problems' words, and then fillers up to its vocabulary."""
    cutter = tokenizers.pre_tokenizers.Whitespace()
    words = sorted({word for text in _word_problems() for word, _ in cutter.pre_tokenize_str(text)})
    words = ["<end>", "<unknown>", *words, *(f"filler{n}" for n in range(config["vocab_size"] - len(words) - 2))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unknown>")
    )
    tokenizer.pre_tokenizer = cutter
    tokenizer.save(str(folder / "tokenizer.json"))
    reading = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "pad_token": "<end>"}
    reading["chat_template"] = "{% for message in messages %}{{ message.content }}{% endfor %}"
    for name, content in (("config.json", config), ("tokenizer_config.json", reading)):
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    return str(folder)


def _word_problems() -> Iterator[str]:
    """Yield 64 problems that are about as long as GSM8K's."""
    draw = random.Random(0)
    for _ in range(64):
        (first, second), goods, numbers = draw.sample(_NAMES, 2), draw.choice(_GOODS), draw.sample(range(3, 99), 4)
        yield (
            f"{first} has {numbers[0]} boxes with {numbers[1]} {goods} in each. On Monday {first} gives {numbers[2]} "
            f"of the {goods} to {second}, and on Tuesday buys {numbers[3]} more at the market. How many {goods} does "
            f"{first} have at the end of Tuesday?"
        )
