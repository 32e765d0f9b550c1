"""`RunConfig`, and its flat form: a mapping from dotted names to values, as in presets, flags and JSON."""

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_type_hints

from magellax.engine import AgentSettings, Estimator, GroupSettings, MindSettings, RolloutSettings, WorldSettings
from magellax.engine.curricula import CURRICULA, Curriculum, Progress
from magellax.engine.learners import GRPO, LEARNERS, SIL, Learner
from magellax.engine.settings import check_settings, static
from magellax.envs.core import Environment, splits_of
from magellax.experiments.config.choices import backbone_class, curriculum_class, learner_class, name_of
from magellax.experiments.config.values import typed_value
from magellax.experiments.goals import TextSettings
from magellax.experiments.parsing import whole_number
from magellax.experiments.presets import EXECUTION, PLACEMENT
from magellax.experiments.scenarios import FROM_FILE, PROBLEMS, SIMULATED, is_town
from magellax.experiments.storage import migration
from magellax.experiments.storage.budget import CLOCKS, EPISODES, STEPS, Budget
from magellax.experiments.suggestions import suggest
from magellax.models import BackboneLoader
from magellax.models.builtin import BuiltinSettings, DecoderSettings
from magellax.models.pretrained import PretrainedSettings

RESUMABLE = frozenset({*CLOCKS, *EXECUTION})
"""The settings that may change on resuming: they affect a run's length and execution, not the experiment."""
_EVALUATIONS = 20  # in a budget of steps, unless their interval is given


@dataclass(frozen=True)
class EvaluationSettings:
    """When the policy is evaluated, and on how many goals."""

    every: int = static(5000)
    """Training episodes between evaluations. With --env-steps it is steps, by default a twentieth of them."""
    train: int = static(256, high=100_000)
    """Episodes for each category of the training goals. Mastery is only declared with 256 or more."""
    held_out: int = static(64, low=0, high=100_000)
    """Episodes for each category of each held-out split."""

    def counts(self, env: Environment) -> dict[str, int]:
        return {split: self.train if split == "train" else self.held_out for split in splits_of(env)}


class Origin(NamedTuple):
    """How a config was made, which decides how it continues a stored run."""

    preset: str | None
    given: frozenset[str]  # the names of the settings that the user gave


class GoalChange(NamedTuple):
    at: int  # on the run's clock
    kind: str  # "replace", "extend" or "shift"
    goals: str  # a goal set's name, or a shift's

    @classmethod
    def parse(cls, text: str) -> "GoalChange":
        match = re.fullmatch(r"(\d+(?:_\d+)*|\d+(?:\.\d+)?[eE]\d+):(replace|extend|shift):(.+)", text)
        if not match:
            raise ValueError(
                f"the goal change {text!r} is not EPISODES:replace:SET or EPISODES:extend:SET, nor EPISODES:shift:NAME"
            )
        return cls(whole_number(match[1]), match[2], match[3])


