"""Plays a JAX environment by writing. Its text becomes messages, and each reply is matched to a candidate."""

import dataclasses
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine import conversation
from magellax.engine.agent import Network
from magellax.engine.buffers import where_rows
from magellax.engine.completions import GroupSettings, WritingAgent
from magellax.engine.conversation import THINK, Dialogue, Talk, encode
from magellax.engine.script import Script
from magellax.engine.text import first_text, render
from magellax.envs import Environment, GoalSpace, Text
from magellax.models import PAD, Backbone, Completions, Lexicon
from magellax.models.device import bounded_loop
from magellax.models.lexicon import compact
from magellax.models.pretrained.blocks import max_over_vmap

INVALID, OUT_OF_TURNS = "invalid_actions", "out_of_turns"
WORDS = _REFUSAL, _CHOOSE, _COMMA, _END = "That is no action.\n", "Reply with one of these actions:", ",", ".\n"
_SLACK = 2  # tokens beyond the longest candidate's, for another spelling of it
_BASE = 1_000_003  # of the polynomial hash


class _Loop(NamedTuple):
    turn: jax.Array
    states: Any
    playing: jax.Array  # bool[episodes]
    talk: Talk
    dialogue: Dialogue


def lexicon(env: Environment, backbone: Backbone) -> Lexicon:
    """Every phrase, and then every phrase without the space before it, as it is when it opens a message."""

    def longest_text(lengths: np.ndarray) -> tuple[int, int]:
        usual, bare = np.split(lengths, 2)
        one_bare = np.add(env.longest_text(usual), np.maximum(bare - usual, 0).max())
        prompt, candidate = np.minimum(one_bare, env.longest_text(np.maximum(usual, bare)))
        return prompt, candidate

    own = backbone.tokenizer
    tokenizer: Any = SimpleNamespace(prefix=own.prefix, suffix=own.suffix, encode=partial(encode, own))
    return Lexicon.build(tokenizer, [*env.phrases, *(phrase.lstrip() for phrase in env.phrases)], longest_text)


def script(agent: WritingAgent, env: Environment, rollout: GroupSettings, goals: GoalSpace) -> Script:
    def slots(goals: GoalSpace) -> list[jax.Array]:
        text = first_text(env, goals.at(jnp.zeros(1, jnp.int32)))
        return [_message(agent, env, rollout, text, refused) for refused in (None, jnp.zeros(1, bool))]

    sampling, longest = agent.sampling, agent.lexicon.candidate_length + 1  # with its stop
    if sampling.max_tokens < longest:
        raise ValueError(f"an action may take {longest} tokens with its end; raise learner.max_tokens to that")
    stops = dict.fromkeys([*sampling.stops, *getattr(agent.backbone.tokenizer, "line_ends", ())])
    free = dataclasses.replace(sampling, max_tokens=min(longest + _SLACK, sampling.max_tokens), stops=tuple(stops))
    action = dataclasses.replace(sampling, max_tokens=longest) if rollout.constrained else free
    opening, message = (tokens.shape[1] for tokens in jax.eval_shape(slots, goals))
    return conversation.make_script(agent, env, rollout, opening, message, action)


def blank(agent: WritingAgent, env: Environment, rows: jax.Array, episodes: tuple[int, ...]) -> Dialogue:
    text = jax.eval_shape(partial(first_text, env), rows)
    return Dialogue.blank(cast(Script, agent.script), episodes, text, (INVALID, OUT_OF_TURNS))


def play(
    agent: WritingAgent, env: Environment, rollout: GroupSettings, policy: Network, rows: Any, key: Any, group: int
) -> tuple[Completions, Dialogue]:
    """Play `group` episodes of each goal, all from one start. Every array begins with [goals, group]."""
    script = cast(Script, agent.script)
    frame = script.frame

    def in_template(before: tuple[int, ...], tokens: jax.Array, slots: int) -> jax.Array:
        return compact(jnp.hstack([_each(before, tokens), tokens, _each(frame.to_reply, tokens)]), slots)

    def one_turn(keys: jax.Array, loop: _Loop) -> _Loop:
        turn, states, playing, talk, past = loop
        text, (talk_keys, step_keys) = render(env, states), keys
        message = _message(agent, env, rollout, text, past.events[INVALID][:, turn - 1])
        heard, offered = in_template(frame.to_message, message, script.message), options(agent, env, text)
        talk = conversation.speak(agent, policy, talk, turn, heard, playing, offered, talk_keys)
        action, valid = match(agent, talk.replies.tokens[:, turn, script.thinking :], offered)
        stepped, outcome = jax.vmap(env.step)(states, action, jax.vmap(jax.random.fold_in, (0, None))(step_keys, turn))

        moved = playing & valid
        timed_out = jnp.where(moved & outcome.done, outcome.truncated, playing & (turn == script.turns - 1))
        now = text, jnp.where(moved, outcome.reward, 0), {INVALID: playing & ~valid, OUT_OF_TURNS: timed_out}
        earlier = past.text, past.reward, past.events
        text, reward, events = jax.tree.map(lambda old, new: old.at[:, turn].set(new), earlier, now)
        past = past._replace(text=text, reward=reward, success=past.success | moved & outcome.success, events=events)
        return _Loop(turn + 1, where_rows(moved, stepped, states), playing & ~(moved & outcome.done), talk, past)

    def continues(loop: _Loop) -> jax.Array:
        return (loop.turn < script.turns) & (max_over_vmap(loop.playing.sum()) > 0)

    def some(batch: tuple[jax.Array, jax.Array]) -> tuple[Completions, Dialogue]:
        rows, keys = (
            batch[0],
            jax.vmap(partial(jax.random.split, num=1 + 2 * group))(jax.random.wrap_key_data(batch[1])),
        )
        states = jax.vmap(env.reset)(rows, keys[:, 0])
        opening = in_template(frame.opening, _message(agent, env, rollout, render(env, states), None), script.opening)
        talk, episodes = conversation.begin(agent, policy, opening, group), len(rows) * group
        states, opening = jax.tree.map(lambda x: jnp.repeat(x, group, axis=0), (states, opening))
        loop = _Loop(jnp.int32(0), states, jnp.ones(episodes, bool), talk, blank(agent, env, rows, (episodes,)))
        with bounded_loop(script.turns):
            loop = jax.lax.while_loop(continues, partial(one_turn, keys[:, 1:].reshape(episodes, 2).T), loop)
        played = loop.talk.replies, loop.dialogue._replace(opening=opening, messages=loop.talk.messages)
        return jax.tree.map(lambda x: x.reshape(len(rows), group, *x.shape[1:]), played)

    keys = jax.random.key_data(jax.random.split(key, len(rows)))
    return agent.sampling_split(group).batching.map(some, (rows, keys))


