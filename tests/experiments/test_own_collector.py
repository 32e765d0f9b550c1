"""A third collector trains, resumes and reports, and the engine knows nothing of it."""

import re
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from magellax.engine.collectors import Episodic, default_collector
from magellax.engine.testing import check_collector
from magellax.experiments import load_run, train
from magellax.experiments.run.programs import Programs
from tests.engine.toy import GOALS, build
from tests.experiments.doors import ROOT, doors_config
from tests.experiments.fake import sharing
from tests.experiments.groups import GroupedDoors, GroupHook, Groups

SETTINGS = {
    "env": "tests.experiments.groups:GroupedDoors",
    "curriculum": "magellan",
    "learner.learning_rate": 0.03,
    "learner.target_rate": 0.5,
    "evaluation.every": 400,
    "evaluation.held_out": 0,
}


@pytest.mark.slow
def test_it_trains_resumes_and_adds_to_the_metrics_the_folder_and_the_report(tmp_path, monkeypatch):
    with sharing(Programs(doors_config(**SETTINGS))):
        train(doors_config(**SETTINGS, episodes=400), tmp_path, quiet=True)
        summary = train(doors_config(**SETTINGS, episodes=1200), tmp_path, quiet=True)
    assert summary["updates"] == 1200 / 8  # every episode ends within its update
    assert summary["success/train/easy"] > 0.9 and summary["success/train/impossible"] == 0
    assert summary["groups/pass_at_k"] == pytest.approx(2 / 3)  # all but the impossible third
    assert (tmp_path / "groups.txt").read_text().split() == [f"{n}:{10 * n}" for n in range(1, 31)]
    assert "Pass &lt;at&gt; k" in (tmp_path / "report.html").read_text()
    again = (run := load_run(tmp_path)).evaluate()
    assert again == pytest.approx({name: summary[name] for name in again})

    monkeypatch.setattr(GroupHook, "metrics", lambda *_: {"episodes": 1})
    with pytest.raises(ValueError, match="GroupHook logs episodes"):
        run.evaluate()
    monkeypatch.setattr(GroupedDoors, "collector", Groups(size=2))
    with pytest.raises(ValueError, match=r"trained with collector Groups\{'size': 4\}"):
        load_run(tmp_path).evaluate()


def test_a_faulty_collector_is_refused_and_an_unrelated_attribute_is_ignored():
    misspelt = SimpleNamespace(spec=print, init=print, collect=print, evaluation=print)
    for collector, fault in ((misspelt, "lacks evaluate"), (Groups, "is a class")):
        with pytest.raises(ValueError, match=fault):
            default_collector(SimpleNamespace(collector=collector))
    assert default_collector(SimpleNamespace(collector="of stamps")) == Episodic()


@pytest.mark.parametrize("collector", [Episodic(), Groups()], ids=["episodic", "groups"])
def test_the_contract_passes_sound_collectors_and_names_a_broken_clause(collector):
    check_collector(build(collector=collector), GOALS)

    class WrongSpec(type(collector)):
        def spec(self, env, agent, rollout, goals):
            return super().spec(env, agent, rollout.replace(envs=3), goals)

    with pytest.raises(AssertionError, match="spec must give the shapes"):
        check_collector(build(collector=WrongSpec()), GOALS)


def test_a_state_that_changes_its_dtype_or_a_misshapen_experience_is_refused():
    class Drifting(Groups):
        def init(self, actor, source, key):
            return jnp.bool(False)

    class Misshapen(Groups):
        def collect(self, *arguments):
            state, experience = super().collect(*arguments)
            return state, experience._replace(valid=jnp.ones(1, bool))

    class ShortOfNews(Groups):
        def collect(self, *arguments):
            state, experience = super().collect(*arguments)
            return state, experience._replace(episodes=experience.episodes._replace(news=jnp.ones((1, 4), int)))

    faults = (Drifting(), "must keep the structure"), (Misshapen(), "shape prefix"), (ShortOfNews(), "assert_shape")
    for collector, message in faults:
        with pytest.raises(AssertionError, match=message):
            check_collector(build(collector=collector), GOALS)


@pytest.mark.parametrize("name", ["step", "state", "evaluation"])
def test_the_core_names_no_kind_of_run(name):
    source = Path(ROOT, "engine", f"{name}.py").read_text(encoding="utf-8")
    assert re.findall(r"(?i)\b(?:town|mind|simulated|self.?regulated|sac\b)\w*", source) == []
