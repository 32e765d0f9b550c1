"""Number guessing, and the random lakes against Gymnasium's Frozen Lake."""

import gymnasium
import jax
import numpy as np
import pytest

from magellax.envs import make_env, spell
from magellax.envs.goals import rows_of
from magellax.envs.testing import check_environment

LAKE = make_env("random-lake")


@pytest.mark.parametrize("name", ["guess-number", "guess-number,highest=5,turns=2", "random-lake"])
def test_the_contract(name):
    check_environment(make_env(name))


def test_bisection_finds_every_number_within_five_turns():
    env = make_env("guess-number")
    step = jax.jit(env.step)
    for secret in range(1, 31):
        state, low, high = env.reset(env.parse_goal(f"number {secret}"), None), 1, 30
        assert spell(env.phrases, env.render(state).prompt) == "First guess?"
        for _ in range(5):
            state, outcome = step(state, (guess := (low + high) // 2) - 1, None)
            if outcome.done:
                break
            hint = spell(env.phrases, env.render(state).prompt)
            low, high = {f"Higher than {guess}": (guess + 1, high), f"Lower than {guess}": (low, guess - 1)}[hint]
        assert outcome.success and guess == secret


def test_a_lake_plays_as_gymnasiums_does():
    step, render, generator, wins = jax.jit(LAKE.step), jax.jit(LAKE.render), np.random.default_rng(0), 0
    for row in rows_of(LAKE.goal_space())[:100]:
        rows = LAKE.format_goal(row).replace("P", "S").split()
        theirs = gymnasium.make("FrozenLake-v1", desc=rows, is_slippery=False, max_episode_steps=8)
        state, cell, done = LAKE.reset(row, None), theirs.reset()[0], False
        while not done:
            assert "".join(spell(LAKE.phrases, render(state).prompt).split()[-4:]).index("P") == cell
            state, outcome = step(state, action := generator.integers(4), None)
            cell, reward, terminated, truncated, _ = theirs.step(action)
            done = terminated or truncated
            assert (outcome.reward, outcome.terminated, outcome.done) == (reward, terminated, done)
        wins += reward
    assert 10 < wins < 50


def test_every_lake_can_be_crossed_and_no_test_lake_trains():
    train, test = ({LAKE.format_goal(row) for row in rows_of(LAKE.goal_space(name))} for name in ("train", "test"))
    assert (len(train), len(test), len(train & test)) == (20_000, 2_000, 0)
    for lake in test:
        cells = {complex(x, y): symbol for y, row in enumerate(lake.split()) for x, symbol in enumerate(row)}
        reached = {cell for cell in cells if cells[cell] == "P"}
        for _ in range(8):
            reached |= {
                cell + move for cell in reached for move in (1, -1, 1j, -1j) if cells.get(cell + move, "H") != "H"
            }
        assert "G" in map(cells.get, reached)
