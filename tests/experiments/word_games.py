"""Python games, as a user would write them."""

import random

import gymnasium

FAIL_AT = []  # the count of steps at which `Echo` raises, once
STEPS = []


class Echo(gymnasium.Env):
    """Pays for saying the digit that it last showed, twice running."""

    def __init__(self, seeded=True, padding=0):
        self.seeded, self.padding = seeded, padding

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.digit, self.streak = self.np_random.integers(2) if self.seeded else random.randrange(1000), 0
        return f"say {self.digit}", {}

    def step(self, action):
        STEPS.append(action)
        if len(STEPS) in FAIL_AT:
            raise KeyError(f"lost at {FAIL_AT.pop()}")
        right, self.digit = str(self.digit) in action, self.np_random.integers(2)
        self.streak = (self.streak + 1) * right
        return f"say {self.digit}" + " !" * self.padding, self.streak / 2, self.streak == 2, False, {}


gymnasium.register("Echo-v0", Echo, max_episode_steps=3)
