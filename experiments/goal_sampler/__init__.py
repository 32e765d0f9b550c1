"""Samplers of prompts as one ordinary Python object, for a trainer of your own."""

from magellax.experiments.goal_sampler.sampler import GoalSampler

__all__ = ["GoalSampler"]
