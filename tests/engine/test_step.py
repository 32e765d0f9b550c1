"""The whole step, on a toy environment and a table."""

import sys

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine import AgentSettings, Estimator, RolloutSettings, advance, check_health, init_state
from magellax.engine.curricula import CURRICULA, OnlineALP
from magellax.engine.evaluation import read_metrics
from magellax.engine.learners import SAC
from magellax.envs import GoalProduct
from tests.engine.toy import GOALS, PLAIN, WATCHED, build, host_calls, run, same, trained


def test_the_step_compiles_once(monkeypatch):
    state = run(PLAIN, 1)
    module = sys.modules[advance.__module__]
    monkeypatch.setattr(module, "step", chex.assert_max_traces(module.step, n=0))
    state, _ = read_metrics(PLAIN, advance(PLAIN, state, 50, 7))
    tuned = PLAIN.replace(
        learner=PLAIN.learner.replace(learning_rate=0.0), curriculum=PLAIN.curriculum.replace(epsilon_end=0.5)
    )
    before = jax.tree.map(np.array, state.policy)
    assert same(run(tuned, 3, state).policy, before)  # so the new rate did reach the step
    run(build(), 2, seed=1)
    with pytest.raises(AssertionError, match="traced > 0 times"):  # a static setting does recompile
        advance(PLAIN.replace(estimator=PLAIN.estimator.replace(refresh_every=5)), run(PLAIN, 1), 50, 1)


def test_a_run_depends_on_its_seed_and_not_on_its_chunks():
    whole = run(PLAIN, 21)
    assert same(whole, run(PLAIN, 13, run(PLAIN, 0, run(PLAIN, 7, run(PLAIN, 1)))))
    assert same(whole, advance(PLAIN, run(PLAIN, 5), int(whole.episodes), 1000))
    assert whole.updates == 21 and not same(whole.policy, run(PLAIN, 21, seed=1).policy)


@pytest.mark.slow
def test_watchers_see_every_episode_and_change_nothing():
    watched = trained()
    assert same(watched.replace(watchers={}), run(PLAIN, 150))
    assert watched.watchers["online-alp"].records.evidence.seen.sum() == watched.episodes
    assert same(watched.watchers["ek-online-alp"].records.evidence.seen, watched.metrics.episodes)


def test_the_tally_reports_shares_and_cost_and_is_cleared():
    cleared, metrics = read_metrics(WATCHED, trained())
    assert sum(metrics[f"share/{name}"] for name in WATCHED.env.categories) == pytest.approx(1)
    assert metrics["practice_success/impossible"] == 0 and metrics["practice_success/hard"] > 0.7
    assert metrics["evaluation_episodes"] == metrics["watch/online-alp/evaluation_episodes"] == 0
    assert metrics["watch/ek-eval-alp/evaluation_episodes"] == (1 + trained().episodes // 200) * 2 * 32
    assert not any(np.any(x) for x in jax.tree.leaves(cleared.metrics))


def test_only_the_expert_knowledge_samplers_are_given_labels():
    labelled = {name for name, sampler in CURRICULA.items() if PLAIN.context(trained(), sampler()).labels}
    assert labelled == {"ek-online-alp", "ek-eval-alp", "ek-uniform", "oracle"}


def test_no_sampler_calls_the_host_and_all_lower_for_accelerators():
    engine = build(watchers={name: sampler() for name, sampler in CURRICULA.items() if not sampler.regulates})
    state = jax.eval_shape(lambda: init_state(engine, GOALS, 0))
    assert not host_calls(advance, engine, state, 1, 1)


def test_a_host_callback_would_be_noticed():
    with pytest.raises((NotImplementedError, ValueError), match=r"(?i)callback"):
        host_calls(jax.jit(lambda x: jax.pure_callback(np.sin, x, x)), np.float32(1))


@pytest.mark.slow
def test_two_devices_and_micro_batches_give_the_same_run():
    spread = build(agent=PLAIN.agent.settings.replace(micro_batch=3), devices=jax.devices("cpu"))
    state = run(spread, 6, spread.agent.batching.place(run(PLAIN, 0)))
    assert len(state.key.sharding.device_set) == 2
    for ours, theirs in zip(jax.tree.leaves(state), jax.tree.leaves(run(PLAIN, 6)), strict=True):
        assert_allclose(ours, theirs, atol=1e-3)


def test_a_loss_that_is_not_finite_stops_the_run():
    state = run(PLAIN.replace(learner=PLAIN.learner.replace(learning_rate=1e30)), 50)
    assert state.updates < 5
    with pytest.raises(FloatingPointError, match=f"loss/.* stopped being finite at update {state.updates}"):
        check_health(state)


def test_text_beyond_the_stated_bound_stops_the_run():
    # As if " again", which shows from an episode's second step on, had two tokens and `longest_text` allowed for one.
    lexicon = PLAIN.agent.lexicon.replace(lengths=PLAIN.agent.lexicon.lengths.at[10].add(1))
    state = run(PLAIN.replace(agent=PLAIN.agent.batching.place(PLAIN.agent.replace(lexicon=lexicon))), 50)
    assert state.updates == 1
    with pytest.raises(ValueError, match="longest_text"):
        check_health(state)
    check_health(trained())


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"learner": SAC(gamma=1.5)}, "learner.gamma must be between 0 and 1"),
        ({"learner": SAC(learning_rate=float("nan"))}, "learner.learning_rate must be finite"),
        ({"rollout": RolloutSettings(envs=0)}, "rollout.envs must be between 1"),
        ({"agent": AgentSettings(critic_layers=(8, 0))}, "agent.critic_layers"),
        ({"estimator": Estimator(adapters="own")}, "one of separate, shared, policy, frozen"),
        ({"watchers": {"short": OnlineALP(window=1)}}, "short.window"),
    ],
)
def test_a_setting_out_of_bounds_is_named(parts, message):
    with pytest.raises(ValueError, match=message):
        build(**parts)


def test_a_bad_seed_or_a_space_too_large_for_a_watcher_is_refused():
    with pytest.raises(ValueError, match="seed"):
        init_state(PLAIN, GOALS, -1)
    with pytest.raises(ValueError, match="OnlineALP keeps a record"):
        init_state(WATCHED.replace(curriculum=CURRICULA["uniform"]()), GoalProduct((3, 10**6)), 0)
