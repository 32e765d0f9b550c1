"""The engine's curricula behind `GoalSampler`."""

import json
import os
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from magellax.engine.curricula import CURRICULA
from magellax.engine.testing import TableBackbone
from magellax.experiments.goal_sampler import GoalSampler
from magellax.experiments.goal_sampler.outcomes import checked_outcomes

EASY, HARD = ([f"{verb} {number}" for number in range(10)] for verb in ("count to", "prove lemma"))
GOALS = [*EASY, *HARD, "  Kept\r\nas given \udcff"]
QUICK = {"estimator.batch_size": 16, "estimator.refresh_every": 4, "estimator.learning_rate": 0.003}
TINY_T5 = str(Path(__file__).parents[1] / "models" / "pretrained" / "tiny" / "t5")


@dataclass(frozen=True)
class Hashing(TableBackbone):
    def encode(self, text):
        return [zlib.crc32(word.encode()) % len(self.words) for word in text.split()]


@dataclass(frozen=True)
class Table:
    """A user's model that reads any text, and compiles much sooner than a transformer."""

    def load(self, phrases):
        return Hashing.load(list(map(str, range(64))))


TABLE = "tests.experiments.test_goal_sampler:Table"


def make(seed=0, **settings):
    """All share their compiled programs."""
    return GoalSampler(GOALS, "magellan", seed=seed, settings=QUICK | {"curriculum.epsilon_decay": 1.0} | settings)


def teach(sampler, rounds, easy=1.0, hard=0.0):
    for _ in range(rounds):
        sampler.update(EASY[:8] + HARD[:8], [easy] * 8 + [hard] * 8)


@pytest.mark.slow
def test_it_learns_fractional_outcomes_and_carries_them_to_unseen_text():
    sampler = make()
    assert sampler.competence(["anything"]) == [0.5]
    teach(sampler, 60, easy=0.8, hard=0.3)
    asked = [EASY[0], HARD[0], "Count to 9", "prove lemma 77"]
    assert sampler.competence(asked) == pytest.approx([0.8, 0.3, 0.8, 0.3], abs=0.1)


def test_it_draws_where_competence_moves():
    sampler = make(**{"estimator.learning_rate": 0.001})
    assert sampler.probabilities() == pytest.approx([1 / 21] * 21)
    teach(sampler, 40, easy=0.0, hard=0.0)
    teach(sampler, 24, easy=1.0, hard=0.0)
    chances, drawn = sampler.probabilities(), Counter(sampler.sample(20_000))
    assert sum(chances[:10]) > 0.7
    assert [drawn[goal] / 20_000 for goal in GOALS] == pytest.approx(chances, abs=0.01)
    assert sorted(sampler.sample(21, distinct=True)) == sorted(GOALS)
    firsts = Counter(sampler.sample(2, distinct=True)[0] in EASY for _ in range(300))
    assert firsts[True] / 300 == pytest.approx(sum(chances[:10]), abs=0.08)


@pytest.mark.slow
def test_spread_avoids_goals_that_always_earn_half_marks(tmp_path):
    sampler = GoalSampler(EASY + HARD, "spread", model=TABLE, settings=QUICK | {"curriculum.epsilon_decay": 1.0})
    for _ in range(10):
        sampler.update(EASY[:8] + HARD[:8], [[0.5] * 4] * 8 + [[0, 1, 0, 1]] * 8)
    sampler.add(["count to 99"])
    chances = sampler.probabilities()
    assert sum(chances[10:20]) > 0.8 and chances[20] < min(chances[10:20]) / 2
    assert sampler.diagnostics()["expected_signal"] == pytest.approx(0.5, abs=0.1)  # of all 21 goals
    sampler.save(tmp_path / "sampler")
    assert GoalSampler.load(tmp_path / "sampler").probabilities() == chances


def test_outcomes_may_be_late_and_divided_in_any_way():
    whole, pieces = make(), make()
    drawn = pieces.sample(40)
    pieces.sample(5)  # these never report
    rewards = np.random.default_rng(0).random((40, 2))
    whole.update(drawn[::-1], rewards)
    for goal, (first, second) in zip(drawn[::-1], rewards, strict=True):
        pieces.update([goal], [first])
        pieces.update([goal], [[second]])
    assert whole.competence(GOALS) == pieces.competence(GOALS) != make().competence(GOALS)
    assert whole.probabilities() == pieces.probabilities()
    assert make(seed=1).sample(40) != drawn


def test_added_goals_keep_what_was_learned_and_a_saved_sampler_continues_exactly(tmp_path):
    sampler = make()
    teach(sampler, 9)
    before = sampler.competence(GOALS)
    with pytest.warns(UserWarning, match="added goal 1 repeats goal 0"):
        sampler.add(["count to 99", EASY[0], "数到十"])
    assert sampler.goals == (*GOALS, "count to 99", "数到十")
    assert sampler.competence(GOALS) == before
    assert len(set(sampler.probabilities())) > 1
    sampler.update(sampler.sample(5), [1, 0, True, 0.5, 0])  # too few for an update, so they wait in the file

    sampler.save(tmp_path / "new" / "sampler")
    loaded = GoalSampler.load(tmp_path / "new" / "sampler")
    for one in (sampler, loaded):
        one.update(one.sample(75), [0.5] * 75)
    assert loaded.sample(50) == sampler.sample(50)
    assert loaded.competence(GOALS) == sampler.competence(GOALS)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["sampler"]


