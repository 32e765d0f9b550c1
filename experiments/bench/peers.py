"""Runs the PyTorch scripts of a checkout's `peers` folder, which have their own Python."""

import json
import os
import subprocess
from pathlib import Path

from magellax.experiments.bench.measure import note

PEERS = Path(__file__).resolve().parents[2] / "peers"


def run_peer(script: str, *arguments: str) -> float | None:
    """Returns the value that the script prints, or None if there is no Python for it."""
    python = os.environ.get("MAGELLAX_PEER_PYTHON")
    if not python or not (PEERS / script).exists():
        note("no peer: in a checkout, set MAGELLAX_PEER_PYTHON to a Python that has peers/requirements.txt")
        return None
    done = subprocess.run([python, str(PEERS / script), *arguments], capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"the peer failed under {python}:\n{done.stderr[-2000:]}")
    return float(json.loads(done.stdout)["value"])
