"""`magellax play` with no run: an episode that the user plays at the terminal."""

import contextlib
from typing import Any

import jax
import numpy as np

from magellax.engine.episodes import reset_key, step_keys
from magellax.envs import spell
from magellax.envs.gym_games import GymGames
from magellax.envs.written import BLANK, VerifiesAnswers, symbols
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import environment
from magellax.experiments.run.watching import one_of_each, verdict


def play_by_hand(name: str | None, goal: str | None, seed: int) -> None:
    env = environment(name or RunConfig.env)
    if goal is None:
        goals = one_of_each(env, env.goal_space(), seed)
        goal = goals[seed % len(goals)]
    if isinstance(env, VerifiesAnswers):
        return _answer_by_hand(env, env.parse_goal(goal))
    if isinstance(env, GymGames):
        return _converse_by_hand(env, env.parse_goal(goal))
    key, render, step = jax.random.key(np.uint32(seed)), jax.jit(env.render), jax.jit(env.step)
    state = jax.jit(env.reset)(env.parse_goal(goal), reset_key(key, 0))
    for number in range(env.max_steps):
        text = jax.device_get(render(state))
        print(f"\n{spell(env.phrases, text.prompt)}")
        offered = np.flatnonzero(text.offered)
        choice = _ask([spell(env.phrases, text.candidates[row]).strip() for row in offered])
        if choice is None:
            return None
        state, outcome = step(state, np.int32(offered[choice]), step_keys(key, 0, number)[1])
        if outcome.done:
            print(f"\n{verdict(bool(outcome.success), number + 1)}")
            break
    return None


def _answer_by_hand(env: Any, goal: np.ndarray) -> None:
    print(env.format_goal(goal))
    with contextlib.suppress(EOFError):
        answer = np.array([*symbols(env.alphabet, input("> ")), BLANK], np.int32)
        print(f"Reward {float(jax.jit(env.verify)(goal, answer)):g}.")


def _converse_by_hand(env: GymGames, goal: np.ndarray) -> None:
    (game,), (opening,) = env.start(goal[None], 1)
    print(opening)
    with contextlib.suppress(EOFError):
        while True:
            step = game.step(input("> "))
            print(f"{step.observation}\nReward {step.reward:g}.")
            if step.terminated or step.truncated:
                break


def _ask(candidates: list[str]) -> int | None:
    """Prompt for an action, and return its index, or None to quit."""
    answers: dict[str, int] = {}
    for place, candidate in enumerate(candidates):
        print(f"  {place + 1}. {candidate}")
        answers = {str(place + 1): place, candidate.lower(): place} | answers
    while True:
        try:
            answer = " ".join(input("> ").lower().split())
        except EOFError:
            return None
        if answer in answers or answer in ("q", "quit"):
            return answers.get(answer)
        print(f"Type a number from 1 to {len(candidates)}, an action's text, or q to quit.")
