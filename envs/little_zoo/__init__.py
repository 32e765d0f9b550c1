"""Little-Zoo: grasp or grow one of four objects, along the food chain water, plant, herbivore, carnivore."""

from magellax.envs.little_zoo.env import LittleZoo
from magellax.envs.little_zoo.shifting import ShiftingZoo
from magellax.envs.little_zoo.tasks import TaskZoo

__all__ = ["LittleZoo", "ShiftingZoo", "TaskZoo"]
