"""A town of several agents, with two scenarios on one set of rules."""

from magellax.envs.town.env import Party, Town, Zombies

__all__ = ["Party", "Town", "Zombies"]
