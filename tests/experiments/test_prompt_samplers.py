"""The samplers in NumPy, and what `GoalSampler` does for any trainer."""

import copy
import io
import json
import multiprocessing
import pickle
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from magellax.experiments import GoalSampler
from magellax.experiments.goal_sampler import informative
from magellax.experiments.goal_sampler.prompts import shared_openings, text_of

KINDS = {"Repeat the number {}.": 1.0, "What is {} squared?": 0.5, "Prove that {} is lucky.": 0.0}
CHANCE = {kind.format(number): chance for kind, chance in KINDS.items() for number in range(100, 140)}
PROMPTS = list(CHANCE)
SYSTEM = {"role": "system", "content": "Think step by step. " * 80}


def chat(text):
    return [SYSTEM, {"role": "user", "content": [{"type": "text", "text": text}, {"type": "image", "url": "a.png"}]}]


def make(name=None, **options):
    return GoalSampler(PROMPTS, name, groups=[text[:4] for text in PROMPTS] if name == "sec" else None, **options)


def train(sampler, steps, chance=CHANCE.get):
    random = np.random.default_rng(0)
    for _ in range(steps):
        batch = sampler.sample(8, distinct=True)
        sampler.update(batch, [random.random(8) < chance(prompt) for prompt in batch])
    return sampler


def test_it_carries_what_it_learns_to_unseen_prompts_and_draws_the_informative_ones():
    sampler = train(make(), 20)
    assert sampler.competence([kind.format(777) for kind in KINDS]) == pytest.approx([1, 0.5, 0], abs=0.12)
    chances, drawn = sampler.probabilities(), Counter(sampler.sample(20_000))
    assert sum(chances[40:80]) > 0.9
    assert [drawn[prompt] / 20_000 for prompt in PROMPTS] == pytest.approx(chances, abs=0.005)
    found = sampler.diagnostics()
    assert found["expected_signal"] > 0.85 and found["signal"] > 0.8 and found["calibration_error"] < 0.1
    assert found["competence"] == pytest.approx(0.5, abs=0.05) and 0.33 < found["coverage"] < 0.6


def test_it_follows_a_policy_that_improves():
    sampler = train(train(make(), 20), 40, lambda prompt: min(CHANCE[prompt] + 0.5, 1))
    assert sum(sampler.probabilities()[80:]) > 0.8 and sampler.diagnostics()["progress"] > 0.2


def graded(sampler, steps, rewards, size=8):
    """`rewards` maps a prompt's first word to the rewards that it earns, each as likely as the others."""
    random = np.random.default_rng(0)
    for _ in range(steps):
        batch = sampler.sample(8, distinct=True)
        sampler.update(batch, [random.choice(rewards[prompt.split()[0]], size) for prompt in batch])
    return sampler


HALF_MARKS = {"Repeat": [0.5], "What": [0, 0, 1], "Prove": [0]}


@pytest.mark.parametrize(
    ("name", "rewards", "size", "least"),
    [
        ("informative", HALF_MARKS, 8, 0.95),
        ("informative", HALF_MARKS, 1, 0.9),
        ("informative", {"Repeat": [0.49, 0.51], "What": [0.1, 0.1, 0.1, 0.9], "Prove": [0.09, 0.11]}, 8, 0.95),
        ("informative", {"Repeat": [0.5], "What": [0.1, 0.3], "Prove": [0.9]}, 8, 0.7),
        ("mopps", HALF_MARKS, 8, 0.75),
        ("greso", HALF_MARKS, 8, 0.75),
        ("sec", HALF_MARKS, 8, 0.95),
    ],
)
def test_draws_go_to_prompts_whose_rewards_vary_and_not_to_those_that_earn_half_marks(name, rewards, size, least):
    sampler = graded(make(name), 50, rewards, size)
    assert sum(sampler.probabilities()[40:80]) > least
    assert np.mean([CHANCE[prompt] == 0.5 for _ in range(50) for prompt in sampler.sample(8)]) > least - 0.05


def test_the_spread_is_carried_to_unseen_prompts_and_followed_as_it_changes():
    sampler = graded(make(), 30, HALF_MARKS)
    sampler.add(unseen := [kind.format(777) for kind in KINDS])
    assert sampler.probabilities()[-2] > 20 * sampler.probabilities()[-3]
    assert sampler.competence(unseen) == pytest.approx([0.5, 1 / 3, 0], abs=0.12)
    graded(sampler, 40, {"Repeat": [0.25, 0.75], "What": [1], "Prove": [0]})
    assert sum(sampler.probabilities()[:40]) > 0.8


