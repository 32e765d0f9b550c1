"""Episodes as text, rebuilt from the actions that were taken."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.episodes import reset_key, step_keys
from magellax.envs import Environment, Text, spell


def transcripts(
    env: Environment, rows: np.ndarray, actions: np.ndarray, episodes: np.ndarray, seed: int = 0
) -> list[dict[str, Any]]:
    """Replay the chosen `episodes` of `play_goals(rows, seed)` as text. `actions` is its `Played.actions`."""
    texts, successes = jax.device_get(_replay(env, rows[episodes], actions[episodes], episodes, np.uint32(seed)))
    results = []
    for episode, prompts, candidates, success in zip(episodes, *texts, successes, strict=True):
        taken = actions[episode][actions[episode] >= 0]
        steps = [
            {
                "prompt": spell(env.phrases, prompt),
                "candidates": [spell(env.phrases, row).strip() for row in offered if row.any()],
                "action": spell(env.phrases, offered[action]).strip(),
            }
            for prompt, offered, action in zip(prompts, candidates, taken, strict=False)
        ]
        results.append(
            {"goal": env.format_goal(rows[episode]), "success": bool(success[len(taken) - 1]), "steps": steps}
        )
    return results


@partial(jax.jit, static_argnames="env")
def _replay(
    env: Environment, rows: jax.Array, actions: jax.Array, episodes: jax.Array, seed: jax.Array
) -> tuple[Text, jax.Array]:
    key = jax.random.key(seed)

    def replay(row: jax.Array, actions: jax.Array, episode: jax.Array) -> tuple[Text, jax.Array]:
        def one_step(state: Any, step: jax.Array) -> tuple[Any, tuple[Text, jax.Array]]:
            action = jnp.maximum(actions[step], 0).astype(jnp.int32)
            next_state, outcome = env.step(state, action, step_keys(key, episode, step)[1])
            return next_state, (env.render(state), outcome.success)

        return jax.lax.scan(one_step, env.reset(row, reset_key(key, episode)), jnp.arange(len(actions)))[1]

    return jax.vmap(replay)(rows, actions, episodes)
