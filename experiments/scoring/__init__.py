"""Scoring a run or a model on a file of goals: `attempts` makes them, `measures` sums them up, `score` joins both."""
