"""Plays Python games by writing. The host steps them, and between its steps a compiled phase writes one turn."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine import conversation
from magellax.engine.agent import Agent, Network
from magellax.engine.collectors.acting import OUT_OF_TURNS
from magellax.engine.collectors.base import Actor, GoalSource
from magellax.engine.collectors.writing import Answered, HostScored, Written, answers, written
from magellax.engine.completions import GroupSettings, WritingAgent, writer
from magellax.engine.conversation import THINK, Dialogue, Talk, encode
from magellax.engine.script import Script
from magellax.envs import Environment, GoalSpace, RewardError
from magellax.envs.gym_games import GymGames
from magellax.models import PAD, Completions
from magellax.models.device import Device, bounded_loop

TOO_LONG = "too_long"


class Pending(NamedTuple):
    """What the device hands over for the host to play."""

    answered: Answered | None  # the drawn goals, in training
    policy: Network
    key: jax.Array  # raw key data


class HostPlayed(HostScored):
    """`HostScored` for a game that answers each reply in Python."""

    def propose(self, actor: Actor, source: GoalSource, key: jax.Array) -> Any:
        draw_key, play_key = jax.random.split(key)
        return Pending(self.init(actor, source, draw_key), actor.policy, jax.random.key_data(play_key))

    def evaluate(self, actor: Actor, rows: jax.Array, key: jax.Array) -> Any:
        return Pending(None, actor.policy, jax.random.key_data(key))

    def score(self, env: Environment, agent: Agent, proposal: Any) -> Answered:
        draws, rows, _, reward, _ = proposal.answered
        played = _play(writer(agent), cast(GymGames, env), proposal, np.asarray(rows), reward.shape[1])
        return agent.batching.place(Answered(draws, rows, *answers(*played)))

    def judge(self, env: Environment, agent: Agent, rows: np.ndarray, played: Any) -> tuple[Written, np.ndarray]:
        found = answers(*_play(writer(agent), cast(GymGames, env), agent.batching.place(played), rows, 1))
        return jax.device_get(written(writer(agent), *found)), np.ones(len(rows), bool)

    def without_host(self, agent: Agent, proposal: Any) -> Answered:
        """The phases of `score` in one program, for `magellax compile`. A barrier stands for each turn of the host."""
        answered, speaker, policy = proposal.answered, writer(agent), proposal.policy
        (goals, group, slots), turns = answered.dialogue.opening.shape, cast(Script, speaker.script).turns
        size = _goals_at_once(speaker, goals, group)
        keys = jax.random.split(jax.random.wrap_key_data(proposal.key), size * group)

        def one_turn(loop: tuple[Any, Talk]) -> tuple[Any, Talk]:
            turn, talk = loop
            heard = jax.lax.optimization_barrier(talk.messages[:, 0])
            return turn + 1, conversation.speak(speaker, policy, talk, turn, heard, heard[:, 0] != PAD, None, keys)

        def some(opening: jax.Array) -> Completions:
            first = 0, conversation.begin(speaker, policy, opening, group)
            with bounded_loop(turns):  # its length depends on data, so that each turn counts as a wait
                return jax.lax.while_loop(lambda loop: loop[0] < turns * opening.any(), one_turn, first)[1].replies

        replies = jax.lax.map(some, jnp.resize(answered.dialogue.opening[:, 0], (-(-goals // size), size, slots)))
        shape = answered.completions.tokens.shape
        return answered._replace(completions=jax.tree.map(lambda x: jnp.resize(x, shape), replies))

    def _script(self, agent: WritingAgent, env: Environment, rollout: GroupSettings, goals: GoalSpace) -> Script:
        # A game that ignores its seed may open with more than it did when the goals were listed.
        opening = (
            agent.lexicon.prompt_length + rollout.message_tokens // 4 + len(encode(agent.backbone.tokenizer, THINK))
        )
        script = conversation.make_script(agent, env, rollout, opening, rollout.message_tokens, agent.sampling)
        if rollout.episode_tokens < (least := script.reply + len(script.cue)):
            raise ValueError(f"one reply may take {least} tokens; raise rollout.episode_tokens to that at least")
        return dataclasses.replace(script, budget=rollout.episode_tokens)

    def _blank(self, agent: WritingAgent, env: Environment, rows: jax.Array, group: int) -> Dialogue:
        return _blank(agent, (len(rows), group))


def _blank(agent: WritingAgent, episodes: tuple[int, ...]) -> Dialogue:
    blank = Dialogue.blank(cast(Script, agent.script), episodes, None, (TOO_LONG, OUT_OF_TURNS))
    return blank._replace(closing=blank.messages[..., 0, :])


def _goals_at_once(agent: WritingAgent, goals: int, group: int) -> int:
    return -(-goals // -(-goals // agent.sampling_split(group).batching.micro_batch))


def _play(agent: WritingAgent, env: GymGames, pending: Pending, rows: np.ndarray, group: int) -> Any:
    """Play `group` episodes of each goal. Every array of the replies and the dialogue begins with [goals, group]."""
    size = _goals_at_once(agent, len(rows), group)
    # The last part is filled with the first goals again, so that one shape serves.
    order = np.arange(len(rows) + -len(rows) % size).reshape(-1, size)
    keys = jax.random.split(jax.random.wrap_key_data(pending.key), order.size * group).reshape(len(order), -1)
    parts = [_play_some(agent, env, pending.policy, rows[some % len(rows)], keys[n]) for n, some in enumerate(order)]
    return jax.tree.map(lambda *x: np.concatenate(x).reshape(-1, group, *x[0].shape[1:])[: len(rows)], *parts)


def _play_some(agent: WritingAgent, env: GymGames, policy: Network, rows: np.ndarray, keys: jax.Array) -> Any:
    script, tokenizer, group = cast(Script, agent.script), agent.backbone.tokenizer, len(keys) // len(rows)
    (begin, speak), frame = _phases(agent.batching.device), script.frame
    past: Any = jax.tree.map(np.array, _blank(agent, (len(keys),)))
    games, openings = env.start(rows, group)
    for number, text in enumerate(openings):
        tokens = [*frame.opening, *encode(tokenizer, THINK * bool(script.thought) + text), *frame.to_reply]
        if len(tokens) > script.opening:
            raise RewardError(
                f"the game {games[number * group].name} opened with far more text than when the run began; "
                "undo the edit or seed the game, or else give another --out"
            )
        past.opening[number * group : (number + 1) * group, : len(tokens)] = tokens

    talk, playing = begin(agent, policy, past.opening[::group], group), np.ones(len(keys), bool)
    sizes = np.zeros((len(keys), script.turns), int)  # the tokens that are read of each turn
    for turn in range(script.turns):
        talk = speak(agent, policy, talk, np.int32(turn), past.messages[:, turn - 1].copy(), playing.copy(), None, keys)
        replies = np.asarray(talk.replies.tokens)[:, turn]
        for episode in np.flatnonzero(playing):
            step = games[episode].step(agent.text_of(replies[episode, script.thinking :]))
            past.reward[episode, turn] = step.reward
            won = past.success[episode] = step.is_success(past.reward[episode].sum(), agent.success_reward)
            message = [*frame.to_message, *(heard := encode(tokenizer, step.observation)), *frame.to_reply]
            own = (~np.isin(replies[episode], [PAD, *script.action.stops])).sum()
            sizes[episode, turn] = own + len(script.cue) + len(message)
            needed = (
                sizes[episode, : turn + 1][-(script.window or script.turns) :].sum() + script.reply + len(script.cue)
            )
            past.closing[episode] = (heard + [PAD] * script.message)[: script.message]
            if step.terminated or step.truncated or turn == script.turns - 1:
                playing[episode] = False
                past.events[OUT_OF_TURNS][episode, turn] = not won and (step.truncated or not step.terminated)
            elif len(message) > script.message or needed > script.length:
                playing[episode], past.events[TOO_LONG][episode, turn] = False, True
            else:
                past.messages[episode, turn, : len(message)] = message
        if not playing.any():
            break
    return jax.device_get(talk.replies), past


@cache
def _phases(device: Device) -> tuple[Callable[..., Talk], Callable[..., Talk]]:
    options: Any = dict(device.compiler_options)
    return (
        jax.jit(conversation.begin, static_argnums=3, compiler_options=options),
        jax.jit(conversation.speak, donate_argnums=2, compiler_options=options),
    )
