"""Text environments in pure JAX."""

from magellax.envs.core import Environment, Outcome, Text, spell
from magellax.envs.goals import GoalList, GoalProduct, GoalSpace

__all__ = ["Environment", "GoalList", "GoalProduct", "GoalSpace", "Outcome", "Text", "spell"]
