"""Lives in a small town: what is thought and when, and what a learner is given."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine import Engine, MindSettings, RolloutSettings, WorldSettings, advance
from magellax.engine.batching import Batching, make_mesh
from magellax.engine.checkpoint import state_template
from magellax.engine.collectors import Actor, TownCollector
from magellax.engine.collectors.town.collector import as_experience
from magellax.engine.collectors.town.habits import Habit, open_actions
from magellax.engine.collectors.town.lives import live, world_keys
from magellax.engine.curricula import Frontier
from magellax.engine.learners import SAC, Rehearsal
from magellax.engine.testing import TableBackbone
from magellax.envs import spell
from magellax.envs.town import Zombies
from magellax.envs.town.maps import FAR
from magellax.envs.town.rules import FLEE, GO, STAY, TALK, View
from magellax.experiments.storage.migration import ADDED
from tests.engine.toy import host_calls

TOWN, WORLDS = Zombies(map="hamlet", people=3, zombies=2, steps=16, recalled=4), 6
MODEL = TableBackbone.load(TOWN.phrases)

PRESENT = {name: getattr(MindSettings(), name) for name in [*ADDED["MindSettings"], "think_every"]}


def build(**mind):
    """The first release's mind, with whatever later parts a test turns on."""
    mind = ADDED["MindSettings"] | {"reflect_after": 20, "think_every": 4} | mind
    return Engine.build(TOWN, *MODEL, collector=TownCollector(MindSettings(**mind)))


@jax.jit
def _live(engine, bias, numbers):
    agent = engine.agent
    policy = agent.init_network(agent.critic_head, jax.random.key(0))
    estimator = agent.init_network(agent.competence_head, jax.random.key(1))
    estimator.head["params"]["Dense_1"]["bias"] += bias
    actor = Actor(TOWN, agent, None, policy, estimator, jnp.tanh)
    lived = live(actor, engine.collector.mind, world_keys(jax.random.key(0), numbers))
    experience = as_experience(lived, engine.collector.mind)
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
    blank = engine.collector.spec(TOWN, engine.agent, WorldSettings(WORLDS), None).rollout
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


@pytest.mark.slow
def test_without_memory_a_prompt_has_only_the_present_and_the_worlds_are_the_same():
    story, rollout, _ = lived(memory=False, reflection=False, introspection=False)
    assert not any(label in text for text in prompts(rollout) for label in ("remember", "Strategy", "Question"))
    assert np.array_equal(story.end.haven, lived()[0].end.haven)
    assert np.array_equal(story.steps.people[:, 0], lived()[0].steps.people[:, 0])


@pytest.mark.slow
def test_random_thoughts_cost_no_call_and_train_nothing():
    story, rollout, _ = lived(thoughts="random")
    assert set(np.unique(story.cycles.score)) == {0, 1, 2, 3, 4, 5} and story.cycles.answer.any()
    assert story.cycles.calls.sum() == story.steps.alive.sum() == len(prompts(rollout))


def test_steps_with_no_decision_belong_to_the_decision_before_them():
    story, rollout, _ = lived(**PRESENT)
    made, outcome, lives = rollout.text.offered.any(axis=-1), rollout.outcome, story.success.size
    last, steps_lived = made.sum(axis=0) - 1, story.steps.alive.sum(axis=1).ravel()
    assert np.array_equal(rollout.duration.sum(axis=0), steps_lived) and rollout.duration.max() > 1
    assert np.array_equal(outcome.done, np.arange(len(made))[:, None] >= last)
    assert np.array_equal(outcome.success[last, np.arange(lives)], story.success.ravel())
    assert not outcome.reward[~made].any() and not rollout.duration[rollout.instant].any()
    assert_allclose(rollout.decay(0.5), 0.5**rollout.duration)
    # Beyond the town's pay, a life earns only the credit for the news that it spread.
    survived = story.steps.alive[:, 1:].sum(axis=1) + story.end.alive
    credit = outcome.reward.sum(axis=0) - survived.ravel() / 16
    talked = ((story.steps.action == TALK) & story.steps.alive).any(axis=1).ravel()
    assert credit.min() > -1e-6 and credit.max() > 0.01 and credit[~talked].max() < 1e-6
    assert build(**PRESENT).agent.lexicon.fits(*rollout.text)


