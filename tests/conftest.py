import gzip
import json
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 2)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

NEEDS = {
    "traces": ("MAGELLAX_TRACES", "set MAGELLAX_TRACES to the folder of recorded episodes"),
    "download": ("MAGELLAX_DOWNLOAD", "set MAGELLAX_DOWNLOAD=1 to fetch models from Hugging Face"),
    "slow": ("MAGELLAX_SLOW", "set MAGELLAX_SLOW=1 to run the slow tests"),
}


def pytest_runtest_setup(item):
    for marker, (variable, reason) in NEEDS.items():
        if item.get_closest_marker(marker) and not os.environ.get(variable):
            pytest.skip(reason)
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def zoo_traces():
    """The episodes recorded from the original Little-Zoo. A test that uses them is marked `traces`."""
    with gzip.open(Path(os.environ["MAGELLAX_TRACES"]) / "little-zoo.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
