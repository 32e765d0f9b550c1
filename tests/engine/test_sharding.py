import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from magellax.engine.batching import make_mesh


@pytest.mark.slow
def test_on_eight_virtual_devices():
    here = Path(__file__).parent  # the cut leaves out the conftest.py above, which fixes the device count at 2
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"--confcutdir={here}", here / "eight_devices.py"],
        env=os.environ | devices,
        check=True,
    )


def test_a_mesh_has_only_the_axes_in_use():
    devices = jax.devices("cpu")
    assert dict(make_mesh(devices).shape) == {"data": 2}
    assert dict(make_mesh(devices, runs=2).shape) == {"runs": 2, "data": 1}
    with pytest.raises(ValueError, match="2 devices cannot be split into groups of 3"):
        make_mesh(devices, model=3)