def test_a_strategy_steers_the_walk_and_thoughts_stay_out_of_memory():
    (steps, cycles, *_), rollout, _ = lived(**PRESENT)
    strategy, steered = np.zeros_like(steps.action[:, 0]), 0
    for step in range(TOWN.steps):
        answer = cycles.answer[:, step // PRESENT["think_every"], :, 0]
        strategy, action = np.where(answer, answer, strategy), steps.action[:, step]
        for place, sentence in enumerate(TOWN.words.answers.sentences[:2]):
            under = steps.alive[:, step] & (strategy == sentence)
            steered += under.sum()
            assert set(action[under]) <= {FLEE, TALK, GO + place}
    assert steered > 20
    remembered = [text.partition("You remember:")[2].partition("\n")[0] for text in prompts(rollout)]
    assert not any(word in text for text in remembered for word in ("chose", "progress", "?"))


def test_an_answer_is_read_beside_the_weightiest_memory_of_its_place():
    _, rollout, _ = lived(**PRESENT)
    made, seen = rollout.text.offered.any(axis=-1), 0
    for prompt, candidates in zip(rollout.text.prompt[made], rollout.text.candidates[made], strict=True):
        if (text := spell(TOWN.phrases, prompt)).endswith("Answer:"):
            for place, candidate in zip(TOWN.layout.places, candidates, strict=False):
                fact, _, option = spell(TOWN.phrases, candidate).rpartition(" Choose ")
                assert option == f"the {place}" and (not fact or place in fact)
                if f"zombies in the {place}" in text:
                    seen += 1
                    assert fact == f" zombies in the {place},"
    assert seen


def test_system_2_waits_for_news_or_for_its_patience_to_end():
    (steps, cycles, *_), *_ = lived(**PRESENT)
    scored, revised = cycles.score > 0, cycles.answer.any(axis=-1)
    assert revised[:, 0].all() and not scored[:, 0].any()  # there is no strategy to judge yet
    assert scored.any() and np.array_equal(revised[:, 1:], scored[:, 1:])
    # There are two places, so two facts can be news, and patience lasts the whole 16 steps.
    assert scored.sum(axis=1).max() <= 2 < steps.alive.sum(axis=1).max() // PRESENT["think_every"]


def test_a_high_score_keeps_the_strategy_unless_news_is_the_trigger():
    calm, heedful = (lived(1.5, **PRESENT | {"trigger": one})[0].cycles for one in ("score", "news"))
    assert set(np.unique(calm.score)) == {0, 5} and not calm.answer[:, 1:].any()  # a chance of 0.82
    assert heedful.score.any() and np.array_equal(heedful.answer[:, 1:].any(axis=-1), heedful.score[:, 1:] == 5)


def test_the_random_trigger_fires_at_its_rate_whatever_the_score():
    (steps, doubting, *_), *_ = lived(**PRESENT | {"trigger": "random", "random_rate": 0.25})
    confident = lived(1.5, **PRESENT | {"trigger": "random", "random_rate": 0.25})[0].cycles
    assert np.array_equal(doubting.answer, confident.answer) and (doubting.score != confident.score).any()
    alive, revised = steps.alive[:, :: PRESENT["think_every"]], doubting.answer.any(axis=-1)
    assert not revised[~alive].any() and revised[:, 0].all()
    assert revised[:, 1:][alive[:, 1:]].mean() == pytest.approx(0.25, abs=0.1)


def test_the_coin_is_tossed_only_when_a_score_is_given():
    cycles = lived(1.5, **PRESENT | {"trigger": "coin", "random_rate": 0.5})[0].cycles
    scored, revised = cycles.score[:, 1:] > 0, cycles.answer[:, 1:].any(axis=-1)
    assert set(np.unique(cycles.score)) == {0, 5} and cycles.answer[:, 0].any(axis=-1).all()
    assert not revised[~scored].any() and revised[scored].mean() == pytest.approx(0.5, abs=0.25)


def test_a_strategy_succeeds_only_if_the_life_does_with_no_further_change():
    (_, cycles, _, success), _, (attempts, real) = lived(judged="strategy")
    labels = attempts.success.reshape(-1, WORLDS, TOWN.people)
    seen = set()
    for cycle, world, person in np.argwhere(real.reshape(labels.shape)):
        replaced = cycle > 0 and cycles.changed[world, cycle:, person].any()  # the first prompt has no strategy
        assert labels[cycle, world, person] == (success[world, person] and not replaced)
        seen.add((bool(success[world, person]), bool(replaced)))
    assert {(True, True), (True, False), (False, False)} <= seen


@pytest.mark.parametrize(("close", "word"), [(2, "far off"), (3, "close")])
def test_a_zombie_three_moves_away_is_close_only_in_the_wider_sight(close, word):
    view = _view(zombie_distance=3)
    assert TOWN.phrases[TOWN.words.zombie[TOWN.situation(view, 0, close)[0, 1]]] == f" a zombie {word},"
    strategy = jnp.asarray(TOWN.words.answers.sentences[:1])
    assert open_actions(TOWN, strategy, view, jnp.array([False]), close)[0, FLEE] == (word == "close")


def _view(**changes):
    calm = {"place": 2, "heading": 2, "heard": 0, "zombie_distance": FAR, "infested": 2, "company": 1}
    return View(**{name: jnp.array([value]) for name, value in (calm | changes).items()})


@pytest.mark.parametrize(
    ("answer", "changes", "unsaid", "expected"),
    [
        (1, {}, False, {GO + 1}),
        (0, {"zombie_distance": 3}, True, {FLEE, TALK, GO}),
        (0, {"company": 0, "zombie_distance": 4}, True, {GO}),
        (2, {}, False, {GO, GO + 1}),  # "I chose to move"
        (None, {}, False, {STAY, FLEE, TALK, GO, GO + 1}),
    ],
)
def test_what_a_strategy_leaves_open(answer, changes, unsaid, expected):
    strategy = jnp.array([0 if answer is None else TOWN.words.answers.sentences[answer]])
    assert set(np.flatnonzero(open_actions(TOWN, strategy, _view(**changes), jnp.array([unsaid]), 3)[0])) == expected


@pytest.mark.parametrize(
    ("changes", "left", "shared"),
    [({}, 7, 5), ({"zombie_distance": 3}, 0, 5), ({"company": 2}, 0, 0), ({"heard": 9}, 0, 9), ({"heading": 0}, 7, 5)],
)
def test_anything_new_ends_a_habit_and_a_newcomer_has_not_heard(changes, left, shared):
    yes, speech = jnp.array([True]), jnp.array([5])
    habit = jax.tree.map(lambda x: x[None], Habit.none()).noticing(TOWN, _view(), 0, 3)
    habit = habit.after(jnp.array([TALK]), yes, speech, 8)
    assert habit.steps_left == 0
    habit = habit.after(jnp.array([GO]), yes, speech, 8).noticing(TOWN, _view(**changes), 1, 3)
    assert (habit.steps_left, habit.shared) == (left, shared)


@pytest.mark.slow
@pytest.mark.parametrize("learner", [None, Rehearsal(), SAC()], ids=["ppo", "rehearsal", "sac"])
def test_the_step_lowers_for_accelerators_under_every_learner(learner):
    engine = Engine.build(TOWN, *MODEL, learner=learner, rollout=WorldSettings(WORLDS))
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
        ({"mind": MindSettings(trigger="random")}, "give both"),
        ({"mind": MindSettings(random_rate=0.1)}, "give both"),
        ({"mind": MindSettings(trigger="random", random_rate=0.1, introspection=False)}, "nothing to trigger"),
        ({"rollout": RolloutSettings(steps=2)}, "played whole"),
        ({"curriculum": Frontier()}, "one goal"),
    ],
)
def test_settings_that_a_town_cannot_follow_are_refused(parts, message):
    parts = {"collector": TownCollector(parts["mind"])} if "mind" in parts else parts
    with pytest.raises(ValueError, match=message):
        Engine.build(TOWN, *MODEL, **parts)
