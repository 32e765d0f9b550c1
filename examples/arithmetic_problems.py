"""Prints 4,000 small arithmetic problems as JSON Lines, for `magellax train --goals FILE --learner grpo`."""

import json
import random

draw = random.Random(0)
pairs = [(a, b) for a in range(2, 100) for b in range(2, a)]
for a, b in draw.sample(pairs, 4000):
    words, answer = draw.choice([("plus", a + b), ("minus", a - b)])
    print(json.dumps({"question": f"What is {a} {words} {b}?", "answer": answer}))
