"""The two trees of a run: the engine, which never changes, and the state, which is all that a checkpoint needs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar, cast

import chex
import jax
from flax import struct
from jax.sharding import Mesh

from magellax.engine.agent import Agent, AgentSettings, Network
from magellax.engine.batching import Batching, make_mesh
from magellax.engine.collectors import Actor, Collector, Episodic, GoalSource, default_collector
from magellax.engine.curricula import Context, Curriculum, Draws, GoalTools, Labels, Progress
from magellax.engine.curricula.descriptions import matches
from magellax.engine.estimator import Estimator, EstimatorState, describe, network_at, predict
from magellax.engine.learners import SIL, Learner
from magellax.engine.rollout import RolloutSettings
from magellax.engine.settings import check_settings
from magellax.engine.tallies import Sample, Tokens
from magellax.engine.text import goal_prompts
from magellax.engine.tuning import tune
from magellax.envs import Environment, GoalSpace
from magellax.envs.core import ladders_of
from magellax.models import Backbone, Lexicon
from magellax.models.backbone import Weights
from magellax.models.device import Device

Function = TypeVar("Function", bound=Callable[..., Any])

_DEFAULTS: dict[str, Any] = {
    "rollout": RolloutSettings(),
    "learner": SIL(),
    "estimator": Estimator(),
    "curriculum": Progress(),
}


class Metrics(NamedTuple):
    """Sums since they were last logged. Category labels are used here for the log alone."""

    updates: jax.Array
    episodes: jax.Array  # int32[categories]
    successes: jax.Array  # int32[categories]
    scalars: dict[str, jax.Array]  # whatever the learner logs. NaN if a checkpoint from before it was logged lacks it
    sample: Sample | None = None  # of written episodes


class TrainState(struct.PyTreeNode):
    """Everything that changes in training. A field named after a part of the engine holds that part's state."""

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
    tokens: Tokens


class Start(NamedTuple):
    """What a run starts from, beside its seed."""

    policy: Network | None = None
    estimator: Network | None = None
    examples: tuple[jax.Array, jax.Array] | None = None  # the tokens of prompts and their completions, to imitate


