"""Programs that use the names of a release get the same behaviour as under the present names."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from magellax.engine import Agent, Engine, MindSettings, TrainState, advance, curricula
from magellax.engine.collectors import Episodic, TownCollector
from magellax.engine.curricula import Context, Curriculum, SelfRegulated, Uniform, optional
from magellax.engine.curricula.optional import as_protocol, implements
from magellax.engine.settings import traced
from magellax.engine.testing import TableBackbone
from magellax.envs import make_env
from magellax.experiments import make_config
from magellax.experiments.cli.train_flags import parse_train
from magellax.experiments.run.costs import state_shapes
from tests.engine.toy import GOALS, PLAIN


def test_fields_are_read_given_and_replaced_under_their_old_names():
    names = "policy learner estimator curriculum watchers goals players key updates episodes tally finite text_fits"
    state = TrainState(**{name: name for name in names.split()})
    assert (state.collector, state.metrics) == (state.players, state.tally) == ("players", "tally")
    assert state == TrainState(*names.split()) and state.replace(tally=1).metrics == 1
    context = Context(*range(7), world="tools")
    assert (context.tools, context.world, context._replace(world=1).tools) == ("tools", "tools", 1)
    assert curricula.SAMPLERS is curricula.CURRICULA and curricula.World is curricula.GoalTools


def test_advance_takes_most_updates():
    with pytest.raises(TypeError, match="unsupported operand"):  # so the value has reached the sum
        advance.trace(PLAIN, state_shapes(PLAIN, GOALS), episodes=1, most_updates=None)


def test_a_subclass_may_override_under_an_old_name():
    class Cautious(SelfRegulated):
        most_review: float = traced(0.25)

    class Constant(Agent):
        def judge(self, policy, text):
            return "judged"

    assert Cautious(most_explore=0.5).most.tolist() == [0.5, 1, 1, 0.25]
    assert SelfRegulated().replace(most_review=0.5).max_review == 0.5
    assert Constant.policy_and_q(None, None, None) == "judged" and Agent.judge is Agent.policy_and_q


def test_mind_stands_for_the_towns_collector():
    town, mind = make_env("zombies"), MindSettings(capacity=9)
    engine = Engine.build(town, *TableBackbone.load(town.phrases), mind=mind)
    assert (engine.collector, engine.mind, PLAIN.mind) == (TownCollector(mind), mind, None)
    parts = [getattr(PLAIN, field.name) for field in dataclasses.fields(Engine)][:-1]
    assert Engine(*parts, mind).collector == PLAIN.replace(mind=mind).collector == TownCollector(mind)
    assert engine.replace(mind=None).collector == Episodic()


def test_a_released_curriculum_keeps_its_optional_members():
    class Released(Curriculum):
        reads_advantage = True

        def goal_room(self):
            return super().goal_room() + 3

    found = [protocol for protocol in optional.PROTOCOLS if implements(Released(), protocol)]
    assert found == [optional.UsesAdvantage, optional.ProposesGoals]
    assert not any(implements(Uniform(), protocol) for protocol in optional.PROTOCOLS)
    assert as_protocol(Released(), optional.ProposesGoals).goal_room() == 3
    assert Uniform().goals_changed(None, None, jnp.int32(0), jax.random.key(0)) == ()


@pytest.mark.parametrize(
    "flags",
    [
        "--curriculum self-regulated --curriculum.max-explore 0.5 --curriculum.focus 0.5",
        "--sampler self-regulated --curriculum.most-explore 0.5 --curriculum.focus 0.5",
        "--sampler=self-regulated --sampler.most_explore=0.5 --sampler.focus 0.5",
    ],
)
def test_every_spelling_of_a_setting_gives_one_run_and_the_released_keys(flags, tmp_path):
    config, *_ = parse_train(None, [*flags.split(), "--out", str(tmp_path)])
    stored = {"sampler": "self-regulated", "curriculum.most_explore": 0.5, "curriculum.focus": 0.5}
    present = {"curriculum": "self-regulated", "curriculum.max_explore": 0.5, "sampler.focus": 0.5}
    assert config == make_config("default", stored) == make_config("default", present)
    assert config.settings().items() >= stored.items() and "curriculum.most_explore" in config.traced()
