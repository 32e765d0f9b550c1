"""Written experience: a group of episodes for each drawn goal, each of one answer or of many turns."""

from collections.abc import Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import Agent
from magellax.engine.buffers import flattened
from magellax.engine.collectors import acting
from magellax.engine.collectors.base import Actor, Collector, Experience, GoalSource, Spec
from magellax.engine.completions import Groups, GroupSettings, Turns, WritingAgent, writer
from magellax.engine.conversation import Dialogue
from magellax.engine.curricula import Curriculum, Draws, Episodes
from magellax.engine.estimator import Attempt
from magellax.engine.learners import GRPO
from magellax.engine.script import Script
from magellax.engine.text import first_text, goal_prompts
from magellax.envs import Environment, GoalSpace, Outcome
from magellax.envs.draws import mix
from magellax.envs.gym_games import GymGames
from magellax.envs.written import BLANK, JudgesAnswers, VerifiesAnswers, asks_once, symbols
from magellax.models import PAD, Backbone, Completions, Lexicon
from magellax.models.lexicon import compact

_OF_CANDIDATES, _OF_GAMES = ("constrained", "list_actions"), ("message_tokens", "episode_tokens")  # settings
_MAX_SYMBOLS = 4  # in one token. A longer one is read as a wrong character


class Written(NamedTuple):
    """One episode for each goal of an evaluation."""

    success: jax.Array  # bool[goals]
    reward: jax.Array  # float32[goals]; NaN where there is none
    tokens: jax.Array  # int32[goals, turns * slots]
    dialogue: Dialogue | None = None


class Answered(NamedTuple):
    """The groups of one update. Each array starts with [prompts]."""

    draws: Draws
    rows: jax.Array
    completions: Completions  # [prompts, group, turns * slots]
    reward: jax.Array  # float32[prompts, group]; NaN where there is none
    dialogue: Dialogue | None  # None for a task that asks once


Answers = tuple[Completions, jax.Array, Dialogue | None]  # the last three fields of `Answered`


