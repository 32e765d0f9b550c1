"""Text environments in pure JAX."""

from magellax.envs.auto_reset import step_and_reset
from magellax.envs.babyai_text import BabyAIText
from magellax.envs.core import Environment, Outcome, Text, spell
from magellax.envs.goals import GoalList, GoalProduct, GoalSpace
from magellax.envs.little_zoo import LittleZoo
from magellax.envs.reasoning import Reasoning
from magellax.envs.registry import make_env
from magellax.envs.written import JudgesAnswers, RewardError, VerifiesAnswers, WrittenTask

__all__ = [
    "BabyAIText",
    "Environment",
    "GoalList",
    "GoalProduct",
    "GoalSpace",
    "JudgesAnswers",
    "LittleZoo",
    "Outcome",
    "Reasoning",
    "RewardError",
    "Text",
    "VerifiesAnswers",
    "WrittenTask",
    "make_env",
    "spell",
    "step_and_reset",
]
