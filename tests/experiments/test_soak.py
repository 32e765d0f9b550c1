import pytest

from tests.soak import soak_both


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_and_a_batched_sweep_end_as_undisturbed_ones_after_a_kill(tmp_path):
    counts = soak_both(tmp_path, kills=2, seed=0, episodes=800)
    assert counts["kills"] == 2 <= counts["finished"]