class Engine(struct.PyTreeNode):
    """An argument of the compiled step. Its leaves are the frozen weights, the lexicon and the traced settings."""

    env: Environment = struct.field(pytree_node=False)
    agent: Agent
    rollout: Any  # the collector's settings, such as `RolloutSettings`
    learner: Learner
    estimator: Estimator
    curriculum: Curriculum
    watchers: dict[str, Curriculum]  # they see the same episodes as `curriculum`, and draw nothing
    collector: Collector = struct.field(default_factory=Episodic)

    @classmethod
    def build(
        cls,
        env: Environment,
        backbone: Backbone,
        frozen: Weights,
        *,
        agent: AgentSettings | None = None,
        rollout: Any = None,
        learner: Learner | None = None,
        estimator: Estimator | None = None,
        curriculum: Curriculum | None = None,
        watchers: Mapping[str, Curriculum] | None = None,
        collector: Collector | None = None,
        devices: Sequence[jax.Device] | Mesh | None = None,
        goals: GoalSpace | None = None,
        runs: int = 1,
        tuned_for: Device | None = None,
    ) -> "Engine":
        """Check the settings and join the parts. Several `devices` share every batch, as does a `make_mesh`.

        The last three affect only speed and memory. Buffers are sized for the text of `goals`, by default the
        environment's own, for so many `runs` in one program, and for `devices` unless `tuned_for` describes another.
        """
        collector = collector or default_collector(env, learner)
        agent, watchers = agent or AgentSettings(), dict(watchers or {})
        setup = _with_defaults(collector)
        given = {"rollout": rollout, "learner": learner, "estimator": estimator, "curriculum": curriculum}
        defaults = _DEFAULTS | setup.defaults()
        parts: dict[str, Any] = {name: part or defaults[name] for name, part in given.items()}
        for group, settings in [("agent", agent), ("collector", collector), *parts.items(), *watchers.items()]:
            check_settings(group, settings)
        for name in (name for name, watcher in watchers.items() if watcher.regulates):
            raise ValueError(f"{name} chooses how the run learns, so it cannot only watch; make it the curriculum")
        setup.check(env, parts["rollout"], [parts["curriculum"], *watchers.values()])
        lexicon = setup.lexicon(env, backbone)

        mesh = devices if isinstance(devices, Mesh) else make_mesh(devices or jax.local_devices()[:1])
        batching = Batching(agent.micro_batch or 1, mesh, device=tuned_for or Device.of(mesh.local_devices[0]))
        model = Agent(batching.place_frozen(frozen), lexicon, agent, backbone, batching)
        model = tune(model, parts["learner"], env, goals, runs=runs, pack=setup.renders_text)
        model = model.replace(lexicon=batching.place(lexicon))
        if hasattr(parts["learner"], "wrap_agent"):
            model = parts["learner"].wrap_agent(model, env)
        model = setup.prepare(model, env, parts["rollout"], goals)
        return cls(env=env, agent=model, watchers=watchers, collector=collector, **parts)

    @property
    def curricula(self) -> tuple[Curriculum, ...]:
        """The curriculum, and then the watchers."""
        return self.curriculum, *self.watchers.values()

    @property
    def env_steps(self) -> int:
        """The environment steps of one update."""
        return self.rollout.env_steps(self.env)

    def check(self, goals: GoalSpace) -> None:
        """Refuse goals that a curriculum cannot serve."""
        for curriculum in self.curricula:
            curriculum.check(goals)
        self.curriculum.check_filters(self.env, goals)

    def actor(self, policy: Network, estimator: Network) -> Actor:
        return Actor(self.env, self.agent, self.rollout, policy, estimator, self.learner.q_values)

    def goal_source(self, state: TrainState) -> GoalSource:
        def draw(key: jax.Array, count: int) -> Draws:
            draws = self.curriculum.draw(state.curriculum, self.context(state, self.curriculum), key, count)
            chex.assert_tree_shape_prefix(draws, (count,))
            chex.assert_type(draws.index, int)
            return draws

        return GoalSource(state.goals, draw, any(one.reads_advantage for one in self.curricula))

    def context(self, state: TrainState, curriculum: Curriculum) -> Context:
        """What `curriculum` may see of the run."""
        env, agent, actor = self.env, self.agent, self.actor(state.policy, state.estimator.network)
        tools = GoalTools(
            describe=lambda rows, old: describe(agent, network_at(state.estimator, old), goal_prompts(env, rows)),
            matches=partial(matches, env),
            mutate=getattr(env, "mutate", None),
        )
        labels = Labels(env.categories, jax.vmap(env.category), ladders_of(env))
        value = getattr(self.collector, "value", None) if agent.has_critic else None
        return Context(
            goals=state.goals,
            updates=state.updates,
            refresh_due=state.updates % self.estimator.refresh_every == 0,
            queue_length=self.estimator.queue_length,
            predict=lambda rows, old: predict(agent, network_at(state.estimator, old), goal_prompts(env, rows)),
            play=lambda rows, key: self.collector.evaluate(actor, rows, key).success,
            labels=labels if curriculum.expert_knowledge else None,
            tools=tools if curriculum.regulates else None,
            value=value and partial(value, actor),
            tokens=lambda rows: agent.lexicon.prompt(goal_prompts(env, rows)),
        )


def build_lexicon(collector: Collector, env: Environment, backbone: Backbone) -> Lexicon:
    return _with_defaults(collector).lexicon(env, backbone)


def _with_defaults(collector: Collector) -> Collector:
    """What to ask for `Collector`'s optional members, which a user's class may not inherit."""
    return collector if isinstance(collector, Collector) else Collector()


def on_all_devices(function: Function) -> Function:
    """Shard the model passes of a function over the devices of its first argument, an engine. Apply it under `jit`."""

    @wraps(function)
    def spread(engine: Engine, *arguments: Any, **named: Any) -> Any:
        return engine.agent.batching.spread(lambda given, named: function(*given, **named), (engine, *arguments), named)

    return cast(Function, spread)