@pytest.mark.parametrize(("rewards", "signal"), [([0.5], 0), ([0.01, 0.02, 0.03], 1)])
def test_the_expected_signal_of_graded_rewards_is_the_chance_that_they_differ(rewards, signal):
    found = graded(make(), 20, dict.fromkeys(HALF_MARKS, rewards)).diagnostics()
    assert (found["signal"], found["expected_signal"]) == pytest.approx((signal, signal), abs=0.1)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=16))
def test_mopps_counts_graded_rewards_as_successes_and_failures_of_the_same_variance(rewards):
    sampler = GoalSampler(["a"], "mopps")
    sampler.update(["a"], [rewards])
    successes, failures = (np.concatenate(sampler._chooser._posterior(slice(None))) - 1) / len(rewards)
    assert (successes + failures, successes * failures) == pytest.approx((1, np.var(rewards)), abs=1e-9)
    assert sampler.competence(["a"]) == pytest.approx([(1 + sum(rewards)) / (2 + len(rewards))])


@pytest.mark.parametrize("name", ["informative", "mopps"])
def test_a_sampler_of_format_2_continues_and_learns_the_spread(name):
    sampler = train(make(name), 5)
    arrays = dict(np.load(io.BytesIO(sampler.state_dict()["archive"])))
    record = json.loads(arrays.pop("record").tobytes())
    arrays = {key: x for key, x in arrays.items() if "." not in key and key != "partial_credit"}

    def loaded(version):
        text = json.dumps(record | {"format": version}).encode()
        np.savez(file := io.BytesIO(), record=np.frombuffer(text, np.uint8), **arrays)
        (other := make()).load_state_dict({"archive": file.getvalue()})
        return other

    assert graded(loaded(2), 10, HALF_MARKS).sample(50) == graded(sampler, 10, HALF_MARKS).sample(50)
    with pytest.raises(ValueError, match="does not fit"):
        loaded(3)


def test_a_prompts_own_record_counts_and_a_group_is_one_observation():
    one, many = make(), make()
    one.update(PROMPTS[:1], [[1] * 32])
    many.update(PROMPTS[:32], [1] * 32)
    assert one.competence(PROMPTS[:1]) > one.competence(PROMPTS[39:40]) < many.competence(PROMPTS[39:40])


def test_a_groups_evidence_equals_numerical_integration():
    def moment(power):
        density = stats.norm(-1, 2).pdf
        return integrate.quad(lambda x: x**power * density(x) * stats.binom.pmf(6, 8, 1 / (1 + np.exp(-x))), -20, 20)[0]

    mean = moment(1) / moment(0)
    slope, curvature = informative._evidence(-1, 4, 6, 8)
    assert (-1 + 4 * slope, 4 - 16 * curvature) == pytest.approx((mean, moment(2) / moment(0) - mean**2), abs=1e-4)


def test_a_large_set_is_scored_in_part_and_does_not_favour_the_prompts_it_has_seen(monkeypatch):
    monkeypatch.setattr(informative, "MAX_SCORED", 100)
    monkeypatch.setattr(informative, "FRESH", 20)
    sampler = train(make(settings={"sampler.power": 0}), 3)
    chances, seen = np.array(sampler.probabilities()), sampler._monitor.seen
    assert (chances == chances.min()).sum() > 50 and chances.sum() == pytest.approx(1)
    assert chances[seen] == pytest.approx(1 / 120)
    assert len(set(sampler.sample(3000))) > 110
    assert all(len(set(sampler.sample(count, distinct=True))) == count for count in [0, *[5] * 30, 120])
    twin = pickle.loads(pickle.dumps(sampler))
    assert sampler.diagnostics() and sampler.sample(200) == twin.sample(200)


@pytest.mark.parametrize("name", ["informative", "greso", "sec"])
def test_rewards_listed_one_by_one_make_the_same_groups(name):
    flat, nested, rewards = make(name), make(name), [[1, 0, None], [0, 0, 0], [1, 1, 1]]
    nested.update(PROMPTS[::40], rewards)
    flat.update(PROMPTS[::40] * 3, np.array(rewards, float).T.ravel())
    assert flat.probabilities() == nested.probabilities() and flat.diagnostics()["signal"] == pytest.approx(1 / 3)


