import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from numpy.testing import assert_allclose

from magellax.engine.batching import DATA, Batching


@pytest.mark.parametrize(
    ("rows", "micro_batch", "devices", "piece"),
    [(7, 256, 1, 7), (7, 3, 1, 3), (8, 256, 2, 4), (7, 2, 2, 2), (1, 2, 2, 1)],
)
def test_pieces_and_devices_equal_one_pass(rows, micro_batch, devices, piece):
    batching = Batching(micro_batch, Mesh(jax.devices("cpu")[:devices], (DATA,)))
    rng, seen = np.random.default_rng(0), set()
    weights, x, y = (rng.standard_normal(shape, np.float32) for shape in [3, (rows, 3), rows])

    def loss(weights, batch):
        seen.add(len(batch[0]))
        error = batch[0] @ weights - batch[1]
        return error**2, error

    def both(weights, batch):
        return batching.map(lambda part: loss(weights, part)[0], batch), batching.mean_gradient(loss, weights, batch)

    losses, (mean, gradient, extras) = jax.jit(lambda *given: batching.spread(both, *given))(weights, (x, y))
    error = x @ weights - y
    assert seen == {piece}
    assert_allclose(losses, error**2, atol=1e-5)
    assert_allclose(mean, np.mean(error**2), atol=1e-5)
    assert_allclose(gradient, 2 * error @ x / rows, atol=1e-5)
    assert_allclose(extras, error, atol=1e-5)
