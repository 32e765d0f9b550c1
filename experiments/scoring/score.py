"""`score`: what a run, an adapter or a base model achieves on a file of goals."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from magellax.engine import Engine, Network
from magellax.engine.agent import Agent
from magellax.engine.learners import GRPO
from magellax.engine.state import build_lexicon
from magellax.envs.problems import Problems
from magellax.envs.written import asks_once
from magellax.experiments.config import RunConfig, make_config
from magellax.experiments.config.choices import is_pretrained
from magellax.experiments.formatting import counted
from magellax.experiments.goals.answers import same_answer
from magellax.experiments.goals.overlap import forms_in
from magellax.experiments.goals.tokens import check_positions, warn_of_unknown_tokens
from magellax.experiments.parsing import local_path
from magellax.experiments.run.assembly import load_weights, plan_run
from magellax.experiments.run.goal_files import file_environment
from magellax.experiments.run.queries import goals_for
from magellax.experiments.run.stored import Run, check_seed
from magellax.experiments.run.transfer import trained_forms
from magellax.experiments.scenarios import PROBLEMS, SIMULATED
from magellax.experiments.scoring import attempts, measures
from magellax.experiments.scoring.attempts import Attempt
from magellax.experiments.storage.folder import Folder, warn

SAMPLES, MAX_SAMPLES = 4, 4096
_NOTE_SECONDS = 30
_OF_PROBLEMS = ("reward", "text")  # the settings that `score` takes beside those of sampling
_OF_SAMPLING = [f"learner.{name}" for name in ("max_tokens", "temperature", "top_k", "top_p", "stop", "success_reward")]


class _Task(NamedTuple):
    engine: Engine
    goals: list[str]
    policies: dict[str, Network]  # "model", and a run's "start"
    trained_on: int = 0  # of the goals


def score(
    model: Run | str | os.PathLike[str],
    goals: str | os.PathLike[str],
    *,
    samples: int = SAMPLES,
    seed: int = 0,
    completions: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    note: Callable[[str], None] = lambda message: None,
) -> dict[str, Any]:
    """Score a run from `load_run`, or a model by its id or folder, with `samples` attempts at each goal of a file.

    `settings` may have `reward`, any `text.*`, and the `learner.*` of sampling. A run's own are the defaults.
    Every attempt is written to the file `completions`, as JSON Lines. `note` is told of progress.
    """
    if not 1 <= samples <= MAX_SAMPLES:
        raise ValueError(f"samples must be between 1 and {MAX_SAMPLES:,}, but got {samples}")
    check_seed(seed)
    given = dict(settings or {})
    for name in (name for name in given if name.partition(".")[0] not in _OF_PROBLEMS and name not in _OF_SAMPLING):
        raise ValueError(f"scoring has no setting {name}; it takes reward, text.*, {', '.join(_OF_SAMPLING)}")
    file = None if completions is None else _writable(local_path(completions))
    task = _of_run(model, os.fspath(goals), given) if isinstance(model, Run) else _of_model(model, goals, given)
    if task.trained_on:
        warn(f"the run trained on {task.trained_on:,} of these {counted(len(task.goals), 'goal')}")

    env, tried = task.engine.env, dict[str, tuple[Any, Any]]()
    rows = np.stack([env.parse_goal(goal) for goal in task.goals])
    for name, policy in task.policies.items():
        progress = _Progress(note, len(rows), name)
        if asks_once(env):
            sampled = attempts.written(task.engine, policy, rows, samples, seed, progress.of("sampled"))
            tried[name] = (
                sampled,
                attempts.written(task.engine, policy, rows, 1, seed, progress.of("greedy"), greedy=True),
            )
        else:
            assert isinstance(model, Run)
            tried[name] = attempts.played(model, task.goals, samples, seed, progress.of("played")), []

    groups = np.array(env.categories)[np.asarray(jax.jit(jax.vmap(env.category))(rows))]
    if file is not None:
        Folder(file.parent).write(file.name, _lines(task.goals, groups.tolist(), tried))
    same = same_answer if isinstance(env, Problems) else str.__eq__
    found = {name: measures.by_goal(*both, same) for name, both in tried.items()}
    if np.isnan(found["model"]["pass@1"]).all():
        raise ValueError("the reward function returned None for every completion; give one that scores these problems")

    def summary(kept: np.ndarray) -> dict[str, Any]:
        own, *start = ({name: values[kept] for name, values in one.items()} for one in found.values())
        compared = {"start": measures.over_goals(*start), "gain": measures.gains(own, *start)} if start else {}
        return {"goals": int((~np.isnan(own["pass@1"])).sum()), **measures.over_goals(own), **compared}

    by_group = {name: summary(groups == name) for name in dict.fromkeys(groups.tolist())}
    return {"samples": samples, "trained_on": task.trained_on, **summary(np.ones(len(rows), bool)), "groups": by_group}


def _of_model(model: str | os.PathLike[str], goals: str | os.PathLike[str], given: Mapping[str, Any]) -> _Task:
    least = {"backbone.lora_layers": ("value",)} if is_pretrained(os.fspath(model)) else {}  # nothing will train
    config = make_config(PROBLEMS, {"model": os.fspath(model), "goals": goals, "text.held_out": 0, **least, **given})
    engine = load_weights(plan_run(config).engine, config)
    adapters = jax.jit(engine.agent.backbone.init_adapters)(engine.agent.frozen, jax.random.key(0))
    return _Task(engine, list(engine.env.texts), {"model": Network(adapters, None)})  # type: ignore[attr-defined]


def _of_run(run: Run, goals: str, given: dict[str, Any]) -> _Task:
    config, trained_on = run.config, 0
    if config.env == SIMULATED:
        raise ValueError("a simulated learner attempts nothing; `magellax predict` gives its estimates for a file")
    if config.env == PROBLEMS:
        whole = {"goals": goals, "goal_changes": (), "test_goals": None, "text.held_out": 0, "text.groups": ()}
        # The run's own file says nothing of this one's encoding, and a branch would read its parent's copy.
        config = RunConfig.from_settings(
            config.settings() | whole | {"text.encoding": None, "branch_from": None} | given
        )
        env, engine = file_environment(config), run.engine
        texts, trained_on = list(env.texts), len(forms_in(env).trained & trained_forms(run))
        lexicon = build_lexicon(engine.collector, env, engine.agent.backbone)
        warn_of_unknown_tokens(engine.agent.backbone.tokenizer, lexicon.tokens, warn)
        engine = engine.replace(env=env, agent=engine.agent.replace(lexicon=engine.agent.batching.place(lexicon)))
    else:
        reading = [given.get(name) for name in ("text.column", "text.encoding")]
        usable = ["text.column", "text.encoding", *(_OF_SAMPLING if asks_once(run.engine.env) else ())]
        for name in given.keys() - usable:
            raise ValueError(f"{name} does not apply to {config.env}; leave it out, or give --env problems")
        if not local_path(goals).exists() and goals != "-":
            raise ValueError(f"{goals} is not a file; give a file of goals, one on each line")
        config = RunConfig.from_settings(
            config.settings() | {name: given[name] for name in given.keys() & _OF_SAMPLING}
        )
        engine, texts = run.engine, list(dict.fromkeys(goals_for(config, [goals], *reading)))
    policies = {"model": run.state.policy}
    if asks_once(engine.env):
        engine = _sampling_as(config, engine)
        policies |= {"start": Network(run.state.learner.reference, None)} if run.is_trained_here else {}
    return _Task(engine, texts, policies, trained_on)


def _sampling_as(config: RunConfig, engine: Engine) -> Engine:
    old = engine.agent
    plain = Agent(old.frozen, old.lexicon, old.settings, old.backbone, old.batching)
    agent = cast(GRPO, config.learner).wrap_agent(plain, engine.env)
    check_positions(engine := engine.replace(agent=agent), config.text)
    return engine


def _writable(file: Path) -> Path:
    """Checked before hours of sampling."""
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        raise ValueError(f"{file} cannot be written; give --completions a file in a folder that exists")
    if file.exists():
        raise ValueError(f"{file} already exists; remove it, or give --completions another name")
    return file


def _lines(goals: Sequence[str], groups: Sequence[str], tried: Mapping[str, tuple[Any, Any]]) -> Iterator[str]:
    def line(policy: str, goal: int, sample: int | str, attempt: Attempt) -> str:
        given = {name: x for name, x in attempt._asdict().items() if x is not None or attempt.tokens is not None}
        return json.dumps({"goal": goals[goal], "group": groups[goal], "policy": policy, "sample": sample, **given})

    for policy, (sampled, greedy) in tried.items():
        for goal, own in enumerate(sampled):
            each: list[tuple[Any, Attempt]] = [
                *enumerate(own),
                *(("greedy", one) for one in (greedy[goal] if greedy else ())),
            ]
            yield from (line(policy, goal, *one) + "\n" for one in each)


class _Progress:
    def __init__(self, note: Callable[[str], None], total: int, policy: str) -> None:
        self._note, self._total, self._policy, self._at = note, total, policy, time.monotonic()

    def of(self, what: str) -> attempts.Done:
        counts = []

        def done(count: int) -> None:
            counts.append(count)
            if time.monotonic() > self._at + _NOTE_SECONDS:
                self._at = time.monotonic()
                self._note(f"{self._policy}, {what}: {sum(counts):,} of {counted(self._total, 'goal')}")

        return done