@dataclass(frozen=True)
class RunConfig:
    """Everything that decides a run. `make_config` builds one; `magellax train --help` describes the fields."""

    env: str = "little-zoo"
    goals: str | None = None
    model: str = "small"
    episodes: int | None = static(100_000, high=2_000_000_000)
    env_steps: int | None = static(None, high=2_000_000_000)
    seed: int = static(0, low=0, high=2**32 - 1)
    goal_changes: tuple[str, ...] = ()
    branch_from: str | None = None
    platform: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    devices: int | None = static(None, high=1024)
    frozen_shards: int | None = static(None, high=1024)
    deterministic: bool = False
    checkpoint_seconds: float = static(60.0, low=0)
    wandb: str | None = None

    backbone: BuiltinSettings | DecoderSettings | PretrainedSettings | BackboneLoader = field(
        default_factory=BuiltinSettings
    )
    agent: AgentSettings = field(default_factory=AgentSettings)
    rollout: RolloutSettings | GroupSettings | WorldSettings = field(default_factory=RolloutSettings)
    learner: Learner = field(default_factory=SIL)
    estimator: Estimator = field(default_factory=Estimator)
    curriculum: Curriculum = field(default_factory=Progress)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    text: TextSettings = field(default_factory=TextSettings)
    watchers: tuple[Curriculum, ...] = ()
    mind: MindSettings | None = None  # set only for a town
    quick_compile: bool = False
    reward: str | None = None
    keep_checkpoints: int = static(2)
    keep_every: int | None = static(None)
    keep_best: bool | None = None
    checkpoint: int | Literal["best"] | None = static(None, low=0)
    init_from: str | None = None
    test_goals: str | None = None
    supervised: str | None = None
    origin: Origin | None = field(default=None, init=False, compare=False, repr=False)  # `replace` drops it

    def __post_init__(self) -> None:
        try:
            check_settings("", self)
        except ValueError as error:
            raise ValueError(str(error).removeprefix(".")) from None
        if (self.episodes is None) == (self.env_steps is None):
            raise ValueError("a run has one budget; give exactly one of --episodes and --env-steps")
        for group, settings in self.groups().items():
            check_settings(group, settings)
        if type(self.backbone) is not backbone_class(self.model):
            raise ValueError(f"the model {self.model} needs a {backbone_class(self.model).__name__} as its backbone")
        if is_town(self.env) != (self.mind is not None):
            raise ValueError("zombies and party need a MindSettings as their mind, and no other environment takes one")
        if type(self.rollout) is not (kind := rollout_class(self.env, type(self.learner))):
            raise ValueError(f"{name_of(self.learner)} in {self.env} needs a {kind.__name__} as its rollout")
        if self.reward is not None and self.env != PROBLEMS:
            raise ValueError(
                f"a reward function scores a file of problems, and {self.env} has its own; give --env problems"
            )
        if self.checkpoint is not None and not (self.branch_from or self.init_from):
            raise ValueError("checkpoint says where a run starts; give --branch-from or --init-from, or leave it out")
        if self.branch_from and self.init_from:
            raise ValueError("a branch has its parent's weights already; give --branch-from or --init-from, not both")
        if self.test_goals is not None and self.env not in FROM_FILE:
            raise ValueError(f"test_goals is for a run on a file, and {self.env} has its own splits; leave it out")
        if self.test_goals is not None and self.text.held_out:
            raise ValueError("test_goals and text.held_out would both fill the split test; leave one out")
        if self.test_goals is not None and not self.evaluation.held_out:
            raise ValueError("no goal of test_goals would be evaluated; raise evaluation.held_out above 0")
        if self.supervised is not None and not getattr(self.learner, "supervised_steps", 0):
            raise ValueError("supervised needs --learner grpo, with learner.supervised_steps above 0")
        if len(self.watch) < len(self.watchers):
            raise ValueError("watch names a curriculum twice; name each once")
        for name in (name for name, watcher in self.watch.items() if watcher.regulates):
            raise ValueError(f"{name} chooses how the run learns, so it cannot only watch; make it the --curriculum")
        times = [0, *(change.at for change in self.changes), self.budget.length]
        if times != sorted(set(times)):
            end = f"{self.budget.clock} ({times[-1]:,})"
            raise ValueError(f"goal_changes must be in rising order, each above 0 and below {end}")

    @property
    def budget(self) -> Budget:
        return Budget.of(vars(self).get)

    @property
    def watch(self) -> dict[str, Curriculum]:
        return {name_of(watcher): watcher for watcher in self.watchers}

    @property
    def changes(self) -> tuple[GoalChange, ...]:
        return tuple(map(GoalChange.parse, self.goal_changes))

    def with_origin(self, origin: Origin) -> "RunConfig":
        object.__setattr__(config := dataclasses.replace(self), "origin", origin)
        return config

    def anywhere(self) -> "RunConfig":
        """Return this config with the `PLACEMENT` settings at their defaults."""
        defaults = RunConfig()
        return dataclasses.replace(self, **{name: getattr(defaults, name) for name in PLACEMENT})

    def groups(self) -> dict[str, Any]:
        """Return each nested settings object, keyed by its prefix."""
        watchers = {f"watch.{name}": watcher for name, watcher in self.watch.items()}
        return {group: getattr(self, group) for group in GROUPS} | watchers | ({"mind": self.mind} if self.mind else {})

    def traced(self) -> set[str]:
        """Return the names of the traced settings, which change without a recompile."""
        return {
            f"{group}.{field.name}"
            for group, settings in self.groups().items()
            if group.partition(".")[0] in ("learner", "estimator", "curriculum", "watch")
            for field in dataclasses.fields(settings)
            if field.metadata.get("pytree_node", True) and field.type in (float, "float", float | None)
        }

    def settings(self) -> dict[str, Any]:
        """Every setting under its dotted name."""
        chosen = {"curriculum": name_of(self.curriculum), "learner": name_of(self.learner), "watch": tuple(self.watch)}
        flat = {name: getattr(self, name) for name in PLAIN} | chosen
        for group, settings in self.groups().items():
            flat |= group_settings(group, settings)
        return flat

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "RunConfig":
        """The inverse of `settings`. A missing name takes its default, and an unknown one is a ValueError."""
        chosen = read_choices(settings)
        classes = group_classes(chosen)
        kinds = setting_types(classes)
        for name in settings:
            if name not in kinds:
                raise ValueError(explain_unknown(name, chosen))
        values = {name: typed_value(name, value, kinds[name]) for name, value in settings.items()}
        if (steps := values.get(STEPS)) is not None:
            values = {EPISODES: None, "evaluation.every": -(-steps // _EVALUATIONS)} | values

        def build(group: str) -> Any:
            names = {f"{group}.{field.name}": field.name for field in dataclasses.fields(classes[group])}
            return classes[group](**{field: values[name] for name, field in names.items() if name in values})

        return cls(
            **{name: values[name] for name in PLAIN if name in values},
            **{group: build(group) for group in GROUPS},
            watchers=tuple(build(f"watch.{name}") for name in chosen["watch"]),
            mind=build("mind") if "mind" in classes else None,
        )

    def to_json(self) -> str:
        return json.dumps(self.settings(), indent=2)

    @classmethod
    def from_json(cls, text: str) -> "RunConfig":
        settings = json.loads(text)
        if not isinstance(settings, dict):
            raise ValueError("settings in JSON must be one object, from dotted names to values")
        return cls.from_settings(migration.settings(settings))


GROUPS = ("backbone", "agent", "rollout", "learner", "estimator", "curriculum", "evaluation", "text")
_NESTED = (*GROUPS, "watchers", "mind", "origin")
PLAIN = tuple(field.name for field in dataclasses.fields(RunConfig) if field.name not in _NESTED)
CHOICES: dict[str, Any] = {"env": str, "model": str, "curriculum": str, "learner": str, "watch": tuple[str, ...]}
"""The settings that decide which other settings exist, with their types."""


def read_choices(settings: Mapping[str, Any]) -> dict[str, Any]:
    defaults = RunConfig().settings()
    return {name: typed_value(name, settings.get(name, defaults[name]), kind) for name, kind in CHOICES.items()}


def rollout_class(env: str, learner: type) -> type:
    """The class of the collector's settings."""
    return WorldSettings if is_town(env) else GroupSettings if issubclass(learner, GRPO) else RolloutSettings


def group_classes(chosen: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "backbone": backbone_class(chosen["model"]),
        "agent": AgentSettings,
        "rollout": rollout_class(chosen["env"], learner_class(chosen["learner"])),
        "learner": learner_class(chosen["learner"]),
        "estimator": Estimator,
        "curriculum": curriculum_class(chosen["curriculum"]),
        "evaluation": EvaluationSettings,
        "text": TextSettings,
        **{f"watch.{name}": curriculum_class(name) for name in chosen["watch"]},
        **({"mind": MindSettings} if is_town(chosen["env"]) else {}),
    }


def group_settings(group: str, settings: Any) -> dict[str, Any]:
    return {f"{group}.{field.name}": getattr(settings, field.name) for field in dataclasses.fields(settings)}


def setting_types(classes: Mapping[str, Any]) -> dict[str, Any]:
    hints = get_type_hints(RunConfig)
    kinds = {name: hints[name] for name in PLAIN} | CHOICES
    for group, kind in classes.items():
        hints = get_type_hints(kind)
        kinds |= {f"{group}.{field.name}": hints[field.name] for field in dataclasses.fields(kind)}
    return kinds


def explain_unknown(name: str, chosen: Mapping[str, Any]) -> str:
    """Return the error message for an unknown setting, with suggestions."""
    known = setting_types(group_classes(chosen))
    group, _, field = name.rpartition(".")
    siblings = [other for other in known if other.rpartition(".")[0] == group]
    role = {"curriculum": "curriculum", "learner": "learner", "backbone": "model"}.get(group)
    if (current := migration.setting_name(name, writes="learner.max_tokens" in known)) != name:
        return f"there is no setting {name} here; it is named {current}"
    if migration.is_removed(name, chosen):
        return f"there is no setting {name}, as self-regulated now draws its goals as progress does; leave it out"
    if name == "rollout.steps":
        return f"the worlds of {chosen['env']} are played whole, so there is no setting {name}; leave it out"
    if grouped := [other for other in known if other.endswith(f".{name}")]:
        return f"there is no setting {name}; did you mean {' or '.join(grouped)}?"
    if group == "mind" and not siblings:
        return f"the people of zombies and party have a mind, and {chosen['env']} has no setting {name}; leave it out"
    if role is None:
        return f"there is no setting {name}; {suggest(name, siblings or known)}"
    fields = [other.removeprefix(f"{group}.") for other in siblings]
    parts: Mapping[str, Any] = CURRICULA if role == "curriculum" else LEARNERS if role == "learner" else {}
    if owners := [part for part, kind in parts.items() if field in kind.__dataclass_fields__]:
        mend = f"leave it out, or choose a {role} that has it: {', '.join(owners)}"
        mend += f", with --env {SIMULATED}" * (owners == [SIMULATED])
    else:
        mend = suggest(field, fields) if fields else f"leave it out or choose another {role}"
    return f"the {role} {chosen[role]} has no setting {name}; {mend}"


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Describe each differing setting. One that exists on only one side is skipped: its choice differs too."""
    return {name: f"{name} is {old[name]}, not {new[name]}" for name in old if name in new and old[name] != new[name]}