def test_the_rivals_by_hand():
    rewards = [[1, 1, 1, 1], [1, 1, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]]
    mopps, greso, sec = samplers = make("mopps"), make("greso", settings={"sampler.keep": 0.5}), make("sec")
    for sampler in samplers:
        sampler.update([PROMPTS[number] for number in (0, 0, 40, 80)], rewards)
    assert mopps.competence([PROMPTS[0], PROMPTS[80], "new"]) == pytest.approx([7 / 8, 1 / 6, 0.5])
    assert np.array(greso.probabilities())[[0, 80, 40]] / greso.probabilities()[1] == pytest.approx([0.25, 0.5, 1])
    assert sec.probabilities()[40] / sec.probabilities()[0] == pytest.approx(np.exp(0.5 / 0.1), rel=1e-3)
    assert sum(CHANCE[prompt] == 0.5 for prompt in train(mopps, 60).sample(16)) >= 13


@pytest.mark.parametrize("name", ["informative", "mopps", "greso", "sec"])
def test_every_way_of_saving_continues_exactly(name, tmp_path):
    sampler = train(make(name, seed=3, reward_range=(-1, 1)), 3)
    sampler.add(["What is 5 squared?"], ["What"] if name == "sec" else None)
    sampler.save(tmp_path / "sampler")
    adopted = GoalSampler(["other"])
    adopted.load_state_dict(sampler.state_dict())
    copies = [GoalSampler.load(tmp_path / "sampler"), pickle.loads(pickle.dumps(sampler)), adopted]
    wanted, *found = (train(one, 3, lambda _: 0.3) for one in (sampler, *copies))
    drawn = wanted.sample(30)
    for one in found:
        assert one.sample(30) == drawn and one.diagnostics() == pytest.approx(wanted.diagnostics(), abs=1e-6)


def test_chats_come_back_as_given_and_their_system_prompt_is_set_aside(tmp_path):
    chats = list(map(chat, PROMPTS))
    sampler, plain = train(GoalSampler(chats), 4, lambda one: CHANCE[one[1]["content"][0]["text"]]), train(make(), 4)
    assert sampler.probabilities() == plain.probabilities()
    assert all(any(one is given for given in chats) for one in sampler.sample(5))
    from_a_table = copy.deepcopy(chats[0])
    from_a_table[1]["content"][0]["url"] = None
    sampler.update([from_a_table], [1])
    sampler.save(tmp_path / "sampler")
    assert GoalSampler.load(tmp_path / "sampler").goals == tuple(chats)


def test_only_a_long_common_opening_is_set_aside():
    wrapped = [SYSTEM["content"] + text for text in PROMPTS[:41]]
    assert [text_of(text, shared_openings(wrapped)) for text in wrapped] == PROMPTS[:41]
    assert shared_openings(PROMPTS[:40]) == shared_openings(wrapped[:1]) == []


def test_rewards_are_scaled_and_missing_ones_skipped():
    scaled, plain = make(reward_range=(-1, 3)), make()
    scaled.update(PROMPTS[:4], [[3, None, -1], np.array([np.nan, 1]), [None], None])
    plain.update(PROMPTS[:2], [[1, 0], 0.5])
    assert scaled.competence(PROMPTS) == pytest.approx(plain.competence(PROMPTS))
    assert scaled.diagnostics()["coverage"] == 2 / 120
    with pytest.raises(ValueError, match="between -1 and 3, but item 0 has 4"):
        scaled.update(PROMPTS[:1], [4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward_range": (1, 1)}, "reward_range must be"),
        ({"settings": {"power": 1}}, "choose from sampler.power"),
        ({"settings": {"sampler.epsilon": 2}}, "between 0 and 1"),
        ({"sampler": "informative", "model": "tiny"}, "has no model"),
        ({"sampler": "sec"}, "needs each goal's group"),
        ({"goals": [[{"role": "user", "content": [{"text": "a", "image": object()}]}]]}, "plain data"),
        ({"goals": ["a", "a"], "sampler": "sec", "groups": ["x", "y"]}, "in another group"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        GoalSampler(**{"goals": PROMPTS} | options)


def test_two_threads_lose_no_update():
    sampler = make("mopps", settings={"sampler.decay": 1})
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: sampler.update(PROMPTS[:1] * 10, [1] * 10), range(200)))
    sys.setswitchinterval(interval)
    assert sampler.competence(PROMPTS[:1]) == [2001 / 2002] and sampler._monitor.groups == 200


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_works_on_its_own_copy():
    sampler = train(make(), 1)
    worker = multiprocessing.get_context("fork").Process(target=train, args=(sampler, 2), daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0 and sampler._monitor.groups == 8


def test_the_default_never_imports_jax():
    script = "import sys, magellax.experiments.trl as t; s = t.GoalSampler(['a']); s.update(s.sample(), [1]); "
    subprocess.run([sys.executable, "-c", script + "s.state_dict(); assert 'jax' not in sys.modules"], check=True)
