"""Settings that follow the number of environments."""

import pytest

from magellax.experiments import make_config, make_sweep
from magellax.experiments.cli.train_flags import parse_train
from magellax.experiments.presets import WIDTH_EXPONENTS
from magellax.experiments.sweep.planning import plan_sweep

FOLLOWING = WIDTH_EXPONENTS["sil"]


def following(preset="default", **overrides):
    settings = make_config(preset, {name.replace("__", "."): value for name, value in overrides.items()}).settings()
    return {name: settings.get(name) for name in FOLLOWING}


def test_32_times_the_environments_scale_each_setting_by_its_power():
    for preset, factors in [
        ("default", [16, 4, 1 / 2, 1, 2, 8, 4, 1 / 2, 1 / 4, 2, 1 / 4, 1 / 4, 2**-2.25]),
        ("balanced", [8, 4, 4, 2**0.5, 2, 8, 4, 2, 1 / 4, 2, 2**-1.5, 1, 1]),
    ]:
        usual, wide = following(preset), following(preset, rollout__envs=4096)
        assert [wide[name] / usual[name] for name in usual if usual[name]] == pytest.approx(factors, rel=0.01)
    assert following("wide") == wide
    assert following("wide", rollout__envs=128) == following("balanced", rollout__envs=16) == usual


def test_every_width_has_one_budget_and_schedule():
    variants = plan_sweep(make_sweep({"grid": {"rollout.envs": [32, 129, 300, 4096, 2**20]}})).variants
    assert {(one.value("episodes"), one.value("evaluation.every")) for one in variants} == {(100_000, 5000)}
    assert min(one.value("estimator.refresh_every") for one in variants) == 1


def test_what_the_user_gives_is_kept():
    found = following("wide", learner__learning_rate=0.001, curriculum="magellan")
    assert (found["learner.learning_rate"], found["curriculum.pool_size"]) == (0.001, None)
    assert found["learner.batch_size"] == 2048


def test_a_flag_is_kept_even_at_the_value_that_a_narrow_run_has(tmp_path):
    config, *_ = parse_train(None, ["--rollout.envs", "4_096", "--learner.batch-size", "256", "--out", str(tmp_path)])
    assert (config.learner.batch_size, config.estimator.batch_size) == (256, following("wide")["estimator.batch_size"])


def test_a_sweep_follows_the_width_as_train_does():
    sweep = make_sweep({"base": {"episodes": 100_000}, "grid": {"rollout.envs": [128, 4096]}})
    wanted = [following(rollout__envs=envs, episodes=100_000) for envs in (128, 4096)]
    assert [{name: one.value(name) for name in FOLLOWING} for one in plan_sweep(sweep).variants] == wanted


def test_other_learners_and_pretrained_rates_do_not_follow():
    assert following("paper", rollout__envs=4096) == following("paper")
    assert following("wide", model="some/model")["learner.learning_rate"] == 3e-4


def test_a_schedule_that_ends_training_keeps_its_length():
    assert following(rollout__envs=4096, learner__schedule="linear")["learner.decay_updates"] == 300


def test_a_presets_depth_is_for_its_own_model():
    own, other = (make_config("babyai", {"model": model}).backbone for model in ("tiny", "base"))
    assert (own.layers, own.mup, other.layers, other.mup) == (1, False, None, True)