class Writing(Collector):
    """Draws `rollout.envs` goals for each update, and writes `rollout.group_size` episodes of each."""

    renders_text: ClassVar[bool] = False

    def defaults(self) -> dict[str, Any]:
        return {"rollout": GroupSettings(), "learner": GRPO()}

    def check(self, env: Environment, rollout: GroupSettings, curricula: Sequence[Curriculum]) -> None:
        if not isinstance(rollout, GroupSettings):
            raise ValueError("this task's answers are written; use --learner grpo, or from Python a GroupSettings")
        if any(curriculum.regulates for curriculum in curricula):
            raise ValueError("a curriculum that steers its learner cannot steer one that writes; choose another")
        idle: tuple[str, ...] = _OF_GAMES if _has_candidates(env) else _OF_CANDIDATES
        if asks_once(env):
            idle = ("turns", "window", "thinking", *_OF_CANDIDATES, *_OF_GAMES)
        for name in (name for name in idle if getattr(rollout, name) != getattr(GroupSettings(), name)):
            user = (
                "a Python game" if name in _OF_GAMES else "offered actions" if name in _OF_CANDIDATES else "many turns"
            )
            raise ValueError(
                f"rollout.{name} is for an environment with {user}; set it to {getattr(GroupSettings(), name)}"
            )
        if _has_candidates(env) and rollout.turns_in(env) > env.max_steps:
            raise ValueError(f"this environment ends after {env.max_steps} steps; lower rollout.turns to that")

    def lexicon(self, env: Environment, backbone: Backbone) -> Lexicon:
        if _has_candidates(env):
            return acting.lexicon(env, backbone)
        tokenizer: Any = backbone.tokenizer
        if getattr(env, "whole_prompts", False):
            tokenizer = SimpleNamespace(prefix=(), suffix=(), encode=tokenizer.encode_whole)
        return Lexicon.build(tokenizer, env.phrases, env.longest_text)

    def prepare(self, agent: Agent, env: Environment, rollout: GroupSettings, goals: GoalSpace | None) -> Agent:
        agent = writer(agent).replace(group=rollout.group_size)
        if asks_once(env):
            return agent
        if _has_candidates(env) and writer(agent).success_reward != 1:
            raise ValueError("this environment says itself what a success is; leave learner.success_reward out")
        return agent.replace(script=self._script(writer(agent), env, rollout, goals or env.goal_space()))

    def spec(self, env: Environment, agent: Agent, rollout: GroupSettings, goals: GoalSpace) -> Spec:
        def blank(goals: GoalSpace) -> Spec:
            draws = Draws(jnp.zeros(rollout.envs, jnp.int32), jnp.zeros(rollout.envs))
            experience = _experience(env, writer(agent), self._unanswered(writer(agent), env, rollout, goals, draws))
            prompt: Any = experience.attempts.prompt[0]
            return Spec(experience.rollout, prompt, experience.episodes_to_read)

        return jax.eval_shape(blank, goals)

    def collect(self, state: Any, actor: Actor, source: GoalSource, key: jax.Array) -> tuple[Any, Experience]:
        return state, _experience(actor.env, writer(actor.agent), self.propose(actor, source, key))

    def evaluate(self, actor: Actor, rows: jax.Array, key: jax.Array) -> Written:
        return written(writer(actor.agent), *self.write(actor, rows, key, 1))

    def propose(self, actor: Actor, source: GoalSource, key: jax.Array) -> Answered:
        """Draw goals and write their groups, with the rewards that the device can give."""
        draw_key, write_key = jax.random.split(key)
        draws = source.draw(draw_key, actor.rollout.envs)
        rows = source.goals.at(draws.index)
        return Answered(draws, rows, *self.write(actor, rows, write_key, actor.rollout.group_size))

    def write(self, actor: Actor, rows: jax.Array, key: jax.Array, group: int) -> Answers:
        """Write `group` episodes of each goal, with the rewards that the device can give."""
        agent = writer(actor.agent)
        if agent.script:
            return answers(*acting.play(agent, actor.env, actor.rollout, actor.policy, rows, key, group))
        completions = agent.write(actor.policy, goal_prompts(actor.env, rows), key, group)
        return completions, self._rewards(actor, rows, completions.tokens), None

    def _script(self, agent: WritingAgent, env: Environment, rollout: GroupSettings, goals: GoalSpace) -> Script:
        return acting.script(agent, env, rollout, goals)

    def _blank(self, agent: WritingAgent, env: Environment, rows: jax.Array, group: int) -> Dialogue:
        return acting.blank(agent, env, rows, (len(rows), group))

    def _unanswered(
        self, agent: WritingAgent, env: Environment, rollout: GroupSettings, goals: GoalSpace, draws: Draws
    ) -> Answered:
        script, rows = agent.script, goals.at(draws.index)
        slots = script.turns * script.reply if script else agent.sampling.max_tokens
        zeros = jnp.zeros((rollout.envs, rollout.group_size, slots))
        blank, reward = Completions(jnp.full(zeros.shape, PAD, jnp.int32), zeros, zeros), zeros[..., 0] + jnp.nan
        return Answered(
            draws, rows, blank, reward, self._blank(agent, env, rows, rollout.group_size) if script else None
        )

    def _rewards(self, actor: Actor, rows: jax.Array, tokens: jax.Array) -> jax.Array:
        """float32[prompts, group] for tokens[prompts, group, max_tokens]."""
        env, agent = cast(VerifiesAnswers, actor.env), writer(actor.agent)
        tokenizer: Any = agent.backbone.tokenizer
        table = jnp.asarray(_spellings(tokenizer, env.alphabet, agent.sampling.stops))

        def verify(row: jax.Array, tokens: jax.Array) -> jax.Array:
            spelled = table[tokens].ravel()  # PAD reads the last row, which is blank
            return env.verify(row, compact(spelled, len(spelled), BLANK))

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
        draws = source.draw(key, actor.rollout.envs)
        return self._unanswered(writer(actor.agent), actor.env, actor.rollout, source.goals, draws)

    def collect(self, state: Answered, actor: Actor, source: GoalSource, key: jax.Array) -> tuple[Any, Experience]:
        spent = state._replace(reward=jnp.full_like(state.reward, jnp.nan))  # no group is learned from twice
        return spent, _experience(actor.env, writer(actor.agent), state)

    def score(self, env: Environment, agent: Agent, proposal: Answered) -> Answered:
        """Return the state from which `collect` yields the proposal with its rewards. Runs on the host."""
        rows, tokens = jax.device_get((proposal.rows, proposal.completions.tokens))
        reward = _judged(env, agent, np.repeat(rows, tokens.shape[1], axis=0), np.concatenate(tokens))
        return proposal._replace(reward=agent.batching.place(reward.reshape(proposal.reward.shape)))

    def judge(self, env: Environment, agent: Agent, rows: np.ndarray, played: Written) -> tuple[Written, np.ndarray]:
        """Fill in the success of `evaluate`'s result. Also return bool[goals]: those that could be judged."""
        reward: Any = _judged(env, agent, rows, np.asarray(played.tokens))
        return Written(reward >= writer(agent).success_reward, reward, played.tokens), ~np.isnan(reward)

    def _rewards(self, actor: Actor, rows: jax.Array, tokens: jax.Array) -> jax.Array:
        return jnp.full(tokens.shape[:2], jnp.nan, jnp.float32)


