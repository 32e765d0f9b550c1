"""Goals as free text: from a user's file, a folder, the Hugging Face hub or a generator.

`sources` reads rows, `layouts` makes a goal of each, `reading` selects the goals, and a run keeps a `GoalSet` of them.
"""

from magellax.experiments.goals.reading import Goals, read_goals
from magellax.experiments.goals.settings import TextSettings

__all__ = ["Goals", "TextSettings", "read_goals"]
