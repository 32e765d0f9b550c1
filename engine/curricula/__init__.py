"""Curricula: which goals to practise."""

from magellax.engine.curricula.balanced import Balanced
from magellax.engine.curricula.base import (
    Context,
    Curriculum,
    Distribution,
    Draws,
    Episodes,
    GoalTools,
    Labels,
    Uniform,
)
from magellax.engine.curricula.evaluated import EKEvalALP, EvalALP
from magellax.engine.curricula.frontier import Frontier
from magellax.engine.curricula.magellan import Magellan
from magellax.engine.curricula.online import EKOnlineALP, OnlineALP
from magellax.engine.curricula.oracle import EKUniform, Oracle
from magellax.engine.curricula.plr import PLR
from magellax.engine.curricula.progress import Progress
from magellax.engine.curricula.regulated.loop import SelfRegulated
from magellax.engine.curricula.shortlist import Learnability, Shortlisting, TargetDifficulty
from magellax.engine.curricula.spread import Spread
from magellax.engine.curricula.syllabus import SyllabusLP

CURRICULA: dict[str, type[Curriculum]] = {
    "progress": Progress,
    "balanced": Balanced,
    "frontier": Frontier,
    "uniform": Uniform,
    "magellan": Magellan,
    "online-alp": OnlineALP,
    "ek-online-alp": EKOnlineALP,
    "eval-alp": EvalALP,
    "ek-eval-alp": EKEvalALP,
    "learnability": Learnability,
    "target-difficulty": TargetDifficulty,
    "spread": Spread,
    "plr": PLR,
    "syllabus-lp": SyllabusLP,
    "ek-uniform": EKUniform,
    "oracle": Oracle,
    "self-regulated": SelfRegulated,
}

__all__ = [
    "CURRICULA",
    "PLR",
    "Balanced",
    "Context",
    "Curriculum",
    "Distribution",
    "Draws",
    "EKEvalALP",
    "EKOnlineALP",
    "EKUniform",
    "Episodes",
    "EvalALP",
    "Frontier",
    "GoalTools",
    "Labels",
    "Learnability",
    "Magellan",
    "OnlineALP",
    "Oracle",
    "Progress",
    "SelfRegulated",
    "Shortlisting",
    "Spread",
    "SyllabusLP",
    "TargetDifficulty",
    "Uniform",
]
