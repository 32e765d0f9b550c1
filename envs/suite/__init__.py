"""Small tasks that tell curricula apart. Each isolates one reason why uniform draws fail, or is a control."""

from magellax.envs.suite.chain import Chain
from magellax.envs.suite.crafting import Crafting
from magellax.envs.suite.flashcards import Flashcards
from magellax.envs.suite.frozen_lake import FrozenLake
from magellax.envs.suite.programs import Programs
from magellax.envs.suite.sokoban import Sokoban

__all__ = ["Chain", "Crafting", "Flashcards", "FrozenLake", "Programs", "Sokoban"]
