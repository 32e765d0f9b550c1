import dataclasses
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest

from magellax.engine.curricula import CURRICULA, Curriculum, Magellan
from magellax.engine.learners import LEARNERS, SAC
from magellax.engine.settings import traced
from magellax.envs import LittleZoo
from magellax.experiments import RunConfig, branch_config, make_config
from magellax.experiments.config.choices import environment
from magellax.experiments.config.resolve import check_branch
from magellax.experiments.config.stored import default_folder
from magellax.experiments.presets import PRESETS, PRETRAINED_LIMITS
from magellax.experiments.run.assembly import goal_stages
from magellax.experiments.storage.folder import RunFolder
from magellax.models.builtin import BuiltinSettings
from magellax.models.pretrained import PretrainedSettings


class Lazy(Curriculum):
    patience: float = traced(2.0)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_takes_any_sampler_learner_and_model_and_survives_json(preset):
    choices = [{"curriculum": name, "watch": [name] * (not kind.regulates)} for name, kind in CURRICULA.items()]
    choices += [{"learner": name} for name in LEARNERS]
    for overrides in [{}, {"model": "small"}, {"model": "some/model"}, *choices]:
        config = make_config(preset, overrides)
        assert RunConfig.from_json(config.to_json()) == config
    narrow = {"rollout.envs": min(PRESETS[preset].get("rollout.envs", 128), 128)}  # or other settings would follow
    assert make_config(preset, narrow).settings().items() >= (PRESETS[preset] | narrow).items()


