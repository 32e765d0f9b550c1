"""Goals as a model's tokens: whether it can read them all, and adding new ones to an engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from magellax.engine import Engine
from magellax.engine.completions import WritingAgent
from magellax.engine.learners.simulated import SimulatedAgent
from magellax.engine.state import build_lexicon
from magellax.envs.listed import ListedTexts
from magellax.envs.problems import Problems
from magellax.envs.simulated import Simulated
from magellax.experiments.formatting import counted, quoted
from magellax.experiments.goals.layouts import Goal
from magellax.experiments.goals.reading import within_length
from magellax.experiments.goals.rows import Warn
from magellax.experiments.goals.settings import TextSettings
from magellax.experiments.storage.folder import warn
from magellax.models.pretrained.model import Pretrained


def with_goals(engine: Engine, texts: Sequence[str], settings: TextSettings) -> Engine:
    """Extends the engine of a run on a file of goals, so that it can be asked about new `texts`."""
    if not isinstance(engine.env, Simulated | Problems):
        return engine
    env, agent = engine.env.including(texts), engine.agent
    unseen = env.texts[len(engine.env.texts) :]
    if not unseen:
        return engine
    within_length((Goal("goal", *goal) for goal in enumerate(texts, 1)), settings.for_queries(), warn)
    if engine.curriculum.expert_knowledge:
        raise ValueError(
            f"the curriculum estimates by group, and {quoted(unseen[0])} is not among its goals, so it has none; "
            "ask about the run's own goals, or use a run of another curriculum"
        )
    agent = agent.replace(lexicon=agent.batching.place(build_lexicon(engine.collector, env, agent.backbone)))
    check_positions(engine.replace(env=env, agent=agent), settings)
    return engine.replace(env=env, agent=agent.replace(env=env) if isinstance(env, Simulated) else agent)


def check_positions(engine: Engine, settings: TextSettings) -> None:
    """Refuses a run whose text does not fit in the positions that its model is made to read."""
    agent = engine.agent
    limit = agent.backbone.architecture.positions if isinstance(agent.backbone, Pretrained) else None
    prompt, following = agent.lexicon.prompt_length, agent.lexicon.candidate_length
    if isinstance(agent, WritingAgent):
        prompt, following = agent.prompt_tokens, agent.sequence_tokens
    elif isinstance(agent, SimulatedAgent):  # its model only estimates
        following = 0
    if limit is None or settings.verbatim or prompt + following <= limit:
        return
    mend = "choose settings of the environment that give less text"
    if isinstance(engine.env, ListedTexts):
        mend = "leave long goals out with a lower text.longest and text.overlong drop"
    if isinstance(agent, WritingAgent) and agent.script:
        mend = "lower rollout.window" if agent.script.window else "show only the last few turns with rollout.window"
        mend += ", or lower rollout.episode_tokens" if agent.script.budget else ", or lower rollout.turns"
    elif isinstance(agent, WritingAgent) and prompt < limit:
        mend = f"lower learner.max_tokens to {limit - prompt}, or {mend}"
    raise ValueError(
        f"the longest prompt's {prompt} tokens and the {following} that may follow exceed the model's {limit} "
        f"positions; {mend}, or use a model with more"
    )


def warn_of_unknown_tokens(tokenizer: object, tokens: Any, warn: Warn) -> None:
    """`tokens` holds those of all the goals."""
    unknown = getattr(tokenizer, "unknown", None)
    if unknown is not None and (count := int(np.sum(np.asarray(tokens) == unknown))):
        warn(
            f"the model's tokenizer turns text of the goals into {counted(count, 'unknown token')}, so different "
            "goals may look alike to it; use a model whose vocabulary covers them"
        )
