"""Small games for agents that write their actions."""

from magellax.envs.games.guess_number import GuessNumber
from magellax.envs.games.random_lake import RandomLake

__all__ = ["GuessNumber", "RandomLake"]
