"""Which steps count as gambles, and that their wins are not rehearsed."""

import jax
import numpy as np
import pytest

from magellax.engine.learners import SIL, Rehearsal, luck
from magellax.engine.learners.luck import Results, marks, n_step_marks
from tests.engine.tables import network, one_step

WIN, LOSS, LATE_WIN = (one_step(ended=True, reward=reward) for reward in (1.0, 0.0, 0.5))
OTHER = LOSS._replace(action=LOSS.action * 0)
record = jax.jit(Results.recorded)


def joined(axis, *steps):
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=axis), *steps)


@pytest.mark.parametrize(
    ("rollouts", "wanted"),
    [
        ([WIN, WIN], False),
        ([WIN, LATE_WIN], False),
        ([WIN, OTHER], False),
        ([WIN, LOSS, WIN], True),
        ([joined(1, WIN, LOSS)], True),
        ([WIN, WIN._replace(next_text=WIN.text)], True),
    ],
)
def test_a_step_is_a_gamble_once_it_has_had_two_results(rollouts, wanted):
    table = Results.empty()
    for rollout in rollouts:
        table = record(table, rollout)
    assert table.lucky(marks(WIN)[0]) == wanted and not table.lucky(marks(OTHER)[0])


def test_steps_that_share_a_slot_are_not_confused(monkeypatch):
    monkeypatch.setattr(luck, "SLOTS", 1)
    table = Results.empty().recorded(joined(1, WIN, LOSS))
    assert table.lucky(marks(WIN)[0]) and not table.lucky(marks(OTHER)[0])
    assert not table.recorded(OTHER).varies.any()


def test_a_transition_has_the_marks_of_its_own_episode_alone():
    window = joined(0, one_step(), OTHER, WIN, WIN)
    own = np.asarray(marks(window))[:, 0].tolist()
    assert n_step_marks(window, 2, 3).tolist() == [[own[0], own[1], [0, 0]], [own[1], [0, 0], [0, 0]]]


@pytest.mark.parametrize(("kind", "after_the_loss"), [(SIL, [0, 0]), (Rehearsal, [1, 2])])
def test_sil_stops_rehearsing_a_win_that_proves_to_be_luck(kind, after_the_loss):
    learner = kind(batch_size=4, replay_size=8, rehearsal_size=8, rehearsal_share=1.0, n_step=1, horizon=0)
    state, rehearsed = learner.init(network([[0.5] * 2] * 2, np.zeros((2, 2))), jax.device_put(WIN)), []
    replayed = jax.jit(learner.replayed)
    for step in (WIN, LOSS, WIN):
        state, batch = replayed(state, step, jax.random.key(0))
        rehearsed.append(np.count_nonzero(batch.achieved))
    assert rehearsed == [1, *after_the_loss]
