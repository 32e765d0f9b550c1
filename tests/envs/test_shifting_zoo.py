"""The changing world, the sequence of tasks and the mutation hook, against the plain-Python oracle."""

import functools
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.envs import make_env, spell
from magellax.envs.little_zoo.shifting import NEW_NAME
from magellax.envs.little_zoo.tasks import KINDS, TASKS
from magellax.envs.testing import check_environment
from tests.envs import oracle

ENV, TASK_ZOO, KEY = make_env("shifting-zoo"), make_env("task-zoo"), jax.random.key(0)
reset, step, render, category = map(jax.jit, (ENV.reset, ENV.step, ENV.render, ENV.category))

HERBIVORES, CARNIVORES = (oracle.KINDS[kind].split() for kind in ("herbivore", "carnivore"))
SWAP = dict(zip(HERBIVORES + CARNIVORES, CARNIVORES + HERBIVORES, strict=True))
THINGS = st.sampled_from(["water", "carrot", "cow", "lion", "door"])


def translated(text, words):
    return re.sub(r"\w+", lambda word: words.get(word[0], word[0]), text)


@pytest.mark.parametrize(("env", "goals"), [(ENV, "500+renamed+rules+noisy+farmable"), (TASK_ZOO, "grow_cow")])
def test_both_keep_the_contract(env, goals):
    check_environment(env, goals, episodes=64)


@given(
    st.sampled_from(["Grasp", "Grow"]),
    st.lists(THINGS, min_size=5, max_size=5),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_a_shifted_world_is_the_oracles_under_other_words(verb, things, renamed, rules, data):
    goal = f"{verb} {things[0]}: {', '.join(things[1:])}"
    row = ENV.parse_goal(goal + " +renamed" * renamed + " +rules" * rules)
    zoo, state, over = oracle.Zoo(translated(goal, SWAP) if rules else goal), reset(row, KEY), False
    assert ENV.categories[category(row)] == zoo.category

    def shown(text):
        return translated(translated(text, SWAP if rules else {}), NEW_NAME if renamed else {})

    while not over:
        text = jax.device_get(render(state))
        assert spell(ENV.phrases, text.prompt) + " " == shown(zoo.prompt)
        assert [spell(ENV.phrases, one)[1:] for one in text.candidates[text.offered]] == list(map(shown, zoo.actions))
        action = data.draw(st.integers(0, len(zoo.actions) - 1))
        state, outcome = step(state, action, KEY)
        success, truncated = zoo.step(zoo.actions[action])
        assert (outcome.success, outcome.truncated, outcome.reward) == (success, truncated, success)
        over = success or truncated


def play(goal, actions, key=KEY):
    state, outcomes = reset(ENV.parse_goal(goal), key), []
    for action in actions:
        state, outcome = step(state, action, key)
        outcomes.append(outcome)
    return outcomes


def test_under_other_rules_a_lion_eats_plants_and_a_cow_does_not():
    feed = [1, 0, 1, 4, 0, 1, 3]  # take the water to the seed, and the plant to the animal
    assert play("Grow cow: water, carrot, cow, door", feed)[-1].success
    assert play("Grow lion: water, carrot, lion, door +rules", feed)[-1].success
    assert not play("Grow cow: water, carrot, cow, door +rules", feed)[-1].success


def test_noise_hides_three_successes_in_ten():
    wins = jax.vmap(lambda key: play("Grasp door: door, bed, cow, water +noisy", [1, 0], key)[-1].success)
    assert wins(jax.random.split(KEY, 2000)).mean() == pytest.approx(0.7, abs=0.03)


def test_a_farmable_reward_pays_more_for_pacing_than_for_success():
    goal = "Grasp door: door, bed, cow, water +farmable"
    assert [float(one.reward) for one in play(goal, [1, 0])] == pytest.approx([0.7 / 3, 0.3])
    assert [float(one.reward) for one in play(goal, [1, 2, 1])] == pytest.approx([0.7 / 3] * 3)


def test_a_second_shift_undoes_the_first_and_an_unknown_one_is_refused():
    rows = np.asarray(ENV.goal_space("500").rows)
    assert np.array_equal(ENV.shift(rows, "rules"), ENV.goal_space("500+rules").rows)
    assert np.array_equal(ENV.shift(ENV.shift(rows, "rules"), "rules"), rows)
    with pytest.raises(ValueError, match="no shift 'rule'"):
        ENV.shift(rows, "rule")


def test_every_task_has_its_own_reachable_goals_and_others_held_out():
    assert len(set(TASKS)) == 106
    goals = TASK_ZOO.goal_space()
    held_out = TASK_ZOO.evaluation_goals(goals, {"unseen_scenes": 32})["unseen_scenes"]
    rows = np.concatenate([goals.rows, held_out])
    assert len(np.unique(rows, axis=0)) == 106 * 64
    for row, task in zip(rows, np.asarray(jax.jit(jax.vmap(TASK_ZOO.category))(rows)), strict=True):
        text, _, renamed = TASK_ZOO.format_goal(row).partition(" +")
        zoo = oracle.Zoo(text)
        assert zoo.category == KINDS[task]
        assert TASKS[task] == f"{zoo.verb.lower()}_{NEW_NAME[zoo.target] if renamed else zoo.target}"


@functools.cache
def variations(name):
    env = make_env(name)
    goal = env.parse_goal("Grow carrot: water, carrot, door, bed")
    return np.asarray(jax.jit(jax.vmap(env.mutate, (None, 0)))(goal, jax.random.split(KEY, 2000)))


def test_variations_are_near_their_goal_and_show_no_test_object():
    zoos = [oracle.Zoo(make_env("little-zoo").format_goal(row)) for row in variations("little-zoo")]
    assert {thing.name for zoo in zoos for thing in zoo.things} == oracle.TRAIN
    assert all(len({thing.name for thing in zoo.things} & {"water", "carrot", "door", "bed"}) >= 3 for zoo in zoos)
    assert {zoo.category for zoo in zoos} == {"impossible", "grasp", "grow_plant", "grow_herbivore"}


@pytest.mark.parametrize("name", ["little-zoo", "shifting-zoo"])
def test_with_any_target_a_variation_need_not_be_in_its_scene(name):
    def absent(name):
        rows = variations(name)
        return np.mean((rows[:, 1:2] != rows[:, 2:6]).all(axis=1))

    # One change in five replaces an object, which is the target one time in four. Two in five choose a new target.
    objects = len(oracle.TRAIN)
    assert absent(name) == pytest.approx(0.05, abs=0.015)
    assert absent(f"{name},targets=any") == pytest.approx(0.05 + 0.4 * (1 - 4 / objects), abs=0.03)
    with pytest.raises(ValueError, match="scene or any"):
        make_env(f"{name},targets=all")
