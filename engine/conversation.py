"""The model's side of a conversation, which is the same whether JAX or Python gives the messages."""

import dataclasses
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import Network
from magellax.engine.completions import GroupSettings, WritingAgent
from magellax.engine.script import Script
from magellax.envs import Environment, Text
from magellax.models import PAD, Completions, Converses, Sampling
from magellax.models.lexicon import compact
from magellax.models.writing import Context

THINK, CUE = "Think briefly first.\n", "\nAction:"


class Dialogue(NamedTuple):
    """What surrounded the replies of each episode."""

    opening: jax.Array  # int32[..., slots]
    messages: jax.Array  # int32[..., turns, slots]: what followed each reply, in the template
    text: Text | None  # [..., turns, ...]: what a JAX environment showed before each reply
    reward: jax.Array  # float32[..., turns]
    success: jax.Array  # bool[...]
    events: dict[str, jax.Array]  # bool[..., turns], by the name of the metric that counts them
    closing: jax.Array | None = None  # int32[..., slots]: the start of a Python game's last words, for reports

    @classmethod
    def blank(cls, script: Script, episodes: tuple[int, ...], text: Text | None, events: tuple[str, ...]) -> "Dialogue":
        turns = *episodes, script.turns
        opening, messages = (
            jnp.full(x, PAD, jnp.int32) for x in ((*episodes, script.opening), (*turns, script.message))
        )
        text = jax.tree.map(lambda x: jnp.zeros((*turns, *x.shape[1:]), x.dtype), text)
        flags = dict.fromkeys(events, jnp.zeros(turns, bool))
        return cls(opening, messages, text, jnp.zeros(turns), jnp.zeros(episodes, bool), flags)


class Talk(NamedTuple):
    """The conversations in progress."""

    context: Context
    start: jax.Array  # int32[episodes]: the tokens of the opening
    replies: Completions  # [episodes, turns, slots]
    messages: jax.Array  # int32[episodes, turns, slots]


def make_script(
    agent: WritingAgent, env: Environment, rollout: GroupSettings, opening: int, message: int, action: Sampling
) -> Script:
    """Lay out conversations whose messages, without the template, have at most so many tokens."""
    frame, turns = converser(agent).frame(), rollout.turns_in(env)
    return Script(
        frame=frame,
        turns=turns,
        window=rollout.window if (rollout.window or turns) < turns - 1 else None,
        opening=len(frame.opening) + opening + len(frame.to_reply),
        message=len(frame.to_message) + message + len(frame.to_reply),
        thought=dataclasses.replace(agent.sampling, max_tokens=rollout.thinking) if rollout.thinking else None,
        cue=tuple(encode(agent.backbone.tokenizer, CUE)) if rollout.thinking else (),
        action=action,
        constrained=rollout.constrained,
    )


def converser(agent: WritingAgent) -> Converses:
    if not isinstance(agent.backbone, Converses):
        raise ValueError("this model writes one reply, and cannot read on; give it the methods of models.Converses")
    return agent.backbone


def encode(tokenizer: Any, text: str) -> list[int]:
    """The tokens of a text that starts a line, or that continues one if it opens with whitespace."""
    return (
        tokenizer.encode(text) if text[:1].isspace() else tokenizer.encode(f"\n{text}")[len(tokenizer.encode("\n")) :]
    )


def begin(agent: WritingAgent, policy: Network, opening: jax.Array, group: int) -> Talk:
    """Read opening[prompts, slots], for `group` episodes of each."""
    script = cast(Script, agent.script)
    context = converser(agent).begin(agent.frozen, policy.adapters, opening, group, script.length)
    zeros = jnp.zeros((len(opening) * group, script.turns, script.reply))
    replies = Completions(jnp.full(zeros.shape, PAD, jnp.int32), zeros, zeros)
    return Talk(context, context.lengths, replies, jnp.full((*zeros.shape[:2], script.message), PAD, jnp.int32))


def speak(
    agent: WritingAgent, policy: Network, talk: Talk, turn: Any, heard: Any, playing: Any, options: Any, keys: jax.Array
) -> Talk:
    """Read the message heard[episodes, slots] since the last reply, and write this turn's where `playing`."""
    script, model, weights = cast(Script, agent.script), converser(agent), (agent.frozen, policy.adapters)
    playing, context = playing[:, None], talk.context
    messages = talk.messages.at[:, turn - 1].set(jnp.where(playing & (turn > 0), heard, PAD))
    seen = turn - np.arange(script.window or 1, 0, -1)
    blocks = jnp.where(seen[:, None] < 0, PAD, script.blocks(talk.replies.tokens[:, seen], messages[:, seen]))
    if script.window:  # a turn's keys and values depend on those that have now left the window, so it is read again
        context, unread = context._replace(lengths=talk.start), blocks.reshape(len(blocks), -1)
    else:
        unread = blocks[:, 0, script.thinking + len(script.cue) :]
    context = model.extend(*weights, context, compact(jnp.where(playing, unread, PAD), script.unread))

    thought_keys, action_keys = jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, turn)), out_axes=1)(keys)
    parts = []
    if script.thought:
        parts.append(model.reply(*weights, context, thought_keys, script.thought, playing[:, 0]))
        lead = script.blocks(parts[0].tokens, messages[:, 0, :0])
        context = model.extend(*weights, context, compact(lead, lead.shape[1]))
    if script.constrained:
        options = jnp.where(playing[..., None], options, PAD)
        parts.append(model.choose(*weights, context, action_keys, script.action, options))
    else:
        parts.append(model.reply(*weights, context, action_keys, script.action, playing[:, 0]))
    replies = jax.tree.map(lambda old, *new: old.at[:, turn].set(jnp.concatenate(new, axis=1)), talk.replies, *parts)
    return Talk(context, talk.start, replies, messages)
