"""BabyAI-Text: follow a mission in a small grid world that is described in sentences."""

from magellax.envs.babyai_text.env import BabyAIText

__all__ = ["BabyAIText"]
