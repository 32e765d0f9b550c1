"""The two trees of a run: the engine, which never changes, and the state, which is all that a checkpoint needs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar, cast

import jax
from flax import struct
from jax.sharding import Mesh

from magellax.engine.agent import Agent, AgentSettings, Network
from magellax.engine.batching import Batching, make_mesh
from magellax.engine.collectors.town.settings import MindSettings
from magellax.engine.collectors.town.setup import check_town, town_lexicon
from magellax.engine.curricula import Context, Curriculum, Frontier, Labels, SelfRegulated, Uniform, World
from magellax.engine.descriptions import check_description, count_matches, matches
from magellax.engine.episodes import play
from magellax.engine.estimator import Estimator, EstimatorState, describe, network_at, predict
from magellax.engine.learners import PPO, Learner, Rehearsal
from magellax.engine.rollout import RolloutSettings, goal_prompts
from magellax.engine.settings import check_settings
from magellax.engine.tuning import tune
from magellax.envs import Environment, GoalSpace
from magellax.envs.town import Town
from magellax.models import Backbone, Lexicon
from magellax.models.backbone import Weights
from magellax.models.device import Device

Function = TypeVar("Function", bound=Callable[..., Any])


class Metrics(NamedTuple):
    """Sums since they were last read. Category labels are used here for the log alone."""

    updates: jax.Array
    episodes: jax.Array  # int32[categories]
    successes: jax.Array  # int32[categories]
    scalars: dict[str, jax.Array]  # the losses and whatever else the learner logs


class TrainState(struct.PyTreeNode):
    policy: Network
    learner: Any
    estimator: EstimatorState
    curriculum: Any
    watchers: dict[str, Any]
    goals: GoalSpace
    collector: Any
    key: jax.Array  # raw key data, uint32[2]
    updates: jax.Array
    episodes: jax.Array
    metrics: Metrics
    finite: jax.Array  # false from the first non-finite loss on
    text_fits: jax.Array  # false once any text has been longer than the environment's stated bound


class Engine(struct.PyTreeNode):
    """An argument of the compiled step. Its leaves are the frozen weights, the lexicon and the traced settings."""

    env: Environment = struct.field(pytree_node=False)
    agent: Agent
    rollout: RolloutSettings
    learner: Learner
    estimator: Estimator
    curriculum: Curriculum
    watchers: dict[str, Curriculum]  # they see the same episodes as `curriculum`, and draw nothing
    mind: MindSettings | None = None  # in a town, and only there

    @classmethod
    def build(
        cls,
        env: Environment,
        backbone: Backbone,
        frozen: Weights,
        *,
        agent: AgentSettings | None = None,
        rollout: RolloutSettings | None = None,
        learner: Learner | None = None,
        estimator: Estimator | None = None,
        curriculum: Curriculum | None = None,
        watchers: Mapping[str, Curriculum] | None = None,
        mind: MindSettings | None = None,
        devices: Sequence[jax.Device] | Mesh | None = None,
        goals: GoalSpace | None = None,
        runs: int = 1,
        tuned_for: Device | None = None,
    ) -> "Engine":
        """Check the settings and join the parts. Several `devices` share every batch, as does a `make_mesh`.

        The last three affect only speed and memory. Buffers are sized for the text of `goals`, by default the
        environment's own, for so many `runs` in one program, and for `devices` unless `tuned_for` describes another.
        """
        if isinstance(env, Town):
            mind, rollout = mind or MindSettings(), rollout or RolloutSettings(steps=env.steps)
        parts: dict[str, Any] = {
            "rollout": rollout or RolloutSettings(),
            "learner": learner or (PPO() if mind else Rehearsal()),
            "estimator": estimator or Estimator(),
            "curriculum": curriculum or (Uniform() if mind else Frontier()),
        }
        agent, watchers = agent or AgentSettings(), dict(watchers or {})
        for group, settings in [("agent", agent), *parts.items(), *watchers.items()]:
            check_settings(group, settings)
        for name in (name for name, watcher in watchers.items() if watcher.regulates):
            raise ValueError(f"{name} chooses how the run learns, so it cannot only watch; make it the sampler")
        if mind is None:
            lexicon = Lexicon.build(backbone.tokenizer, env.phrases, env.longest_text)
        else:
            check_town(env, mind, parts["rollout"], [parts["curriculum"], *watchers.values()])
            lexicon = town_lexicon(env, mind, backbone)
        mesh = devices if isinstance(devices, Mesh) else make_mesh(devices or jax.local_devices()[:1])
        batching = Batching(agent.micro_batch or 1, mesh, device=tuned_for or Device.of(mesh.local_devices[0]))
        model = Agent(batching.place_frozen(frozen), lexicon, agent, backbone, batching)
        model = tune(model, parts["learner"], env, goals, runs=runs, pack=mind is None)
        model = model.replace(lexicon=batching.place(lexicon))
        return cls(env=env, agent=model, watchers=watchers, mind=mind, **parts)

    def check(self, goals: GoalSpace) -> None:
        """Refuse goals that a curriculum cannot serve, or of which a person has forbidden every one."""
        for curriculum in (self.curriculum, *self.watchers.values()):
            curriculum.check(goals)
        if not isinstance(self.curriculum, SelfRegulated):
            return
        for _, description in self.curriculum.stages:
            check_description(self.env, description)
        if self.curriculum.forbid and count_matches(self.env, goals, self.curriculum.forbid) == goals.size:
            raise ValueError(f"curriculum.forbid leaves none of the {int(goals.size):,} goals; forbid fewer")

    def context(self, state: TrainState, curriculum: Curriculum) -> Context:
        """What `curriculum` may see of the run."""
        env, agent = self.env, self.agent
        world = World(
            describe=lambda rows, old: describe(agent, network_at(state.estimator, old), goal_prompts(env, rows)),
            matches=partial(matches, env),
            mutate=getattr(env, "mutate", None),
        )
        return Context(
            goals=state.goals,
            updates=state.updates,
            refresh_due=state.updates % self.estimator.refresh_every == 0,
            queue_length=self.estimator.queue_length,
            predict=lambda rows, old: predict(agent, network_at(state.estimator, old), goal_prompts(env, rows)),
            play=lambda rows, key: play(env, agent, state.policy, rows, key).success,
            labels=Labels(env.categories, jax.vmap(env.category)) if curriculum.expert_knowledge else None,
            world=world if curriculum.regulates else None,
        )


def on_all_devices(function: Function) -> Function:
    """Let the devices of an engine, the function's first argument, share its model passes. It goes under `jit`."""

    @wraps(function)
    def spread(engine: Engine, *arguments: Any, **named: Any) -> Any:
        return engine.agent.batching.spread(lambda given, named: function(*given, **named), (engine, *arguments), named)

    return cast(Function, spread)
