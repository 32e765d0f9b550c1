"""Every kernel of the one attention function, against hand-worked values and each other."""

from functools import partial

import chex
import jax
import numpy as np

from magellax.models.attention import MASKED, Mask, attend
from tests.models.pretrained.fixtures import assert_close, noise, quick_jit


class TestByHand(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_scale_bias_and_mask(self):
        # The logits are log 3 + 0, 0 + log 2 and masked, so the weights are 3/5, 2/5 and 0.
        q, k, v = (np.float32(x).reshape(1, -1, 1, 1) for x in ([2 * np.log(3)], [1, 0, 9], [10, 20, 99]))
        bias = np.float32([0, np.log(2), 0]).reshape(1, 1, 1, 3)
        padded, biased = Mask(bias, np.array([[True, True, False]])), Mask(bias + np.float32([0, 0, MASKED]))
        for kernel, mask in (("plain", padded), ("elementwise", biased)):
            attended = self.variant(partial(attend, scale=0.5, kernel=kernel))(q, k, v, mask)
            chex.assert_trees_all_close(attended, np.full((1, 1, 1, 1), 14, np.float32), rtol=1e-5)


def test_fused_attention_maps_over_runs_that_share_keys_and_a_mask():
    q, k, mask = noise("q", (3, 2, 8, 4, 8)), noise("k", (2, 16, 2, 8)), Mask(noise("bias", (2, 1, 8, 16)))

    def gradients(kernel):
        loss = jax.grad(lambda q, k: (attend(q, k, k, mask, scale=0.3, kernel=kernel) ** 2).sum(), (0, 1))
        return quick_jit(jax.vmap(loss, (0, None)))(q, k)

    jax.tree.map(lambda x, y: assert_close(x, np.asarray(y), 1e-3), gradients("xla"), gradients("plain"))