def test_the_paper_preset_has_the_papers_values():
    config = make_config("paper")
    assert (config.model, config.goals, config.episodes) == ("google/flan-t5-base", "25k", 500_000)
    assert config.backbone == PretrainedSettings(lora_rank=16, lora_alpha=32, scoring="logits")
    agent, estimator = config.agent, config.estimator
    assert (agent.critic, agent.critic_layers, agent.competence_layers) == ("pair", (1024, 1024), (128,))
    assert (config.rollout.envs, config.rollout.envs * config.rollout.steps) == (32, 64)
    assert config.learner == SAC(
        batch_size=256,
        replay_size=500_000,
        n_step=3,
        bootstrap_at_limit=False,
        actor_start=12,
        gamma=0.99,
        learning_rate=1e-4,
        target_rate=0.005,
        initial_alpha=math.exp(-3),
        alpha_learning_rate=1e-3,
        critic_trains_adapters=False,
    )
    assert (estimator.adapters, estimator.batch_size, estimator.learning_rate) == ("separate", 256, 1e-4)
    assert (estimator.memory, estimator.refresh_every, estimator.queue_length) == (5000, 32, 100 // 32 + 1)
    assert config.curriculum == Magellan(
        epsilon_start=1, epsilon_end=0.2, epsilon_decay=320, pool_size=None, alp_floor=0.01
    )
    assert (config.evaluation.every, set(config.evaluation.counts(LittleZoo()).values())) == (5000, {64})


def test_another_class_drops_the_presets_values_but_keeps_its_batch(monkeypatch):
    tuned = {"curriculum.epsilon_end": 0.9, "learner.gamma": 0.5, "learner.batch_size": 7, "backbone.lora_rank": None}
    monkeypatch.setitem(PRESETS, "tuned", tuned | {"curriculum": "balanced"})
    config = make_config("tuned", {"curriculum": "magellan", "learner": "sac", "model": "some/model"})
    assert (config.curriculum, config.learner, config.backbone) == (Magellan(), SAC(batch_size=7), PretrainedSettings())
    same = make_config("tuned", {"curriculum": "balanced", "model": "large"})
    assert (same.curriculum.epsilon_end, same.backbone.lora_rank) == (0.9, None)


def test_a_pretrained_model_lowers_only_what_was_not_chosen_for_it(monkeypatch):
    assert make_config("default", {"model": "some/model"}).settings().items() >= PRETRAINED_LIMITS.items()
    assert make_config("default", {"model": "some/model", "learner.learning-rate": 0.5}).learner.learning_rate == 0.5
    monkeypatch.setitem(PRESETS, "bold", {"model": "some/model", "learner.learning_rate": 0.5, "agent.micro_batch": 3})
    assert make_config("bold", {"model": "other/model"}).learner.learning_rate == 0.5
    builtin = make_config("bold", {"model": "tiny"})
    assert (builtin.backbone, builtin.agent) == (BuiltinSettings(), RunConfig().agent)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epsiodes": 1}, "no setting epsiodes; did you mean episodes"),
        ({"curriculum": "uniform", "curriculum.epsilon_end": 0.1}, "curriculum uniform has no setting"),
        ({"learner": "sac", "learner.gama": 0.1}, "did you mean gamma"),
        ({"curriculum.alp_floor": 0.1}, "progress has no setting .* that has it: frontier, magellan"),
        ({"sampler": "uniform"}, "it is named curriculum$"),
        ({"curriculum": "self-regulated", "curriculum.most_review": 0}, "it is named curriculum.max_review"),
        ({"env": "reasoning", "rollout.steps": 4}, "it is named rollout.group_size"),
        ({"env": "zombies", "rollout.steps": 4}, "played whole"),
        ({"backbone.remat": True}, "model tiny has no setting"),
        ({"watch.plr.epsilon_end": 0.1}, "no setting watch.plr"),
        ({"curriculum": "magelan"}, "did you mean magellan"),
        ({"curriculum": "pathlib:Path"}, "is not a curriculum"),
        ({"learner": "nowhere:Thing"}, "cannot be imported"),
        ({"watch": ["plr", "plr"]}, "twice"),
        ({"watch": "plr"}, "watch must be a list"),
        ({"episodes": "many"}, "episodes must be a whole number"),
        ({"episodes": 1.5}, "episodes must be a whole number"),
        ({"episodes": True}, "episodes must be a whole number"),
        ({"episodes": 0}, "^episodes must be between"),
        ({"seed": -1}, "^seed must be between"),
        ({"learner.gamma": math.nan}, "learner.gamma must be"),
        ({"agent.critic": "both"}, "one of candidate, pair"),
        ({"evaluation.train": 0}, "evaluation.train must be"),
        ({"goal_changes": ["10:swap:50k"]}, "EPISODES:replace:SET"),
        ({"goal_changes": ["20:extend:50k", "10:extend:100k"]}, "rising order"),
        ({"goal_changes": ["10:extend:50k"], "episodes": 10}, "below episodes"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(ValueError, match=message):
        make_config("default", overrides)


def test_an_environment_or_grpo_chooses_the_preset_and_a_file_chooses_nothing():
    for env in ("zombies", "party", "reasoning", "problems", "simulated"):
        assert make_config("default", {"env": env}) == make_config(env)
    assert make_config("default", {"learner": "grpo"}) == make_config("reasoning")
    with pytest.raises(ValueError, match="a file needs --env problems"):
        goal_stages(LittleZoo(), make_config("default", {"goals": "goals.csv"}))


def test_numpy_numbers_and_paths_are_plain_values():
    config = make_config("default", {"seed": np.int64(3), "learner.gamma": np.float32(0.5), "model": Path("a/b")})
    assert json.loads(config.to_json()).items() >= {"seed": 3, "learner.gamma": 0.5, "model": "a/b"}.items()


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("absent:Env", "", "install it or set PYTHONPATH"),
        ("./mine.py:Env", "", "drop .py"),
        ("mine:Env", "\nimport absent", r"mine.py, line 2 \(ModuleNotFoundError"),
        ("mine:Env", "class Env:\n    goal_space = version = 1", "it lacks phrases, categories"),
        ("mine:Env", "class Env:\n    def __init__(self, size): ...\n    goal_space = 1", "needs the argument size"),
        ("mine:Env,size=2", "from magellax.envs import BabyAIText as Env", "no setting 'size'; it has history"),
    ],
)
def test_a_fault_in_a_users_environment_is_named(tmp_path, monkeypatch, name, source, message):
    (tmp_path / "mine.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    with pytest.raises(ValueError, match=message):
        environment(name)


def test_json_with_an_unknown_key_is_refused():
    with pytest.raises(ValueError, match="no setting colour"):
        RunConfig.from_json(json.dumps(RunConfig().settings() | {"colour": "red"}))


def test_a_users_own_sampler_is_stored_by_its_import_path():
    config = RunConfig(curriculum=Lazy(patience=3.0))
    assert config.settings()["curriculum"] == f"{__name__}:Lazy"
    assert RunConfig.from_json(config.to_json()) == config


def test_the_default_folder_changes_with_the_run_and_not_with_its_length():
    config = make_config()
    assert default_folder("a", dataclasses.replace(config, episodes=7, devices=1)) == default_folder("a", config)
    assert default_folder("a", dataclasses.replace(config, seed=1)) != default_folder("a", config)


def test_a_branch_inherits_its_parents_settings_and_may_not_reshape_the_learner(tmp_path):
    parent = make_config("smoke", {"learner.gamma": 0.5, "goal_changes": ["100:extend:50k"]})
    RunFolder(tmp_path).write_record({"settings": parent.settings()})
    config = branch_config(tmp_path, {"curriculum": "uniform"})
    assert (config.learner, config.goal_changes, config.branch_from) == (
        parent.learner,
        parent.goal_changes,
        str(tmp_path),
    )
    assert branch_config(tmp_path, {"goals": "grasp"}).goal_changes == ()
    check_branch(parent, config)
    check_branch(parent, branch_config(tmp_path, {"learner.gamma": 0.6}))
    with pytest.raises(ValueError, match=r"learner\.n_step is 3, not 2"):
        check_branch(parent, branch_config(tmp_path, {"learner.n_step": 2}))


def test_goal_stages_share_one_capacity():
    def stages(*changes):
        return goal_stages(LittleZoo(), make_config("default", {"goals": "grasp", "goal_changes": changes}))

    found = stages("1:extend:unseen-objects", "2:replace:grasp")
    added = int(LittleZoo().goal_space("unseen-objects").size)
    assert [int(goals.size) for goals in found] == [4000, 4000 + added, 4000]
    assert {goals.capacity for goals in found} == {4000 + added}
    with pytest.raises(ValueError, match="has every goal of grasp"):
        stages("1:extend:grasp")
    with pytest.raises(ValueError, match="listed goal sets"):
        stages("1:replace:full")
