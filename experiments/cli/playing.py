"""`magellax play`: an episode by hand, or a trained agent's."""

import contextlib
import secrets
from typing import Any

import jax
import numpy as np

from magellax.engine.episodes import reset_key, step_keys
from magellax.engine.evaluation import build_suite
from magellax.envs import Environment, GoalSpace, spell
from magellax.envs.written import BLANK, VerifiesAnswers, symbols
from magellax.experiments.cli import following
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import environment
from magellax.experiments.run.stored import Run, check_seed
from magellax.experiments.scenarios import is_town
from magellax.experiments.storage.metrics import IMPOSSIBLE


def play_by_hand(name: str | None, goal: str | None, seed: int | None) -> None:
    env, seed = environment(name or RunConfig.env), _seed(seed)
    if goal is None:
        goals = _one_of_each(env, env.goal_space(), seed)
        goal = goals[seed % len(goals)]
    if isinstance(env, VerifiesAnswers):
        return _answer_by_hand(env, env.parse_goal(goal))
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
            print(f"\n{_verdict(bool(outcome.success), number + 1)}")
            break
    return None


def watch(run: Run, goal: str | None, seed: int | None) -> None:
    seed = _seed(seed)
    if run.config.mind is not None:
        _check_goal(run.config.env, goal)
        print(*following.tell(run.follow(seed)), sep="\n")
        return
    for episode in run.play([goal] if goal is not None else _one_of_each(run.engine.env, run.state.goals, seed), seed):
        print(f"=== {episode['goal']}\n")
        for step in episode["steps"]:
            print(f"{step['prompt']} {step['action']}\n")
        if episode["success"] is not None:
            print(f"{_verdict(episode['success'], len(episode['steps']))}\n")


def watch_untrained(env: str | None, model: str, goal: str | None, seed: int | None) -> None:
    if env is None or not is_town(env):
        raise ValueError(
            "--model finds the model of a run, or drives a town's agents; give the run's folder, or --env zombies"
        )
    _check_goal(env, goal)
    print(*following.tell(following.untrained_world(env, model, _seed(seed))), sep="\n")


def _answer_by_hand(env: Any, goal: np.ndarray) -> None:
    print(env.format_goal(goal))
    with contextlib.suppress(EOFError):
        answer = np.array([*symbols(env.alphabet, input("> ")), BLANK], np.int32)
        print(f"Reward {float(jax.jit(env.verify)(goal, answer)):g}.")


def _check_goal(town: str, goal: str | None) -> None:
    if goal is not None:
        environment(town).parse_goal(goal)


def _seed(seed: int | None) -> int:
    seed = secrets.randbits(32) if seed is None else seed
    check_seed(seed)
    return seed


def _one_of_each(env: Environment, goals: GoalSpace, seed: int) -> list[str]:
    """Sample one goal from each feasible category."""
    suite, generator = build_suite(env, goals, {"train": 256}), np.random.default_rng(seed)
    groups = [suite.rows[members] for name, members in suite.groups.items() if name != f"train/{IMPOSSIBLE}"]
    return [env.format_goal(generator.choice(rows)) for rows in groups]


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


def _verdict(success: bool, steps: int) -> str:
    return f"{'Goal reached' if success else 'Goal not reached'} after {steps} step{'s' if steps > 1 else ''}."
