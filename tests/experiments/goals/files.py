"""Files of problems for tests."""

import json

from magellax.experiments import make_config

REWARD = "tests.experiments.rewards:by_first_token"


def written(folder, rows):
    (folder / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "p.jsonl"


def problems(folder, rows, **settings):
    return make_config("problems", {"goals": written(folder, rows), "model": "decoder-tiny"} | settings)
