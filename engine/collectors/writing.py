"""Written answers: a group of completions for each drawn goal, scored on the device or on the host."""

from collections.abc import Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import Agent
from magellax.engine.buffers import flattened
from magellax.engine.collectors.base import Actor, Collector, Experience, GoalSource, Spec
from magellax.engine.completions import Groups, WritingAgent
from magellax.engine.curricula import Curriculum, Draws, Episodes
from magellax.engine.estimator import Attempt
from magellax.engine.learners import GRPO
from magellax.engine.settings import Settings, static
from magellax.engine.text import first_text, goal_prompts
from magellax.envs import Environment, GoalSpace, Outcome
from magellax.envs.written import BLANK, JudgesAnswers, VerifiesAnswers, symbols
from magellax.models import PAD, Backbone, Completions, Lexicon

_MAX_SYMBOLS = 4  # in one token. A longer one is read as a wrong character


class GroupSettings(Settings):
    """The completions that are written between updates."""

    envs: int = static(32)
    """Goals drawn for each update."""
    group_size: int = static(8, low=2, high=4096)
    """Completions of each goal."""

    def env_steps(self, env: Environment) -> int:
        return self.envs * self.group_size


class Written(NamedTuple):
    """One completion for each goal of an evaluation."""

    success: jax.Array  # bool[goals]
    reward: jax.Array  # float32[goals]; NaN where there is none
    tokens: jax.Array  # int32[goals, max_tokens]


class Answered(NamedTuple):
    """The groups of one update. Each array starts with [prompts]."""

    draws: Draws
    rows: jax.Array
    completions: Completions
    reward: jax.Array  # float32[prompts, group]; NaN where there is none


class Writing(Collector):
    """Draws `rollout.envs` goals for each update, and samples `rollout.group_size` completions of each."""

    renders_text: ClassVar[bool] = False

    def defaults(self) -> dict[str, Any]:
        return {"rollout": GroupSettings(), "learner": GRPO()}

    def check(self, env: Environment, rollout: GroupSettings, curricula: Sequence[Curriculum]) -> None:
        if not isinstance(rollout, GroupSettings):
            raise ValueError("this task's answers are written; use --learner grpo, or from Python a GroupSettings")
        if any(curriculum.regulates for curriculum in curricula):
            raise ValueError("a curriculum that steers its learner cannot steer one that writes; choose another")

    def lexicon(self, env: Environment, backbone: Backbone) -> Lexicon:
        tokenizer: Any = backbone.tokenizer
        if getattr(env, "whole_prompts", False):
            tokenizer = SimpleNamespace(prefix=(), suffix=(), encode=tokenizer.encode_whole)
        return Lexicon.build(tokenizer, env.phrases, env.longest_text)

    def spec(self, env: Environment, agent: Agent, rollout: GroupSettings, goals: GoalSpace) -> Spec:
        def blank(goals: GoalSpace) -> Spec:
            draws = Draws(jnp.zeros(rollout.envs, jnp.int32), jnp.zeros(rollout.envs))
            experience = _experience(env, _writer(agent), _unanswered(agent, rollout, goals, draws))
            return Spec(experience.rollout, experience.attempts.prompt[0])  # type: ignore[arg-type]

        return jax.eval_shape(blank, goals)

    def collect(self, state: Any, actor: Actor, source: GoalSource, key: jax.Array) -> tuple[Any, Experience]:
        return state, _experience(actor.env, _writer(actor.agent), self.propose(actor, source, key))

    def evaluate(self, actor: Actor, rows: jax.Array, key: jax.Array) -> Written:
        agent = _writer(actor.agent)
        tokens = agent.write(actor.policy, goal_prompts(actor.env, rows), key, 1).tokens
        reward = self._rewards(actor, rows, tokens)[:, 0]
        return Written(reward >= agent.success_reward, reward, tokens[:, 0])

    def propose(self, actor: Actor, source: GoalSource, key: jax.Array) -> Answered:
        """Draw goals and write their groups, with the rewards that the device can give."""
        draw_key, write_key = jax.random.split(key)
        draws = source.draw(draw_key, actor.rollout.envs)
        rows = source.goals.at(draws.index)
        prompts = goal_prompts(actor.env, rows)
        written = _writer(actor.agent).write(actor.policy, prompts, write_key, actor.rollout.group_size)
        return Answered(draws, rows, written, self._rewards(actor, rows, written.tokens))

    def _rewards(self, actor: Actor, rows: jax.Array, tokens: jax.Array) -> jax.Array:
        """float32[prompts, group] for tokens[prompts, group, max_tokens]."""
        env, agent = cast(VerifiesAnswers, actor.env), _writer(actor.agent)
        tokenizer: Any = agent.backbone.tokenizer
        table = jnp.asarray(_spellings(tokenizer, env.alphabet, agent.sampling.stops))

        def verify(row: jax.Array, tokens: jax.Array) -> jax.Array:
            spelled = table[tokens].ravel()  # PAD reads the last row, which is blank
            place = jnp.where(spelled == BLANK, len(spelled), jnp.cumsum(spelled != BLANK) - 1)
            return env.verify(row, jnp.full(len(spelled), BLANK).at[place].set(spelled, mode="drop"))

        return jax.vmap(lambda row, group: jax.vmap(partial(verify, row))(group))(rows, tokens)


