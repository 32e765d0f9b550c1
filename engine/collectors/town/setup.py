"""What an engine in a town must have."""

from collections.abc import Sequence
from functools import partial

from magellax.engine.collectors.town.settings import MindSettings
from magellax.engine.curricula import Curriculum, Uniform
from magellax.engine.rollout import RolloutSettings
from magellax.engine.settings import check_settings
from magellax.envs import Environment
from magellax.envs.town import Town
from magellax.models import Backbone, Lexicon
from magellax.models.pretrained import Pretrained


def check_town(env: Environment, mind: MindSettings, rollout: RolloutSettings, curricula: Sequence[Curriculum]) -> None:
    if not isinstance(env, Town):
        raise ValueError("only the people of a town have a mind; leave it out, or choose zombies or party")
    check_settings("mind", mind)
    mind.check(env.steps, env.recalled)
    if rollout.steps != env.steps:
        raise ValueError(f"a town's worlds are played whole, so rollout.steps must be {env.steps}; leave it out")
    if [type(one) for one in curricula] != [Uniform]:
        raise ValueError("a town has one goal, and nothing for a sampler to choose; use uniform, and no watchers")


def town_lexicon(env: Environment, mind: MindSettings, backbone: Backbone) -> Lexicon:
    """Free thoughts need an id for every token, and more room in a prompt."""
    assert isinstance(env, Town)
    if mind.thoughts != "free":
        return Lexicon.build(backbone.tokenizer, env.phrases, env.longest_text)
    if not isinstance(backbone, Pretrained):
        raise ValueError("free thoughts are written by a pretrained model; give a Hugging Face id or folder as --model")
    longest = partial(env.longest_text, thought=mind.thought_tokens)
    return Lexicon.build(backbone.tokenizer, env.phrases, longest, backbone.architecture.vocabulary)
