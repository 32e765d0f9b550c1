"""The default curriculum's weights, by hand, and its search of a large space."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine.curricula import Context, Episodes, Progress
from magellax.engine.curricula.progress import NO_KIND
from magellax.engine.testing import probabilities
from magellax.envs import GoalProduct
from magellax.models import PAD
from tests.engine.driving import KEY, numbered

GOALS, SMALL = numbered(12), Progress(pool_size=16)
FIRST = np.arange(12) < 2  # a rare kind of two goals, beside one of ten


def context(competence=0.1, value=None, words=(1, 2), old=None):
    """Each argument is for every goal, or has a row for each."""

    def table(values, shape=()):
        return lambda rows: jnp.broadcast_to(jnp.asarray(values), (12, *shape))[rows[:, 0]]

    def predict(rows, earlier):
        return table(old if earlier and old is not None else competence)(rows)

    critic = None if value is None else table(value)
    return Context(GOALS, jnp.int32(32), True, 4, predict, None, None, None, critic, table(words, (2,)))


def refreshed(curriculum, seen):
    return jax.jit(lambda one: one.refresh(one.init(seen, KEY), seen, KEY))(curriculum)


def share_of_first(curriculum, state, seen):
    return probabilities(curriculum.distribution(state, seen), GOALS)[FIRST].sum()


def outcomes(index, success, expected, source=None, news=None):
    index, expected = jnp.array(index), jnp.full(len(index), expected)
    return Episodes(index >= 0, index, expected, jnp.array(success), None, None, source, news)


@pytest.mark.parametrize(
    ("axis", "known", "split"),
    [
        ("competence", {"competence": np.where(FIRST, 0.5, 0.01)}, 1),
        ("value", {"value": np.where(FIRST, 0.9, 0.06)}, 1),
        ("length", {"words": np.where(FIRST[:, None], [1, PAD], [1, 2])}, (1 + 10 / 12) / (1 + 2 / 4)),
    ],
)
def test_a_rare_kind_gets_nearly_the_share_of_a_common_one(axis, known, split):
    seen, odds = context(**known), split * (2 / 4) / (10 / 12)
    assert_allclose(share_of_first(SMALL, refreshed(SMALL, seen), seen), odds / (1 + odds), rtol=1e-5)
    blind = SMALL.replace(kinds_by=tuple(name for name in SMALL.kinds_by if name != axis))
    assert_allclose(share_of_first(blind, refreshed(blind, seen), seen), 2 / 12, rtol=1e-5)


def test_the_critic_starves_the_hopeless():
    curriculum, seen = Progress(pool_size=16, kinds_by=(), promise=0.5), context(value=np.where(FIRST, 0.015, -1.0))
    assert_allclose(share_of_first(curriculum, refreshed(curriculum, seen), seen), 2 * 4 / (2 * 4 + 10), rtol=1e-5)


def test_a_kind_scores_by_its_success_and_its_need():
    # With the prior, its success is 0.36.
    assert_allclose(Progress(hope=0.13, review=0.088).scores(jnp.array([9.4, 3.3, 1.3])), 0.7 * 0.6, rtol=1e-5)


def test_a_win_that_the_head_did_not_expect_sets_a_goal_apart_until_the_head_catches_up():
    curriculum, seen = SMALL.replace(kinds_by=()), context(np.where(np.arange(12) == 3, 0.6, 0.1), value=0.0)
    played = outcomes([0, 1, 2, 3, 21], [True, True, False, True, True], 0.1, jnp.full(5, NO_KIND))  # 21 is not pooled
    state = curriculum.observe(refreshed(curriculum, seen), seen, played)
    assert np.flatnonzero(curriculum.leads(state)).tolist() == [0, 1]
    odds = (2 / 4) / (10 / 12) * 51**0.6  # the critic's low value no longer counts against them
    assert_allclose(share_of_first(curriculum, state, seen), odds / (1 + odds), rtol=1e-5)
    assert_allclose(share_of_first(curriculum.replace(leads_by=("news",)), state, seen), 2 / 12, rtol=1e-5)
    later = curriculum.refresh(state, context(np.where(np.arange(12) == 0, 0.6, 0.4)), KEY)
    assert np.flatnonzero(curriculum.leads(later)).tolist() == [1]


def test_a_goal_that_takes_a_leads_slot_is_no_lead():
    curriculum, seen = Progress(pool_size=4), context()
    state = refreshed(curriculum, seen)
    state = curriculum.observe(state, seen, outcomes(state.index, [True] * 4, 0.1))
    later = curriculum.refresh(state, seen, jax.random.key(1))
    kept = later.index == state.index
    assert 0 < kept.sum() < 4 and (curriculum.leads(later) == kept).all()


def test_a_goal_is_news_from_the_first_sight_of_its_rarest_word_until_that_is_familiar():
    seen = context(words=np.stack([np.ones(12, int), 10 + np.arange(12)], axis=1))
    state, sight = refreshed(SMALL, seen), jnp.array([[1, 14, PAD]])
    assert not SMALL.leads(state).any()
    state = SMALL.observe(state, seen, outcomes([-1], [False], 0.1, news=sight))
    assert np.flatnonzero(SMALL.leads(state)).tolist() == [4]
    assert not SMALL.replace(leads_by=("progress",)).leads(state).any()
    state = SMALL.observe(state, seen, outcomes([-1] * 49, [False] * 49, 0.1, news=jnp.tile(sight, (49, 1))))
    assert not SMALL.leads(state).any()


def test_outcomes_count_for_the_kind_that_they_were_drawn_from_and_fade():
    curriculum, seen = SMALL.replace(half_life=1.0), context(np.where(FIRST, 0.5, 0.01))
    state = refreshed(curriculum, seen)
    draws = curriculum.draw(state, seen, KEY, 64)
    assert (draws.source == curriculum.kinds(state)[draws.index]).all() and len(set(draws.source.tolist())) == 2
    rare, common = curriculum.kinds(state)[np.array([0, 6])]
    state = curriculum.observe(state, seen, outcomes([5, 5, -1], [True, False, True], 0.25, jnp.full(3, rare)))
    state = curriculum.observe(state, seen, outcomes([6], [True], 0.5))  # as a watcher sees it
    assert state.recent[rare].tolist() == [1, 0.5, 0.25] and state.recent[common].tolist() == [1, 1, 0.5]


@pytest.mark.parametrize("rare", [[1, PAD], [1, 3]], ids=["short", "rare word"])
def test_a_few_odd_goals_are_found_among_far_more_than_the_pool_holds(rare):
    def tokens(rows):
        return jnp.where(rows % 1000 == 7, jnp.array(rare), jnp.array([1, 2]))

    curriculum, goals = Progress(pool_size=128), GoalProduct((20_000,))
    seen = Context(goals, 32, True, 4, lambda rows, old: jnp.full(len(rows), 0.1), None, None, None, None, tokens)
    state, refresh = curriculum.init(seen, KEY), jax.jit(lambda state, key: curriculum.refresh(state, seen, key))
    for key in jax.random.split(KEY, 12):
        state = refresh(state, key)
    odd = probabilities(curriculum.distribution(state, seen), goals)[7::1000]
    assert np.count_nonzero(odd) >= 12 and odd.sum() > 0.4


@pytest.mark.parametrize("columns", [255, 256, 2048])
def test_a_rare_column_of_a_grid_is_pooled_whatever_the_grids_width(columns):
    def tokens(rows):
        return jnp.where(rows[:, 1:] == 7, jnp.array([1, PAD]), jnp.array([1, 2]))

    curriculum, goals = Progress(pool_size=256), GoalProduct((30, columns))
    seen = Context(goals, 32, True, 4, lambda rows, old: jnp.full(len(rows), 0.1), None, None, None, None, tokens)
    state, refresh = curriculum.init(seen, KEY), jax.jit(lambda state, key: curriculum.refresh(state, seen, key))
    for key in jax.random.split(KEY, 12):
        state = refresh(state, key)
    assert (goals.at(state.index)[:, 1] == 7).sum() >= 20


@pytest.mark.parametrize("template", [2, 400])
def test_a_long_template_does_not_hide_an_unpractised_word(template):
    def tokens(rows):
        return jnp.column_stack([jnp.tile(100 + jnp.arange(template), (len(rows), 1)), rows])

    seen = context(1.0)._replace(tokens=tokens)
    state = SMALL.observe(refreshed(SMALL, seen), seen, outcomes([5] * 399, [True] * 399, 1.0))
    assert_allclose(SMALL.uncertainty(state, seen, jnp.array([[5], [50]])), [0.05, 0.5], rtol=1e-4)


def test_uncertainty_is_wide_for_an_unpractised_word_and_for_a_moving_prediction():
    words = np.where(np.arange(12)[:, None] == 11, [1, 9], [1, 2])
    seen = context(1.0, words=words, old=np.where(FIRST, 0.8, 1.0))
    state = SMALL.observe(SMALL.init(seen, KEY), seen, outcomes([5] * 399, [True] * 399, 1.0))
    found = SMALL.uncertainty(state, seen, jnp.array([[5], [0], [11]]))
    assert_allclose(found, [0.05, (0.05**2 + 0.2**2) ** 0.5, 0.5], rtol=1e-5)


def test_uncertainty_is_wide_where_like_predictions_have_missed():
    """Two kinds are both given 0.5, and one always succeeds and the other never: their mean hides the miss."""
    seen = context(np.where(np.arange(12) < 8, 0.5, 0.001), value=np.where(np.arange(12) < 4, 0.9, 0.001))
    played = outcomes([0] * 200 + [4] * 200, [True] * 200 + [False] * 200, 0.5)
    state = SMALL.observe(refreshed(SMALL, seen), seen, played._replace(source=None))
    assert_allclose(SMALL.misses(state.recent, jnp.array([0.5, 0.001])), [200 / 400.6, 0], atol=1e-6)
    assert_allclose(SMALL.uncertainty(state, seen, jnp.array([[1], [11]])), [0.5, 401**-0.5], rtol=1e-5)


def test_added_goals_keep_what_is_known_and_new_ones_keep_only_the_practised_words():
    seen = context()
    state = SMALL.observe(refreshed(SMALL, seen), seen, outcomes([5], [True], 0.5))
    extended, replaced = (SMALL.goals_changed(state, seen, jnp.int32(kept), KEY) for kept in (12, 0))
    assert all(map(np.array_equal, extended, state)) and state.recent.any()
    assert not replaced.filled.any() and not replaced.recent.any() and replaced.practice.sum() == 2


def test_an_unknown_axis_or_lead_is_refused():
    with pytest.raises(ValueError, match="has 'colour'; choose among length, rarity, competence, value"):
        Progress(kinds_by=("colour",)).check(GOALS)
    with pytest.raises(ValueError, match="leads_by has 'luck'; choose among progress, news"):
        Progress(leads_by=("luck",)).check(GOALS)
