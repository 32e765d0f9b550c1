"""Write what rliable makes of two fixed arrays of scores, which tests/experiments/test_aggregates.py expects of ours.

It needs neither PyTorch nor magellax:

pip install rliable==1.2.0 "pandas<3"
python peers/record_rliable.py
"""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
from rliable import library, metrics

OUT = Path(__file__).parents[1] / "tests/experiments/rliable.json"
THRESHOLDS = [-0.5, 0.0, 0.3, 0.6, 1.0, 1.5]


def recorded() -> dict[str, object]:
    """Scores are [seeds, tasks]. They have ties, lie outside [0, 1], and their counts are no multiples of four."""
    generator, levels = np.random.default_rng(0), np.linspace(0, 1, 5)
    ours, theirs = (generator.normal(levels + lead, 0.4, (seeds, 5)).round(1) for lead, seeds in ((0.2, 7), (0, 6)))
    np.random.seed(0)  # noqa: NPY002  # rliable resamples with the global generator
    found = {
        "iqm": library.get_interval_estimates({"": ours}, metrics.aggregate_iqm, reps=20_000),
        "improvement": library.get_interval_estimates(
            {"": [ours, theirs]}, metrics.probability_of_improvement, reps=3000
        ),
        "profile": library.create_performance_profile({"": ours}, THRESHOLDS, reps=20_000),
    }
    inputs = {"rliable": version("rliable"), "ours": ours.tolist(), "theirs": theirs.tolist(), "thresholds": THRESHOLDS}
    return inputs | {
        name: np.vstack([np.ravel(value[""]), bounds[""]]).squeeze().tolist() for name, (value, bounds) in found.items()
    }


if __name__ == "__main__":
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in recorded().items())
    OUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
