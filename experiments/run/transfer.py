"""Moving a run's weights to another environment, to train on from them or to evaluate them there."""

from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from magellax.engine import Engine, Network
from magellax.engine.checkpoint import Restored
from magellax.engine.completions import GroupSettings
from magellax.engine.state import Start
from magellax.engine.step import untaught_state
from magellax.envs.written import asks_once
from magellax.experiments.config import RunConfig, make_config
from magellax.experiments.config.choices import environment, is_pretrained
from magellax.experiments.formatting import counted
from magellax.experiments.goals.overlap import forms_in
from magellax.experiments.run.assembly import worked_examples
from magellax.experiments.run.goal_files import file_environment
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.stored import Run, load_run
from magellax.experiments.scenarios import PROBLEMS, SIMULATED, is_game
from magellax.experiments.storage.folder import is_run, warn
from magellax.models.heads import Head

_SAMPLING = ("temperature", "top_k", "top_p", "stop")
_CONVERSING = ("window", "thinking", "constrained", "list_actions")


def inherited(config: RunConfig, engine: Engine) -> tuple[Start, dict[str, Any]]:
    """The weights of the run `config.init_from` for this engine, and the entry `init_from` of the new config.json."""
    model = config.model if is_pretrained(config.model) else None  # it may have moved since
    source = load_run(str(config.init_from), model, config.checkpoint)
    if (tested := forms_in(engine.env).tested) and (seen := tested & trained_forms(source)):
        warn(f"{source.folder} trained on {counted(len(seen), 'goal')} of this run's split test, which flatters it")
    return _weights_of(source, engine), {"folder": str(source.folder), "episodes": int(source.state.episodes)}


def trained_forms(run: Run) -> set[str]:
    """The problems that its weights have seen, in any run of their descent that is still there. See `overlap`."""
    if isinstance(run, _Moved):
        return trained_forms(run.source)
    config = run.config
    own = forms_in(file_environment(config, run.folder, training=False) if config.env == PROBLEMS else None)
    seen = own.trained | {one.form for one in worked_examples(config, run.folder, training=False)} - own.tested
    earlier = config.init_from or config.branch_from
    return seen | (trained_forms(load_run(earlier)) if earlier and is_run(Path(earlier)) else set())


def _weights_of(source: Run, engine: Engine) -> Start:
    """On the host, so that the source's model can be freed. A head of another shape, or of none, starts afresh."""
    agent, theirs, state = engine.agent, source.engine.agent, source.state

    def moved(network: Network, head: Head) -> Network:
        adapters = jax.device_get(network.adapters)
        if adopted := getattr(agent.backbone, "adopted", None):  # the two may be on different devices
            adapters = adopted(jax.device_get(agent.frozen), theirs.backbone, jax.device_get(theirs.frozen), adapters)
        fresh = jax.jit(lambda key: agent.init_network(head, key))(jax.random.key(0))
        if _shapes(adapters) != _shapes(fresh.adapters):
            raise ValueError(f"the weights of {source.folder} do not fit its model as this environment loads it")
        # A simulated policy's head is no weight, but its true competence.
        fits = _shapes(network.head) == _shapes(fresh.head) and isinstance(fresh.head, dict)
        return jax.device_get(Network(adapters, network.head if fits else fresh.head))

    return Start(moved(state.policy, agent.critic_head), moved(state.estimator.network, agent.competence_head))


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(tree)}


def elsewhere(run: Run, given: dict[str, Any]) -> Run:
    """The run's agent, as it is, in the environment `given["env"]`. Its learner decides whether it writes."""
    old, env = run.config.settings(), given["env"]
    if SIMULATED in (env, old["env"]):
        raise ValueError("a simulated learner has no policy to take to another environment; leave --env out")
    kept = {name: old[name] for name in old if name.partition(".")[0] in ("agent", "evaluation")}
    kept |= {"learner": old["learner"], "curriculum": "uniform", "seed": old["seed"], "init_from": run.folder}
    once = env == PROBLEMS or asks_once(environment(env))
    if isinstance(run.config.rollout, GroupSettings):
        alike = once == asks_once(run.engine.env)
        kept |= {f"learner.{name}": old[f"learner.{name}"] for name in (*_SAMPLING, *["max_tokens"] * alike)}
        if alike and not (once or is_game(env) or is_game(old["env"])):
            kept |= {f"rollout.{name}": old[f"rollout.{name}"] for name in _CONVERSING}
    elif once or is_game(env):
        raise ValueError(f"{run.folder} chooses its actions, and {env} needs them written; give another --env")
    del kept["evaluation.held_out"]  # the other environment may hold none out
    moved = _Moved(run.folder, make_config("default", kept | {"model": old["model"]} | given), run.checkpoint)
    vars(moved)["source"] = run
    return moved


class _Moved(Run):
    is_trained_here = False
    source: Run

    @cached_property
    def _programs(self) -> Programs:
        return Programs(self.config, training=False)

    @cached_property
    def _restored(self) -> Restored:
        engine, goals = self.engine, self._programs.plan.goals[0]
        state = untaught_state(engine, goals, np.uint32(self.config.seed), _weights_of(self.source, engine))
        return Restored(engine.agent.batching.place(state.replace(episodes=np.int32(self.source.state.episodes))), {})
