"""Little-Zoo: grasp or grow one of four objects, along the food chain water, plant, herbivore, carnivore."""

from magellax.envs.little_zoo.env import LittleZoo

__all__ = ["LittleZoo"]
