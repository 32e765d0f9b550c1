import math

import numpy as np
import pytest

from magellax.engine import Engine, Estimator, RolloutSettings, advance, init_state
from magellax.engine.curricula import OnlineALP, Uniform
from magellax.engine.evaluation import build_suite, estimate_goals, play_goals, summarize
from magellax.engine.learners.simulated import SimulatedLearner
from magellax.engine.testing import TableBackbone
from magellax.envs.simulated import Simulated


def test_the_curves_by_hand():
    learner = SimulatedLearner(
        onset=(0, 1000, 5000), speed=(1.0, 0.5, 1.0), ceiling=(0.8,), forgetting=(0.25,), forgetting_onset=(2000,)
    )
    wanted = [0.8 * (1 - math.exp(-4)) * math.exp(-0.5), 0.8 * (1 - math.exp(-1.5)) * math.exp(-0.5), 0]
    assert learner.competence(4000, 3).tolist() == pytest.approx(wanted)
    assert learner.competence(0, 3).tolist() == [0, 0, 0]


def test_by_default_groups_start_in_turn_and_forget_only_once_learned():
    learner = SimulatedLearner(speed=(1.0,), ceiling=(1.0,), forgetting=(1.0,))
    wanted = [(1 - math.exp(-13)) * math.exp(-10), 1 - math.exp(-3), 0]
    assert learner.competence(13_000, 3).tolist() == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("settings", [{"onset": (1, 2)}, {"speed": ()}])
def test_a_wrong_number_of_values_is_named(settings):
    with pytest.raises(ValueError, match=rf"learner\.{next(iter(settings))} has . values for the groups a, b, c"):
        SimulatedLearner(**settings).check(("a", "b", "c"))


def test_episodes_follow_the_curves_and_each_estimate_gets_its_true_error():
    groups = {name: [f"{name} {number}" for number in range(4)] for name in ("early", "late", "impossible")}
    env = Simulated.of(groups, held_out=0.25)
    engine = Engine.build(
        env,
        *TableBackbone.load(env.phrases),
        rollout=RolloutSettings(envs=20, steps=1),
        learner=SimulatedLearner(onset=(0, 9000, 0), speed=(2.0,), ceiling=(0.7,)),
        estimator=Estimator(memory=1000, learning_rate=0.005),
        curriculum=Uniform(),
        watchers={"online-alp": OnlineALP()},
    )
    state = advance(engine, init_state(engine, env.goal_space(), 0), 4000, 1000)
    suite = build_suite(env, state.goals, {"train": 2000, "test": 1})
    played = play_goals(engine, state.policy, suite.rows)
    line = summarize(suite, played, estimate_goals(engine, state, suite.rows, suite.place))

    truth = 0.7 * (1 - math.exp(-8))
    assert [line[f"true_competence/train/{name}"] for name in groups] == pytest.approx([truth, 0, 0])
    assert [line[f"success/train/{name}"] for name in groups] == [pytest.approx(truth, abs=0.04), 0, 0]
    mean_so_far = np.mean(0.7 * (1 - np.exp(-0.002 * np.arange(0, 4000, 20))))
    assert state.metrics.successes[0] / state.metrics.episodes[0] == pytest.approx(mean_so_far, abs=0.05)
    # Online-ALP predicts 0 for a goal that it has not met, and the estimator reads the text.
    assert line["watch/online-alp/true_error/test/early"] == pytest.approx(truth)
    assert line["true_error/test/early"] == pytest.approx(abs(line["competence/test/early"] - truth), abs=1e-6)
    assert max(line[f"true_error/train/{name}"] for name in groups) < 0.15
