"""Curricula: which goals to practise."""

from magellax.engine.curricula.base import Context, Curriculum, Distribution, Draws, Episodes, Labels, Uniform
from magellax.engine.curricula.frontier import Frontier
from magellax.engine.curricula.magellan import Magellan

SAMPLERS: dict[str, type[Curriculum]] = {"frontier": Frontier, "uniform": Uniform, "magellan": Magellan}

__all__ = [
    "SAMPLERS",
    "Context",
    "Curriculum",
    "Distribution",
    "Draws",
    "Episodes",
    "Frontier",
    "Labels",
    "Magellan",
    "Uniform",
]