def test_a_damaged_or_foreign_file_is_refused(tmp_path):
    path = tmp_path / "sampler.npz"
    make().save(path)
    content, arrays = path.read_bytes(), dict(np.load(path))
    middle = len(content) // 2
    for damaged in (b"", b"text", content[:middle], content[:middle] + b"damage" + content[middle + 6 :]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            GoalSampler.load(path)
    for change, message in [({"format": 4}, "has format 4"), ({"fitted": 3}, "other weights or tokens")]:
        record = json.dumps(json.loads(arrays["record"].tobytes()) | change).encode()
        np.savez(path, **arrays | {"record": np.frombuffer(record, np.uint8)})
        with pytest.raises(ValueError, match=message):
            GoalSampler.load(path)


@pytest.mark.parametrize("arguments", [{"model": "tiny"}, {"device": "gpu"}, {"settings": {"text.longest": 50}}])
def test_a_call_that_gives_a_model_or_its_settings_must_name_the_sampler(arguments):
    with pytest.raises(ValueError, match='name a sampler that has one, such as sampler="magellan"'):
        GoalSampler(GOALS, **arguments)


def test_a_forked_process_is_refused_and_does_not_hang(monkeypatch):
    sampler = make()
    monkeypatch.setattr(os, "getpid", lambda: -1)
    for call in (sampler.sample, lambda: teach(sampler, 1), make):
        with pytest.raises(RuntimeError, match="forked process"):
            call()


def test_unknown_tokens_are_reported():
    with pytest.warns(UserWarning, match="into 2 unknown tokens"):
        GoalSampler(["Is π ≤ 3?", "a"], "uniform", model=TINY_T5)


def test_a_mapping_is_no_list_of_outcomes():
    with pytest.raises(ValueError, match="but got a dict"):
        checked_outcomes({0: 0.3, 1: 0.2}, 2)


def test_a_bad_call_changes_nothing():
    sampler = make()
    for call, message in [
        (lambda: sampler.update(EASY * 2, [1] * 19 + [2]), "item 19 has 2"),
        (lambda: sampler.update(EASY[:1], [float("inf")]), "between 0 and 1"),
        (lambda: sampler.update(EASY[:1], ["1"]), "a number"),
        (lambda: sampler.update(EASY[:1], 1.0), "a number"),
        (lambda: sampler.update(EASY, [1]), "10 goals and 1 outcomes"),
        (lambda: sampler.update([*EASY * 2, "other"], [1] * 21), "'other' is not a goal"),
        (lambda: sampler.competence("one text"), "list of strings"),
        (lambda: sampler.add(["new", "x" * 20_001]), "added goal 1 is the first of 1 goal over"),
        (lambda: sampler.add(["new", " "]), "text is empty"),
        (lambda: sampler.add(["new"], ["group"]), "uses no groups"),
        (lambda: sampler.sample(22, distinct=True), "more than the 21"),
        (lambda: sampler.sample(-1), "whole number"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    fresh = make()
    for one in (sampler, fresh):
        teach(one, 4)
    assert (sampler.goals, sampler.sample(30)) == (fresh.goals, fresh.sample(30))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"goals": []}, "no goals"),
        ({"goals": [{"prompt": "a"}]}, "item 0 is a dict"),
        ({"sampler": "magelan"}, "did you mean magellan"),
        ({"sampler": "eval-alp"}, "extra episodes"),
        ({"sampler": "ek-online-alp"}, "needs each goal's group"),
        ({"settings": {"learner.gamma": 0.9}}, "no setting learner.gamma"),
        ({"settings": {"curriculum.epsilon_end": 2}}, "between 0 and 1"),
        ({"settings": {"estimator.adapters": "shared"}}, "no policy"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        GoalSampler(**{"goals": GOALS, "sampler": "magellan"} | arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CURRICULA if "eval" not in name and name != "self-regulated"])
def test_every_sampler_runs_and_outgrows_its_room(name, tmp_path):
    expert, more = CURRICULA[name].expert_knowledge, [f"count to {number}" for number in range(10, 30)]
    pool = {"curriculum.pool_size": 128} if hasattr(CURRICULA[name], "pool_size") else {}
    groups = ["easy"] * 10 + ["hard"] * 11 if expert else None
    sampler = GoalSampler(GOALS, name, model=TABLE, groups=groups, settings=QUICK | pool)
    teach(sampler, 8, easy=0.0)
    teach(sampler, 8)
    sampler.add(more, ["easy"] * 20 if expert else None)
    chances = sampler.probabilities()
    assert len(chances) == 41 and (max(chances) > 1.01 / 41) == (name != "uniform")
    sampler.save(tmp_path / "sampler")
    assert GoalSampler.load(tmp_path / "sampler").sample(20) == sampler.sample(20)


@pytest.mark.slow
def test_a_pretrained_model_reads_goals_that_are_cut():
    settings = QUICK | {"text.longest": 12, "text.overlong": "cut"}
    with pytest.warns(UserWarning, match="reads only that many"):
        sampler = GoalSampler(GOALS, "magellan", model=TINY_T5, settings=settings)
        teach(sampler, 40)
        easy, hard, longer = sampler.competence([EASY[0], HARD[0], HARD[0] + " and more"])
    assert easy > hard + 0.2 and longer == pytest.approx(hard)
