"""Lives as training data. An episode is one life, and a thought is a step of it with no reward that takes no time."""

import jax
import jax.numpy as jnp

from magellax.engine.agent import Agent
from magellax.engine.collectors.town.lives import Lived, id_type, max_choices
from magellax.engine.collectors.town.settings import MindSettings
from magellax.engine.estimator import Attempt
from magellax.engine.rollout import Rollout
from magellax.envs import Outcome, Text
from magellax.envs.town import Town


def as_rollout(lived: Lived) -> Rollout:
    """[decisions, lives]. A life's decisions follow each other with no gap, and blank steps fill its column."""
    columns = jax.tree.map(_by_time, (lived.decisions, lived.outcome, lived.is_thought))
    made = columns[0].text.offered.any(axis=-1)
    order, lives = jnp.argsort(~made, axis=0, stable=True), jnp.arange(made.shape[1])
    (text, *numbers), outcome, is_thought = jax.tree.map(lambda x: x[order, lives], columns)
    outcome = outcome._replace(terminated=outcome.terminated | ~made[order, lives])
    following = jax.tree.map(lambda x: jnp.concatenate([x[1:], jnp.zeros_like(x[:1])]), text)
    return Rollout(text, *numbers, outcome, following, is_thought)  # type: ignore[call-arg]


def as_attempts(lived: Lived, key: jax.Array) -> tuple[Attempt, jax.Array]:
    """For the competence head: each scored prompt with how its life ended, [cycles, lives], and which are real.

    They are shuffled, as the estimator favours the newest and would otherwise see mostly the ends of lives.
    """
    prompt = _by_time(lived.scored)
    success = jnp.broadcast_to(lived.story.success.ravel(), prompt.shape[:2])
    order = jax.random.permutation(key, success.size).reshape(success.shape)
    attempts = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[order], Attempt(prompt, success))
    return attempts, attempts.prompt.any(axis=-1)


def blank_rollout(town: Town, settings: MindSettings, agent: Agent, worlds: int) -> Rollout:
    """The shapes and types of what `as_rollout` gives, found without tracing the model."""
    rows = town.steps + town.steps // settings.think_every * settings.thoughts_a_cycle, worlds * town.people

    def blank(dtype: type, *shape: int) -> jax.Array:
        return jax.ShapeDtypeStruct((*rows, *shape), dtype)  # type: ignore[return-value]

    prompt, number, flag = blank_prompt(town, settings, agent), blank(jnp.float32), blank(jnp.bool)
    text = Text(blank(prompt.dtype, len(prompt)), blank(prompt.dtype, max_choices(town), town.words.actions.shape[1]))  # type: ignore[arg-type]
    return Rollout(text, blank(jnp.int32), number, number, number, Outcome(number, flag, flag, flag), text, flag)


def blank_prompt(town: Town, settings: MindSettings, agent: Agent) -> jax.Array:
    memories, thought = (jnp.zeros((town.people, count * settings.slots), jnp.int32) for count in (town.recalled, 1))
    prompts = jax.eval_shape(lambda key: town.prompt(town.begin(key), memories, thought, thought, 0), jax.random.key(0))
    return jnp.zeros(prompts.shape[1], id_type(agent.lexicon))


def _by_time(x: jax.Array) -> jax.Array:
    """[worlds, time, people, ...] as [time, lives, ...]."""
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])
