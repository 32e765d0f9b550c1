"""The check that a run's text fits in the positions that its model is made to read."""

from magellax.engine import Engine
from magellax.engine.completions import WritingAgent
from magellax.engine.learners.simulated import SimulatedAgent
from magellax.envs.listed import ListedTexts
from magellax.experiments.goals import TextSettings
from magellax.models.pretrained.model import Pretrained


def check_positions(engine: Engine, settings: TextSettings) -> None:
    agent = engine.agent
    limit = agent.backbone.architecture.positions if isinstance(agent.backbone, Pretrained) else None
    prompt, following = agent.lexicon.prompt_length, agent.lexicon.candidate_length
    if isinstance(agent, WritingAgent):
        following = agent.sampling.max_tokens
    elif isinstance(agent, SimulatedAgent):  # its model only estimates
        following = 0
    if limit is None or settings.verbatim or prompt + following <= limit:
        return
    mends = (
        [f"lower learner.max_tokens to {limit - prompt}"] if isinstance(agent, WritingAgent) and prompt < limit else []
    )
    if isinstance(engine.env, ListedTexts):
        mends.append("leave long goals out with a lower text.longest and text.overlong drop")
    else:
        mends.append("choose settings of the environment that give less text")
    raise ValueError(
        f"the longest prompt's {prompt} tokens and the {following} that may follow exceed the model's {limit} "
        f"positions; {', or '.join(mends)}, or use a model with more"
    )
