"""Two states and two actions, with a policy and a critic that are written into a table."""

import jax
import numpy as np

from magellax.engine import AgentSettings
from magellax.engine.agent import Network
from magellax.engine.rollout import Rollout
from magellax.envs import Outcome, Text
from tests.engine.toy import BACKBONE, FROZEN, build

AGENT = build(agent=AgentSettings(critic_layers=())).agent.replace(frozen=np.zeros_like(FROZEN))
HERE, THERE, LEFT, RIGHT = BACKBONE.encode("once twice left right")
CELLS = np.ix_([HERE, THERE], [LEFT, RIGHT])


def network(chances, q):
    """Both are [here or there, left or right]. The critic's head reads the first unit."""
    score, hidden = np.zeros(FROZEN.shape[:2], np.float32), np.zeros_like(FROZEN)
    score[CELLS], hidden[..., 0][CELLS] = np.log(chances), q
    head = {"kernel": np.eye(BACKBONE.width, 1, dtype=np.float32), "bias": np.zeros(1, np.float32)}
    return Network({"hidden": hidden, "score": score}, {"params": {"Dense_0": head}})


def one_step(ended=False, offered_there=(11, 0, 12), offered_here=(11, 0, 12), reward=0.25, q=0.0):
    """From here, the action " right" gives the reward and leads there."""
    here, there = Text([2, 0, 0], np.c_[list(offered_here)]), Text([3, 0, 0], np.c_[list(offered_there)])
    step = Rollout(here, 2, 0.0, q, 0.0, Outcome(reward, False, ended, False), there)
    return jax.tree.map(lambda x: np.array(x)[None, None], step, is_leaf=lambda x: isinstance(x, list))
