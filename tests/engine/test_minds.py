"""Lives in a small town: what is thought and when, and what a learner is given."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine import Engine, MindSettings, RolloutSettings, advance
from magellax.engine.batching import Batching, make_mesh
from magellax.engine.checkpoint import state_template
from magellax.engine.collectors import TownCollector
from magellax.engine.collectors.town.collector import as_experience
from magellax.engine.collectors.town.lives import live, world_keys
from magellax.engine.collectors.town.model import MindModel
from magellax.engine.curricula import Frontier
from magellax.engine.learners import SAC, Rehearsal
from magellax.envs import spell
from magellax.envs.town import Zombies
from magellax.models.builtin import BuiltinSettings, load_builtin
from tests.engine.toy import host_calls

pytestmark = pytest.mark.usefixtures("quick_compile")

TOWN, WORLDS = Zombies(map="hamlet", people=3, zombies=2, steps=16, recalled=4), 6
MODEL = load_builtin("tiny", BuiltinSettings(), TOWN.phrases, TOWN.longest_text)


def build(**mind):
    return Engine.build(TOWN, *MODEL, collector=TownCollector(MindSettings(**{"reflect_after": 20} | mind)))


@jax.jit
def _live(engine, bias, numbers):
    agent = engine.agent
    policy = agent.init_network(agent.critic_head, jax.random.key(0))
    estimator = agent.init_network(agent.competence_head, jax.random.key(1))
    estimator.head["params"]["Dense_1"]["bias"] += bias
    lived = live(
        TOWN,
        engine.collector.mind,
        MindModel(agent, policy, estimator, jnp.tanh),
        world_keys(jax.random.key(0), numbers),
    )
    experience = as_experience(lived)
    return lived.story, experience.rollout, (experience.attempts, experience.valid)


@functools.cache
def lived(bias=-1.0, first=0, **mind):
    """`bias` is the logit of the chance that the competence head gives."""
    return jax.device_get(_live(build(**mind), bias, np.arange(first, first + WORLDS)))


def prompts(rollout):
    return [spell(TOWN.phrases, row) for row in rollout.text.prompt[rollout.text.offered.any(axis=-1)]]


def test_only_a_low_score_brings_a_question_and_an_answer():
    for bias, score in ((-1.0, 1), (1.5, 3)):  # chances of 0.27 and 0.82
        (steps, cycles, *_), *_ = lived(bias)
        alive = steps.alive[:, ::4]
        assert np.array_equal(cycles.score, score * alive) and not alive.all()
        assert all(np.array_equal(text.any(axis=-1), alive & (score < 3)) for text in (cycles.question, cycles.answer))


def test_an_answer_becomes_the_strategy_and_is_remembered():
    (_, cycles, *_), rollout, _ = lived()
    question, answer = (TOWN.phrases[text[0, 0, 0, 0]] for text in (cycles.question, cycles.answer))
    asked, answered, acted = (spell(TOWN.phrases, row) for row in rollout.text.prompt[:3, 0])
    assert asked.endswith("You ask yourself:") and answered.endswith(f"{question}\nAnswer:")
    assert acted.endswith(f"\nQuestion:{question}\nStrategy:{answer}\nAction:")
    assert all(thought in acted.partition("\nQuestion")[0] for thought in (question, answer, " progress 1 of 5,"))
    answers = cycles.answer[..., 0]
    assert np.array_equal(cycles.changed[:, 1:], (answers[:, 1:] != answers[:, :-1]) & (answers[:, 1:] != 0))


def test_reflection_waits_for_importance_and_its_insight_is_recalled():
    (steps, cycles, *_), rollout, _ = lived()
    assert not cycles.insight[:, 0].any()  # three meta-thoughts, of 10 each, come before every later chance
    assert np.array_equal(cycles.insight[:, 1:].any(axis=-1), steps.alive[:, 4::4])
    assert any("is promising" in text or "is hopeless" in text for text in prompts(rollout))


def test_a_column_of_the_rollout_is_one_life_with_no_gap():
    story, rollout, _ = lived()
    made, outcome = rollout.text.offered.any(axis=-1), rollout.outcome
    last, lives = made.sum(axis=0) - 1, np.arange(made.shape[1])
    assert np.array_equal(made, np.arange(len(made))[:, None] <= last)
    assert np.array_equal(outcome.done, np.arange(len(made))[:, None] >= last)
    assert np.array_equal(outcome.success[last, lives], story.success.ravel())
    assert np.array_equal(made.sum(axis=0), (story.cycles.calls - (story.cycles.score > 0)).sum(axis=1).ravel())
    assert np.array_equal((made & ~rollout.instant).sum(axis=0), story.steps.alive.sum(axis=1).ravel())
    assert not outcome.reward[rollout.instant].any()
    survived = story.steps.alive[:, 1:].sum(axis=1) + story.end.alive
    assert_allclose(outcome.reward.sum(axis=0), survived.ravel() / 16)
    assert_allclose(np.exp(rollout.log_probability[made]), 1 / rollout.text.offered.sum(axis=-1)[made], rtol=1e-5)
    engine = build()
    blank = engine.collector.spec(TOWN, engine.agent, RolloutSettings(WORLDS, TOWN.steps), None).rollout
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(blank)] == [
        (x.shape, x.dtype) for x in jax.tree.leaves(rollout)
    ]
    assert engine.agent.lexicon.fits(*rollout.text)


def test_the_competence_head_learns_from_each_score_and_how_its_life_ended():
    story, _, (attempts, real) = lived()
    scored = story.cycles.score > 0
    assert (real.sum(), attempts.success[real].sum()) == (scored.sum(), (scored & story.success[:, None]).sum())


def test_a_world_depends_on_no_other():
    ours, theirs = lived()[0], lived(first=2)[0]
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: np.array_equal(a[2:], b[:-2]), ours, theirs)))


def test_without_memory_a_prompt_has_only_the_present_and_the_worlds_are_the_same():
    story, rollout, _ = lived(memory=False, reflection=False, introspection=False)
    assert not any(label in text for text in prompts(rollout) for label in ("remember", "Strategy", "Question"))
    assert np.array_equal(story.end.haven, lived()[0].end.haven)
    assert np.array_equal(story.steps.people[:, 0], lived()[0].steps.people[:, 0])


def test_random_thoughts_cost_no_call_and_train_nothing():
    story, rollout, _ = lived(thoughts="random")
    assert set(np.unique(story.cycles.score)) == {0, 1, 2, 3, 4, 5} and story.cycles.answer.any()
    assert story.cycles.calls.sum() == story.steps.alive.sum() == len(prompts(rollout))


@pytest.mark.slow
@pytest.mark.parametrize("learner", [None, Rehearsal(), SAC()], ids=["ppo", "rehearsal", "sac"])
def test_the_step_lowers_for_accelerators_under_every_learner(learner):
    engine = Engine.build(TOWN, *MODEL, learner=learner, rollout=RolloutSettings(WORLDS, 16))
    assert not host_calls(advance, engine, state_template(engine, TOWN.goal_space()), 1, 1)


@pytest.mark.parametrize("wanted", [[0] * 7, [1] * 7, [0, 1, 1, 0, 1, 0, 1]])
def test_only_the_wanted_rows_are_passed_through(wanted):
    calls, batching = [], Batching(3, make_mesh(jax.devices()[:1]))

    def doubled(rows):
        jax.debug.callback(lambda: calls.append(1))
        return 2 * rows

    found = jax.jit(lambda wanted: batching.map_some(doubled, jnp.arange(1, 8), wanted))(np.array(wanted, bool))
    assert found.tolist() == [2 * (row + 1) * flag for row, flag in enumerate(wanted)]
    jax.effects_barrier()
    assert len(calls) == -(-sum(wanted) // 3)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"mind": MindSettings(memory=False)}, "turn mind.reflection and mind.introspection off"),
        ({"mind": MindSettings(thoughts="random", reflection=False, introspection=False)}, "there are none"),
        ({"mind": MindSettings(thoughts="free")}, "pretrained model"),
        ({"mind": MindSettings(think_every=5)}, "must divide"),
        ({"mind": MindSettings(capacity=3)}, "at least the 4"),
        ({"rollout": RolloutSettings(steps=2)}, "must be 16"),
        ({"curriculum": Frontier()}, "one goal"),
    ],
)
def test_settings_that_a_town_cannot_follow_are_refused(parts, message):
    with pytest.raises(ValueError, match=message):
        Engine.build(TOWN, *MODEL, **parts)