class HostScored(Writing):
    """`Writing` for a task that judges answers in Python. Its state holds the groups that the host has just scored."""

    def check(self, env: Environment, rollout: GroupSettings, curricula: Sequence[Curriculum]) -> None:
        super().check(env, rollout, curricula)
        if any(curriculum.plays_episodes for curriculum in curricula):
            raise ValueError("a curriculum that plays its own episodes cannot wait for rewards; choose another")
        if jax.process_count() > 1:
            raise ValueError("rewards from Python are computed in one process; leave --hosts out")

    def init(self, actor: Actor, source: GoalSource, key: jax.Array) -> Answered:
        return _unanswered(actor.agent, actor.rollout, source.goals, source.draw(key, actor.rollout.envs))

    def collect(self, state: Answered, actor: Actor, source: GoalSource, key: jax.Array) -> tuple[Any, Experience]:
        spent = state._replace(reward=jnp.full_like(state.reward, jnp.nan))  # no group is learned from twice
        return spent, _experience(actor.env, _writer(actor.agent), state)

    def score(self, env: Environment, agent: Agent, proposal: Answered) -> Answered:
        """Return the state from which `collect` yields the proposal with its rewards. Runs on the host."""
        rows, tokens = jax.device_get((proposal.rows, proposal.completions.tokens))
        reward = _judged(env, agent, np.repeat(rows, tokens.shape[1], axis=0), np.concatenate(tokens))
        return proposal._replace(reward=agent.batching.place(reward.reshape(proposal.reward.shape)))

    def judge(self, env: Environment, agent: Agent, rows: np.ndarray, played: Written) -> tuple[Written, np.ndarray]:
        """Fill in the success of `evaluate`'s result. Also return bool[goals]: those that could be judged."""
        reward: Any = _judged(env, agent, rows, np.asarray(played.tokens))
        return Written(reward >= _writer(agent).success_reward, reward, played.tokens), ~np.isnan(reward)

    def _rewards(self, actor: Actor, rows: jax.Array, tokens: jax.Array) -> jax.Array:
        return jnp.full(tokens.shape[:2], jnp.nan, jnp.float32)


def _writer(agent: Agent) -> WritingAgent:
    if not isinstance(agent, WritingAgent):
        raise ValueError("this task's answers are written, and the learner only chooses actions; use --learner grpo")
    return agent


def _unanswered(agent: Agent, rollout: GroupSettings, goals: GoalSpace, draws: Draws) -> Answered:
    zeros = jnp.zeros((rollout.envs, rollout.group_size, _writer(agent).sampling.max_tokens))
    blank = Completions(jnp.full(zeros.shape, PAD, jnp.int32), zeros, zeros)
    return Answered(draws, goals.at(draws.index), blank, jnp.full(zeros.shape[:2], jnp.nan, jnp.float32))


def _experience(env: Environment, agent: WritingAgent, answered: Answered) -> Experience:
    (tokens, log_probability, entropy), reward = jax.tree.map(lambda x: x.swapaxes(0, 1), answered[2:])
    counted, success = ~jnp.isnan(reward), reward >= agent.success_reward
    reward, stopped = jnp.nan_to_num(reward), jnp.isin(tokens, np.array(agent.sampling.stops, np.int32)).any(axis=-1)
    text, draws = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (len(reward), *x.shape)), (first_text(env, answered.rows), answered.draws)
    )
    groups = Groups(text, tokens, log_probability, entropy, Outcome(reward, success, stopped, ~stopped), counted)
    advantage = jnp.maximum(reward - reward.sum(axis=0) / jnp.maximum(counted.sum(axis=0), 1), 0)
    episodes = Episodes(counted, draws.index, draws.competence, success, advantage, reward, draws.source)
    # Prompt by prompt, so that each of the estimator's newest attempts is beside the rest of its group.
    episodes, attempts = flattened(jax.tree.map(lambda x: x.swapaxes(0, 1), (episodes, Attempt(text.prompt, success))))
    return Experience(groups, episodes, attempts, episodes.ended)


def _judged(env: Environment, agent: Agent, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    answers = list(map(_writer(agent).text_of, tokens))
    return cast(JudgesAnswers, env).judge(rows, answers, [row[row != PAD].tolist() for row in tokens])


@lru_cache(maxsize=4)
def _spellings(tokenizer: Any, alphabet: str, stops: tuple[int, ...]) -> np.ndarray:
    """int32[tokens + 1, width]: the symbols of each token, so that any model's answers are verified on the device."""
    rows = [[] if token in stops else symbols(alphabet, tokenizer.decode([token])) for token in range(tokenizer.size)]
    wrong = [len(alphabet) + 1]
    rows = [wrong if len(row) > _MAX_SYMBOLS or wrong[0] in row else row for row in rows]
    width = max(map(len, rows))
    return np.array([row + [BLANK] * (width - len(row)) for row in [*rows, []]], np.int32)