def options(agent: WritingAgent, env: Environment, text: Text) -> jax.Array:
    """int32[..., candidates, action slots]: each candidate as a reply, with its stop. Padding is all `PAD`."""
    script = cast(Script, agent.script)
    opens = script.frame.to_reply and not script.thought
    tokens = agent.lexicon.candidates(_bare(env, text.candidates) if opens else text.candidates)
    # A model may have several stops, and expects the one with which its template ends a reply.
    end = next(token for token in (*script.frame.to_message[:1], *script.action.stops) if token in script.action.stops)
    stop = jnp.where(text.offered[..., None], end, PAD)
    return compact(jnp.concatenate([tokens, stop], axis=-1), script.action.max_tokens)


def match(agent: WritingAgent, replies: jax.Array, offered: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The candidate that each of replies[episodes, slots] spells, and whether there is one.

    Case, whitespace and a closing full stop do not count, unless they tell two candidates apart.
    """
    script, score = cast(Script, agent.script), 2 * (offered == replies[:, None]).all(axis=-1)
    if not script.constrained:
        table = jnp.asarray(_hashes(cast(Any, agent.backbone.tokenizer), script.action.stops))
        written, wanted = (_spelled(table[tokens]) for tokens in (replies[:, None], offered))
        score += 2 * (written == wanted) + (written == wanted * np.uint32(_BASE) + ord("."))
    score *= offered[..., 0] != PAD
    return score.argmax(axis=-1), score.any(axis=-1)


def preamble(env: Environment, rollout: GroupSettings) -> str:
    """What the first message starts with."""
    rules = getattr(env, "instructions", "") if rollout.list_actions != "never" else ""
    return f"{rules}\n" * bool(rules) + THINK * bool(rollout.thinking)


def _message(agent: WritingAgent, env: Environment, rollout: GroupSettings, text: Text, refused: Any) -> jax.Array:
    """The tokens [episodes, slots] that show a text, with `PAD` in between. `refused` is None for the opening."""
    lexicon, first = agent.lexicon, refused is None

    def words(phrase: str, shown: Any = True) -> jax.Array:
        return jnp.where(shown, _each(encode(agent.backbone.tokenizer, phrase), text.prompt), PAD)

    parts = [words(preamble(env, rollout))] if first else []
    if not (first or rollout.constrained):
        parts.append(words(_REFUSAL, refused[:, None]))
    if rollout.list_actions == "always" or (first and rollout.list_actions == "first"):
        later = text.offered & (jnp.cumsum(text.offered, axis=1) > 1)
        commas = jnp.where(later[..., None], words(_COMMA)[:, None], PAD)
        listed = jnp.concatenate([commas, lexicon.candidates(text.candidates)], axis=-1)
        parts += [words(_CHOOSE), listed.reshape(len(listed), -1), words(_END)]
    plain = lexicon.replace(candidate_length=lexicon.prompt_length)  # with none of the tokenizer's special tokens
    return jnp.hstack([*parts, plain.candidates(_bare(env, text.prompt))])


def _each(tokens: Any, rows: jax.Array) -> jax.Array:
    return jnp.broadcast_to(np.array(tokens, np.int32), (len(rows), len(tokens)))


def _bare(env: Environment, phrases: jax.Array) -> jax.Array:
    """Swap the first phrase of each text for the same without its space."""
    return phrases.astype(jnp.int32) + len(env.phrases) * ((phrases != 0) & (jnp.cumsum(phrases != 0, axis=-1) == 1))


@lru_cache(maxsize=4)
def _hashes(tokenizer: Any, stops: tuple[int, ...]) -> np.ndarray:
    """uint32[tokens + 1, 2]: the hash of each token's letters, and `_BASE` to their number. `PAD` reads the last."""

    def hashed(token: int) -> tuple[int, int]:
        text = "".join(tokenizer.decode([token]).casefold().split())
        codes = [0x110000 + token] if "\N{REPLACEMENT CHARACTER}" in text else list(map(ord, text))  # part of a letter
        return sum(code * _BASE**power for power, code in enumerate(codes[::-1])) % 2**32, _BASE ** len(codes) % 2**32

    table = np.array([*map(hashed, range(tokenizer.size)), (0, 1)], np.uint32)
    table[list(stops)] = table[PAD]
    return table


def _spelled(hashes: jax.Array) -> jax.Array:
    """The hash of a text, from hashes[..., tokens, 2]. It does not depend on where the tokens are cut."""
    total = jnp.zeros(hashes.shape[:-2], jnp.uint32)
    for token in jnp.unstack(hashes, axis=-2):
        total = total * token[..., 1] + token[..., 0]
    return total