def answers(replies: Completions, dialogue: Dialogue) -> Answers:
    """Join the replies [prompts, group, turns, slots] of each episode, and sum its rewards."""
    return jax.tree.map(lambda x: x.reshape(*x.shape[:2], -1), replies), dialogue.reward.sum(axis=-1), dialogue


def written(agent: WritingAgent, completions: Completions, reward: jax.Array, dialogue: Dialogue | None) -> Written:
    """The first episode of each group."""
    success = dialogue.success if dialogue else reward >= agent.success_reward
    return jax.tree.map(lambda x: x[:, 0], Written(success, reward, completions.tokens, dialogue))


def _has_candidates(env: Environment) -> bool:
    return not (asks_once(env) or isinstance(env, GymGames))


def _experience(env: Environment, agent: WritingAgent, answered: Answered) -> Experience:
    _, rows, (tokens, log_probability, entropy), reward, dialogue = answered
    first, draws = jax.tree.map(
        lambda x: jnp.broadcast_to(x[:, None], (*reward.shape, *x.shape[1:])), (first_text(env, rows), answered.draws)
    )
    counted, success = ~jnp.isnan(reward), dialogue.success if dialogue else reward >= agent.success_reward
    reward = jnp.nan_to_num(reward)
    stopped = ~agent.cut_off(tokens)
    text = first if dialogue is None or dialogue.text is None else dialogue.text
    turns = None if dialogue is None else _turns(env, agent, tokens, dialogue)
    outcome = Outcome(reward, success, stopped, ~stopped)
    groups = jax.tree.map(
        partial(jnp.swapaxes, axis1=0, axis2=1), Groups(text, tokens, log_probability, entropy, outcome, counted, turns)
    )
    advantage = jnp.maximum(
        reward - reward.sum(axis=1, keepdims=True) / jnp.maximum(counted.sum(axis=1, keepdims=True), 1), 0
    )
    episodes = Episodes(counted, draws.index, draws.competence, success, advantage, reward, draws.source)
    # Prompt by prompt, so that each of the estimator's newest attempts is beside the rest of its group.
    episodes, attempts = flattened((episodes, Attempt(first.prompt, success)))
    whole = jnp.repeat(rows[:, None], reward.shape[1], axis=1), Written(success, answered.reward, tokens, dialogue)
    return Experience(groups, episodes, attempts, episodes.ended, flattened(whole))


def _turns(env: Environment, agent: WritingAgent, tokens: jax.Array, dialogue: Dialogue) -> Turns:
    script, text = cast(Script, agent.script), dialogue.text
    replies = tokens.reshape(*dialogue.reward.shape, script.reply)
    options = acting.options(agent, env, text) if text and script.constrained else None
    seen = (text.prompt if text else jnp.roll(dialogue.messages, 1, axis=2)).astype(jnp.uint32)
    anchor = mix(seen + mix(jnp.arange(1, 1 + seen.shape[-1], dtype=jnp.uint32))).sum(axis=-1)
    reading = script.reading(replies, dialogue.messages, options)
    return Turns(dialogue.opening, reading, replies[..., 0] != PAD, dialogue.reward, anchor, dialogue.events)


def _judged(env: Environment, agent: Agent, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    answers = list(map(writer(agent).text_of, tokens))
    return cast(JudgesAnswers, env).judge(rows, answers, [row[row != PAD].tolist() for row in tokens])


@lru_cache(maxsize=4)
def _spellings(tokenizer: Any, alphabet: str, stops: tuple[int, ...]) -> np.ndarray:
    """int32[tokens + 1, width]: the symbols of each token, so that any model's answers are verified on the device."""
    rows = [[] if token in stops else symbols(alphabet, tokenizer.decode([token])) for token in range(tokenizer.size)]
    wrong = [len(alphabet) + 1]
    rows = [wrong if len(row) > _MAX_SYMBOLS or wrong[0] in row else row for row in rows]
    width = max(map(len, rows))
    return np.array([row + [BLANK] * (width - len(row)) for row in [*rows, []]], np.int32)
