"""The environment of a simulated learner, and asking a run on a file of goals about other texts."""

from collections.abc import Sequence
from pathlib import Path

from magellax.engine import Engine
from magellax.engine.learners.simulated import SimulatedLearner
from magellax.engine.state import build_lexicon
from magellax.envs.problems import Problems
from magellax.envs.simulated import Simulated
from magellax.experiments.config import RunConfig
from magellax.experiments.formatting import counted, quoted
from magellax.experiments.goals.entries import Entry
from magellax.experiments.goals.reading import print_warning, within_length
from magellax.experiments.goals.settings import TextSettings
from magellax.experiments.run.goal_copy import goal_file, source_of
from magellax.experiments.run.positions import check_positions


def simulated_environment(config: RunConfig, folder: Path | None, *, training: bool) -> Simulated:
    """A resumed run or a branch reads the stored goals."""
    assert isinstance(config.learner, SimulatedLearner)
    if config.text.answer_column is not None or not config.text.chat_template or config.text.template_arguments:
        raise ValueError("an answer column and a chat template are for problems; add --learner grpo, or drop them")
    groups = goal_file(config, folder, training=training).groups
    config.learner.check(tuple(groups))
    if training:
        _warn_of_ineffective_settings(config, config.learner, groups)
    listed = Simulated.listed(groups, source_of(config), config.text.held_out)
    return Simulated(*listed, config.text.longest, verbatim=config.text.verbatim)


def knowing(engine: Engine, texts: Sequence[str], settings: TextSettings) -> Engine:
    """Extend the engine of a run on a file of goals, so that it can estimate competence on new `texts`."""
    if not isinstance(engine.env, Simulated | Problems):
        return engine
    env, agent = engine.env.including(texts), engine.agent
    unseen = env.texts[len(engine.env.texts) :]
    if not unseen:
        return engine
    list(within_length((Entry("goal", *goal) for goal in enumerate(texts, 1)), asking(settings), print_warning))
    if engine.curriculum.expert_knowledge:
        raise ValueError(
            f"the curriculum estimates by group, and {quoted(unseen[0])} is not among its goals, so it has none; "
            "ask about the run's own goals, or use a run of another curriculum"
        )
    agent = agent.replace(lexicon=agent.batching.place(build_lexicon(engine.collector, env, agent.backbone)))
    check_positions(engine.replace(env=env, agent=agent), settings)
    return engine.replace(env=env, agent=agent.replace(env=env) if isinstance(env, Simulated) else agent)


def asking(settings: TextSettings, column: str | None = None) -> TextSettings:
    """Return the text settings for query goals: no groups, and long goals are cut rather than dropped."""
    overlong = "cut" if settings.overlong == "drop" else settings.overlong
    template = settings.prompt_template if column is None else None
    return TextSettings(
        column,
        group_column="",
        longest=settings.longest,
        overlong=overlong,
        prompt_template=template,
        verbatim=settings.verbatim,
    )


def _warn_of_ineffective_settings(config: RunConfig, learner: SimulatedLearner, groups: dict[str, list[str]]) -> None:
    if late := [
        name for name, onset in zip(groups, learner.onsets(len(groups)), strict=True) if onset >= config.episodes
    ]:
        print_warning(
            f"the run ends before the onset of {counted(len(late), 'group')}, from {late[0]!r}; see learner.onset"
        )
    if config.text.held_out and (small := [name for name in groups if config.text.held_out * len(groups[name]) < 1]):
        print_warning(
            f"text.held_out is too small to hold out a goal of {counted(len(small), 'group')}, from {small[0]!r}"
        )
