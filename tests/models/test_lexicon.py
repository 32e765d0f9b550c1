"""Tokens assembled on the device equal those of the whole string."""

from dataclasses import dataclass

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.envs import LittleZoo, spell
from magellax.models import PAD, Lexicon
from magellax.models.builtin.tokenizer import PhraseTokenizer

ZOO = LittleZoo()
ZOO_TOKENIZER = PhraseTokenizer.fit(ZOO.phrases)
KEY = jax.random.key(0)


@dataclass(frozen=True)
class Characters:
    prefix: tuple[int, ...] = (1, 2)
    suffix: tuple[int, ...] = (0,)

    def encode(self, text):
        return [ord(character) for character in text]


PHRASES = ("", "a", "bc", "defg")
LEXICON = Lexicon.build(Characters(), PHRASES, lambda lengths: (2 * lengths.max(), lengths.max()))


def padded(tokens, length):
    return [*tokens, *[PAD] * (length - len(tokens))]


@jax.jit
@chex.assert_max_traces(n=1)
def assemble(prompt, candidate):
    parts = LEXICON.prompt(prompt), LEXICON.candidates(candidate), LEXICON.pair(prompt, candidate)
    return LEXICON.fits(prompt, candidate), parts


@given(*(st.lists(st.integers(0, 3), min_size=slots, max_size=slots) for slots in (4, 2)))
def test_any_phrases_that_fit_are_packed_and_framed(prompt, candidate):
    first, second = (Characters().encode(spell(PHRASES, ids)) for ids in (prompt, candidate))
    fits, parts = assemble(np.uint8(prompt), np.uint8(candidate))
    assert fits == (len(first) <= 8 and len(second) <= 4)
    if fits:
        wanted = padded([1, 2, *first, 0], 11), padded(second, 4), padded([1, 2, *first, *second, 0], 15)
        assert tuple(part.tolist() for part in parts) == wanted


@jax.jit
def replay(goals, choices):
    """The device's text and tokens before each choice [goals, steps], which counts among the candidates offered."""
    lexicon = Lexicon.build(ZOO_TOKENIZER, ZOO.phrases, ZOO.longest_text)

    def turn(state, choice):
        text = ZOO.render(state)
        tokens = lexicon.prompt(text.prompt), lexicon.candidates(text.candidates)
        return ZOO.step(state, choice % text.offered.sum(), KEY)[0], (text, *tokens, lexicon.fits(*text))

    return jax.vmap(lambda goal, choices: jax.lax.scan(turn, ZOO.reset(goal, KEY), choices)[1])(goals, choices)


def assert_tokens(prompt_tokens, candidate_tokens, prompt, actions):
    assert prompt_tokens.tolist() == padded(ZOO_TOKENIZER.encode(prompt), len(prompt_tokens)), prompt
    for row, action in zip(candidate_tokens, [*actions, *[""] * (len(candidate_tokens) - len(actions))], strict=True):
        assert row.tolist() == padded(ZOO_TOKENIZER.encode(action), len(row)), action


def test_random_play_of_little_zoo_tokenizes_as_whole_strings():
    rng = np.random.default_rng(0)
    goals = np.concatenate([np.asarray(ZOO.goal_space(name).rows)[:100] for name in ("25k", "unseen-objects")])
    played = jax.device_get(replay(goals, rng.integers(60, size=(200, ZOO.max_steps))))
    text, prompts, candidates, fits = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), played)
    assert fits.all()
    for prompt, actions, *tokens in zip(*text, prompts, candidates, strict=True):
        assert_tokens(*tokens, spell(ZOO.phrases, prompt), [spell(ZOO.phrases, action) for action in actions])


@pytest.mark.traces
def test_every_trace_tokenizes_as_its_recorded_strings(zoo_traces):
    goals = np.stack([ZOO.parse_goal(f"{trace['goal']}: {', '.join(trace['objects'])}") for trace in zoo_traces])
    episodes = [[trace, *trace["steps"]] for trace in zoo_traces]
    choices = np.zeros((len(goals), ZOO.max_steps + 1), np.int32)
    for row, episode in zip(choices, episodes, strict=True):
        row[: len(episode) - 1] = [episode[t]["actions"].index(then["action"]) for t, then in enumerate(episode[1:])]
    _, prompts, candidates, _ = jax.device_get(replay(goals, choices))
    for i, episode in enumerate(episodes):
        for t, now in enumerate(episode):
            prompt = f"Goal: {episode[0]['goal']}\n{now['observation']}\nAction: "
            assert_tokens(prompts[i, t], candidates[i, t], prompt, now["actions"])
