import jax
import numpy as np
import pytest
from pytest import approx

from magellax.engine import episodes
from magellax.engine.evaluation import build_suite, estimate_goals, play_goals, summarize
from tests.engine.toy import ENV, GOALS, KNOWN, WATCHED, run, same, trained

SUITE = build_suite(ENV, GOALS, {"train": 64, "unseen_scenes": 0, "unseen_objects": 4})


@pytest.mark.slow
def test_an_evaluation_depends_on_its_seed_and_not_on_its_lanes(monkeypatch):
    policy = run(WATCHED, 0).policy
    wide = play_goals(WATCHED, policy, SUITE.rows)
    monkeypatch.setattr(episodes, "LANES", 5)
    narrow = jax.jit(episodes.play, static_argnums=0)(ENV, WATCHED.agent, policy, SUITE.rows, jax.random.key(0))
    assert same(wide, narrow)
    assert not same(wide, play_goals(WATCHED, policy, SUITE.rows, 1))

    for (depth, colour), success, actions in zip(SUITE.rows, *jax.device_get(wide), strict=True):
        taken, right = actions[actions >= 0].tolist(), 2 * (colour % 2)
        assert success == (taken == [right] * depth)
        assert 1 not in taken and (len(taken) == 3 if depth == 0 else success or taken[-1] != right)


def test_a_suite_knows_each_goals_place_in_training():
    train = SUITE.split == "train"
    assert same(KNOWN[SUITE.place[train]], SUITE.rows[train]) and (SUITE.place[~train] == -1).all()
    assert list(map(len, SUITE.groups.values())) == [64] * 3 + [4] * 3


def test_the_toy_is_mastered_and_every_estimator_knows_it():
    state = trained()
    estimates = estimate_goals(WATCHED, state, SUITE.rows, SUITE.place)
    metrics = summarize(SUITE, play_goals(WATCHED, state.policy, SUITE.rows), estimates)
    for column in ["success", "competence", *(f"watch/{name}/competence" for name in WATCHED.watchers)]:
        assert [metrics[f"{column}/train/{name}"] for name in ENV.categories] == approx([0, 1, 1], abs=0.15), column
    assert metrics["watch/online-alp/competence/unseen_objects/easy"] == 0
    assert metrics["watch/ek-online-alp/competence/unseen_objects/easy"] > 0.85
    assert 0 < np.max(estimates.alp) < 0.2
