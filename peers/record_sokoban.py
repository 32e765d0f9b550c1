"""Play the boards of tests/envs/sokoban.json at random in gym-sokoban, and write what each step leads to.

It needs neither PyTorch nor magellax:

pip install gym-sokoban==0.0.6 "numpy<2" "setuptools<80"
python peers/record_sokoban.py
"""

import json
import random
from pathlib import Path

import numpy as np
from gym_sokoban.envs import SokobanEnv

OUT = Path(__file__).parents[1] / "tests/envs/sokoban.json"
SYMBOLS = "#_O√XPS"  # RAGEN's, in the order of gym-sokoban's codes. It adds the last, a player on the target
STEPS = 10


def played(board: str, generator: random.Random) -> list[tuple[int, str, bool]]:
    """Each step's action from 0, the board after it with a space between rows, and whether that is solved."""
    codes = np.array([list(map(SYMBOLS.index, row)) for row in board.split()])
    env = SokobanEnv(codes.shape, num_boxes=1, reset=False)
    env.room_state, env.player_position = np.minimum(codes, 5), np.argwhere(codes >= 5)[0]
    env.room_fixed, env.num_env_steps = np.where(np.isin(codes, (2, 3, 6)), 2, np.minimum(codes, 1)), 0
    steps = []
    while len(steps) < STEPS and not (steps and steps[-1][2]):
        done = env.step(1 + (action := generator.randrange(4)), "tiny_rgb_array")[2]
        # gym-sokoban's reward swaps the codes of a box on and off its target, so the target decides the symbol.
        state, on_target = env.room_state, env.room_fixed == 2
        shown = np.where(np.isin(state, (3, 4)), 4 - on_target, state + ((state == 5) & on_target))
        steps.append((action, " ".join("".join(SYMBOLS[code] for code in row) for row in shown), bool(done)))
    return steps


if __name__ == "__main__":
    episodes, generator = json.loads(OUT.read_text("utf-8")), random.Random(0)
    lines = (json.dumps(one | {"steps": played(one["board"], generator)}, ensure_ascii=False) for one in episodes)
    OUT.write_text("[\n" + ",\n".join(lines) + "\n]\n", "utf-8")
