"""Settings that are valid alone, but idle or harmful together. They get warnings, as stored runs may have them."""

from collections.abc import Iterator

from magellax.engine import Engine
from magellax.engine.agent import AgentSettings
from magellax.engine.collectors import TownCollector
from magellax.engine.collectors.town.settings import MindSettings
from magellax.engine.curricula import SelfRegulated
from magellax.engine.learners import Learner
from magellax.models.pretrained import Pretrained

_REHEARSAL = "rehearsal_low", "rehearsal_high"
_FACTORS = "rate_low", "rate_high", "entropy_high", *_REHEARSAL


def cautions(engine: Engine) -> Iterator[str]:
    critic, usual = engine.agent.settings, AgentSettings()
    if not engine.agent.has_critic and (critic.critic, critic.critic_layers) != (usual.critic, usual.critic_layers):
        yield "agent.critic and agent.critic_layers have no effect, as this agent has no critic"
    if isinstance(engine.agent.backbone, Pretrained) and getattr(engine.rollout, "list_actions", None) == "never":
        yield "the model is told neither the rules nor its actions; the preset games is for pretrained models"
    if isinstance(engine.curriculum, SelfRegulated):
        yield from regulation_cautions(engine.curriculum, engine.learner)
    if isinstance(engine.collector, TownCollector):
        yield from mind_cautions(engine.collector.mind, engine.learner)


def regulation_cautions(settings: SelfRegulated, learner: Learner) -> Iterator[str]:
    usual = SelfRegulated()

    def idle(names: tuple[str, ...], reason: str) -> Iterator[str]:
        for name in names:
            value = getattr(settings, name)
            neutral = name in _FACTORS and value == 1  # such a factor asks for no effect
            if value != getattr(usual, name) and not neutral:
                yield f"curriculum.{name} has no effect, as {reason}"

    if not settings.reflection:
        yield from idle((*_FACTORS, "max_explore", "max_review", "change_evidence"), "curriculum.reflection is off")
    if getattr(learner, "entropy_weight", None) is None:
        yield from idle(("entropy_high",), "the learner has no entropy bonus")
    if (share := getattr(learner, "rehearsal_share", None)) is None:
        yield from idle(_REHEARSAL, "the learner does not rehearse")
    elif share < 1 <= share * settings.rehearsal_high:
        yield f"curriculum.rehearsal_high allows batches of nothing but rehearsal; keep it under {1 / share:.3g}"
    if settings.autonomy_cap == 1 and any(start for start, _ in settings.stages):
        yield "the syllabus gets no draws once the agent has full control; to keep some, lower curriculum.autonomy_cap"


def mind_cautions(mind: MindSettings, learner: Learner) -> Iterator[str]:
    if not mind.memory and mind.informing not in (0, MindSettings().informing):
        yield "mind.informing has no effect, as mind.memory is off"
    if mind.skips_steps and (gamma := getattr(learner, "gamma", 1)) != 1:
        yield (
            f"learner.gamma is {gamma:g}, but the steps between two decisions are not discounted; "
            "set it to 1, or mind.habit to 1 and mind.steering off"
        )
