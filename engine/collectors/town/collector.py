"""The town's collector. An episode is one person's life; a thought is an undiscounted step with no reward."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
from flax import struct

from magellax.engine.agent import Agent
from magellax.engine.buffers import true_first
from magellax.engine.collectors.base import Actor, Collector, Experience, GoalSource, Spec
from magellax.engine.collectors.town.evaluation import TownEvaluation, evaluate_worlds
from magellax.engine.collectors.town.lives import Cycles, Lived, candidate_slots, id_type, live, max_choices, world_keys
from magellax.engine.collectors.town.settings import MindSettings, WorldSettings
from magellax.engine.curricula import Curriculum, Episodes, Uniform
from magellax.engine.estimator import Attempt
from magellax.engine.learners import PPO
from magellax.engine.rollout import Rollout
from magellax.engine.settings import check_settings
from magellax.envs import Environment, GoalSpace, Outcome, Text
from magellax.envs.town import Town
from magellax.models import Backbone, Lexicon
from magellax.models.pretrained import Pretrained


class TownCollector(Collector):
    """Plays `rollout.envs` worlds to the end per update, so it is stateless."""

    renders_text: ClassVar[bool] = False

    mind: MindSettings = struct.field(default_factory=MindSettings)

    def defaults(self) -> dict[str, Any]:
        return {"rollout": WorldSettings(), "learner": PPO(), "curriculum": Uniform()}

    def check(self, env: Environment, rollout: WorldSettings, curricula: Sequence[Curriculum]) -> None:
        if not isinstance(env, Town):
            raise ValueError("only the people of a town have a mind; leave it out, or choose zombies or party")
        check_settings("mind", self.mind)
        self.mind.check(env.steps, env.recalled)
        if not isinstance(rollout, WorldSettings):
            raise ValueError("a town's worlds are played whole; give a WorldSettings as its rollout")
        if list(map(type, curricula)) != [Uniform]:
            raise ValueError(
                "a town has one goal, and nothing for a curriculum to choose; use uniform, and no watchers"
            )

    def lexicon(self, env: Environment, backbone: Backbone) -> Lexicon:
        """Build the lexicon. Free-text thoughts need an id for every token, and longer prompts."""
        longest = partial(cast(Town, env).longest_text, weighing=self.mind.introspection and self.mind.weighing)
        if self.mind.thoughts != "free":
            return Lexicon.build(backbone.tokenizer, env.phrases, longest)
        if not isinstance(backbone, Pretrained):
            raise ValueError(
                "free thoughts are written by a pretrained model; give a Hugging Face id or folder as --model"
            )
        longest = partial(longest, thought=self.mind.thought_tokens)
        return Lexicon.build(backbone.tokenizer, env.phrases, longest, backbone.architecture.vocabulary)

    def spec(self, env: Environment, agent: Agent, rollout: WorldSettings, goals: GoalSpace) -> Spec:
        town, mind, ids = cast(Town, env), self.mind, id_type(agent.lexicon)
        decisions = town.steps + town.steps // mind.think_every * mind.thoughts_a_cycle
        recalled = town.recalled + mind.thoughts_apart
        memories, thought = (jnp.zeros((town.people, count * mind.slots), jnp.int32) for count in (recalled, 1))
        prompts = jax.eval_shape(lambda: town.prompt(town.begin(jax.random.key(0)), memories, thought, thought, 0))

        def array(dtype: Any, *shape: int) -> Any:
            return jax.ShapeDtypeStruct((decisions, rollout.envs * town.people, *shape), dtype)

        number, flag = array(jnp.float32), array(jnp.bool)
        text = Text(array(ids, prompts.shape[1]), array(ids, max_choices(town), candidate_slots(town, mind)))
        outcome, duration = Outcome(number, flag, flag, flag), number if mind.skips_steps else None
        steps = Rollout(text, array(jnp.int32), number, number, number, outcome, text, flag, duration)
        return Spec(steps, jax.ShapeDtypeStruct(prompts.shape[1:], ids))

    def collect(self, state: Any, actor: Actor, source: GoalSource, key: jax.Array) -> tuple[Any, Experience]:
        keys = world_keys(key, jnp.arange(actor.rollout.envs))
        return state, as_experience(live(actor, self.mind, keys), self.mind)

    def evaluate(self, actor: Actor, rows: jax.Array, key: jax.Array) -> TownEvaluation:
        """Play one world per row. The same key gives the same worlds."""
        return evaluate_worlds(actor, self.mind, len(rows), key)


def as_experience(lived: Lived, mind: MindSettings) -> Experience:
    """Convert to `Experience`. The estimator trains on `scored` prompts [cycles, lives] and final success."""
    success, prompt = lived.story.success.ravel(), _by_time(lived.scored)
    episodes = Episodes(jnp.ones_like(success), jnp.zeros(len(success), int), jnp.zeros(len(success)), success, None)
    attempts = Attempt(prompt, jnp.broadcast_to(success, prompt.shape[:2]))
    if mind.judged == "strategy":
        attempts = attempts._replace(success=success & ~_abandoned(lived.story.cycles))
    if mind.patience is not None:  # the estimator takes a step for each row, and most of these would be nearly empty
        rows = max(1, len(prompt) * mind.think_every // mind.patience)
        attempts = jax.tree.map(partial(_in_rows, rows), attempts)
    return Experience(_as_rollout(lived, mind), episodes, attempts, attempts.prompt.any(axis=-1))


def _abandoned(cycles: Cycles) -> jax.Array:
    """bool[cycles, lives]: the strategy that was held when a cycle began is replaced in it, or later."""
    changed, answered = _by_time(cycles.changed), _by_time(cycles.answer).any(axis=-1)
    return (jax.lax.cumsum(changed.astype(int), reverse=True) > 0) & (answered.cumsum(axis=0) > answered)


def _in_rows(rows: int, x: jax.Array) -> jax.Array:
    """[cycles, lives, ...] as [rows, any, ...], padded with zeros."""
    padded = jnp.pad(x, [(0, -len(x) % rows)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(rows, -1, *x.shape[2:])


def _as_rollout(lived: Lived, mind: MindSettings) -> Rollout:
    """Build a rollout [decisions, lives], with each life's padding steps moved to the end.

    The steps that a habit carries belong to the decision before them, which may be a thought that kept the strategy.
    """
    decisions, outcomes, thinking = jax.tree.map(_by_time, (lived.decisions, lived.outcome, lived.is_thought))
    made = decisions.text.offered.any(axis=-1)
    order, lives = jax.vmap(true_first, 1, 1)(made), jnp.arange(made.shape[1])
    (text, *numbers), is_thought = jax.tree.map(lambda x: x[order, lives], (decisions, thinking))

    def summed(x: jax.Array) -> jax.Array:
        return jnp.zeros(x.shape).at[made.cumsum(axis=0) - 1, lives].add(x)

    reward, success, terminated, truncated = outcomes
    living = terminated.cumsum(axis=0) - terminated == 0  # the dead terminate at every step
    ended = (summed(terminated) > 0) | ~made[order, lives]
    outcome, duration = Outcome(summed(reward), summed(success) > 0, ended, truncated), summed(living & ~thinking)
    following = jax.tree.map(lambda x: jnp.concatenate([x[1:], jnp.zeros_like(x[:1])]), text)
    timing = is_thought & (duration == 0), duration if mind.skips_steps else None
    return Rollout(text, *numbers, outcome, following, *timing)  # type: ignore[call-arg]


def _by_time(x: jax.Array) -> jax.Array:
    """[worlds, time, people, ...] as [time, lives, ...]."""
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])
