"""Environment throughput under random actions, compared with XLand-MiniGrid."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp

from magellax.envs import Environment, GoalSpace, make_env, step_and_reset
from magellax.envs.town import Town
from magellax.experiments.bench.measure import Result, compiled, median_seconds, note, on_accelerator
from magellax.experiments.runtime import start_runtime
from magellax.models import Lexicon
from magellax.models.builtin import BuiltinSettings, load_builtin

WIDTH = 4096


def env_speed(name: str, spec: str) -> list[Result]:
    """Time steps that draw a goal, reset finished episodes, and tokenize all the text for the built-in model."""
    start_runtime()
    env = make_env(spec)

    def observe(lexicon: Lexicon, states: Any) -> tuple[jax.Array, ...]:
        text = jax.vmap(env.render)(states)
        return lexicon.prompt(text.prompt), lexicon.candidates(text.candidates), text.offered

    def start(goals: GoalSpace, lexicon: Lexicon, key: jax.Array) -> Any:
        states = jax.vmap(env.reset)(goals.at(jnp.arange(WIDTH) % goals.size), jax.random.split(key, WIDTH))
        return states, observe(lexicon, states)

    def step(goals: GoalSpace, lexicon: Lexicon, carry: Any, key: jax.Array) -> Any:
        states, (_, _, offered) = carry
        draw_key, env_key = jax.random.split(key)
        # Random bits cost a third as much as the rules do, so one draw serves both the action and the next goal.
        bits = jax.random.bits(draw_key, (WIDTH,))
        ranks = list(accumulate(offered.T.astype(jnp.uint32)))
        action: Any = sum((rank <= (bits >> 22) * ranks[-1] >> 10).astype(jnp.int32) for rank in ranks)  # a valid one
        rows = goals.at((bits % goals.size.astype(jnp.uint32)).astype(jnp.int32))
        states, _, _ = jax.vmap(partial(step_and_reset, env))(states, action, rows, jax.random.split(env_key, WIDTH))
        return states, observe(lexicon, states)

    rate, compile_seconds, _ = _steps_per_second(start, step, env.goal_space(), _lexicon(env))
    return [Result(name, rate, "steps/s", _peer_speed(), compile_seconds)]


def town_speed(name: str, spec: str) -> list[Result]:
    """Time a town as `env_speed` does, counting the steps of living people. Every prompt is full of memories."""
    start_runtime()
    town = make_env(spec)
    assert isinstance(town, Town)
    words, shape = town.words, (WIDTH, town.people)

    def observe(lexicon: Lexicon, worlds: Any, bits: jax.Array) -> tuple[jax.Array, ...]:
        known = jnp.asarray(words.insights.sentences)
        texts = known[(bits[..., None] + jnp.arange(town.recalled + 2, dtype=jnp.uint32)) % len(known)]
        prompt = partial(town.prompt, cue=words.action_cue)
        prompts = jax.vmap(prompt)(worlds, texts[..., 2:], texts[..., :1], texts[..., 1:2])
        return lexicon.prompt(prompts), lexicon.candidates(words.actions * worlds.alive[..., None, None])

    def start(lexicon: Lexicon, key: jax.Array) -> Any:
        worlds = jax.vmap(town.begin)(jax.random.split(key, WIDTH))
        return worlds, observe(lexicon, worlds, jnp.zeros(shape, jnp.uint32)), jnp.zeros(2)

    def step(lexicon: Lexicon, carry: Any, key: jax.Array) -> Any:
        (worlds, _, counts), (draw_key, env_key) = carry, jax.random.split(key)
        bits, keys = jax.random.bits(draw_key, shape), jax.random.split(env_key, WIDTH)
        counts += jnp.array([worlds.alive.sum(), WIDTH])
        actions, news = ((bits >> 8) % len(words.actions)).astype(jnp.int32), jnp.full(shape, words.infested[0])
        worlds, _ = jax.vmap(town.advance)(worlds, actions, news, keys)
        worlds = jax.lax.cond(worlds.steps[0] < town.steps, lambda: worlds, lambda: jax.vmap(town.begin)(keys))
        return worlds, observe(lexicon, worlds, bits), counts

    rate, compile_seconds, (_, _, (living, played)) = _steps_per_second(start, step, _lexicon(town))
    return [Result(name, rate * float(living / played), "agent steps/s", _peer_speed(), compile_seconds)]


def _peer_speed() -> float | None:
    try:
        return _xland_speed()
    except Exception as error:  # our own figure still counts
        note(f"no peer: {error}. `uv sync --group bench` installs xminigrid")
        return None


def _xland_speed() -> float:
    import xminigrid
    from xminigrid.wrappers import GymAutoResetWrapper

    env, params = xminigrid.make("MiniGrid-Empty-8x8")
    env = GymAutoResetWrapper(env)

    def start(key: jax.Array) -> Any:
        return jax.vmap(env.reset, in_axes=(None, 0))(params, jax.random.split(key, WIDTH))

    def step(timesteps: Any, key: jax.Array) -> Any:
        actions = jax.random.randint(key, (WIDTH,), 0, env.num_actions(params))
        return jax.vmap(env.step, in_axes=(None, 0, 0))(params, timesteps, actions)

    return _steps_per_second(start, step)[0]


def _lexicon(env: Environment) -> Lexicon:
    backbone, _ = load_builtin("tiny", BuiltinSettings(), env.phrases, env.longest_text)
    return Lexicon.build(backbone.tokenizer, env.phrases, env.longest_text)


def _steps_per_second(start: Callable[..., Any], step: Callable[..., Any], *tables: Any) -> tuple[float, float, Any]:
    """Return steps/s, compile seconds and the last carry. The carry has the observations, so XLA cannot drop them."""
    steps = 2048 if on_accelerator() else 256

    @jax.jit
    def play(tables: Any, key: jax.Array) -> Any:
        keys = jax.random.split(key, steps + 1)
        return jax.lax.scan(lambda carry, key: (step(*tables, carry, key), None), start(*tables, keys[0]), keys[1:])[0]

    key = jax.random.key(0)
    program, compile_seconds = compiled(play, tables, key)
    return WIDTH * steps / median_seconds(program, tables, key), compile_seconds, program(tables, key)
