"""Built-in models of any size: their shapes, how far one step moves them, and taking their weights to other words."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.models.builtin import DECODERS, SIZES, BuiltinSettings, DecoderSettings, load_decoder
from magellax.models.builtin.backbone import load_builtin_for_text
from magellax.models.builtin.sizes import Shape
from tests.models.pretrained.fixtures import TINY_LLAMA

TEXT, MORE = "go to the red door and open it", "a blue key will open the red door and go to it"


def build(kind, texts=(TEXT,), base_words=None, **settings):
    if kind == "decoder":
        return load_decoder("decoder-tiny", DecoderSettings(embedding_gain=3.0, **settings), texts)
    own = {"lora": {"lora_rank": 4}, "full": {"lora_rank": None}, "vectors": {"word_vectors": str(TINY_LLAMA)}}[kind]
    return load_builtin_for_text("tiny", BuiltinSettings(**own, **settings), texts, None, base_words)


def embedded(backbone, frozen, adapters):
    return backbone.embed(frozen, adapters, np.array([backbone.tokenizer.encode(TEXT)]))


def test_a_named_size_is_itself_and_a_wider_one_keeps_its_heads_width():
    assert all(shape.resized(None, None) == shape for shape in (SIZES | DECODERS).values())
    assert SIZES["tiny"].resized(96, 5) == Shape(96, 384, 6, 5)


@given(st.integers(4, 300), st.sampled_from([*(SIZES | DECODERS).values()]))
def test_the_heads_divide_any_width(width, shape):
    assert width % shape.resized(width, None).heads == 0


@pytest.mark.parametrize("kind", ["full", "decoder"])
def test_an_odd_width_runs(kind):
    backbone, frozen = build(kind, width=21, layers=1)
    found = jax.jit(embedded, static_argnums=0)(backbone, frozen, backbone.init_adapters(frozen, jax.random.key(0)))
    assert found.shape == (1, 21) and np.isfinite(found).all()


@pytest.mark.parametrize("settings", [BuiltinSettings, DecoderSettings])
def test_a_size_out_of_range_is_refused(settings):
    with pytest.raises(ValueError, match="layers must be between 1 and 256"):
        settings(layers=0)


@pytest.mark.parametrize("kind", ["full", "decoder"])
def test_under_mup_a_step_of_adam_moves_a_large_model_about_as_far_as_a_small_one(kind):
    def moved(**settings):
        backbone, frozen = build(kind, **settings)
        direction = np.random.default_rng(0).choice([-1, 1], backbone.width)

        def output(adapters):  # as a head reads it, once training has given it weights of one size
            return (embedded(backbone, frozen, adapters) * direction).sum()

        gradient = jax.jit(jax.grad(output))(backbone.init_adapters(frozen, jax.random.key(0)))
        return sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(gradient))  # Adam's first step is its sign

    small, large = moved(), {"width": 256, "layers": 4}
    assert 0.5 < moved(**large) / small < 2 and moved(**large, mup=False) / small > 10


@pytest.mark.parametrize("kind", ["lora", "full", "vectors", "decoder"])
def test_adopted_weights_give_the_same_outputs_under_another_vocabulary(kind):
    old, old_frozen = build(kind, width=16)
    new, frozen = build(kind, [MORE], getattr(old, "base_words", None), width=16)
    assert old.tokenizer.encode(TEXT) != new.tokenizer.encode(TEXT)
    noise = np.random.default_rng(0)
    first = jax.jit(old.init_adapters)(old_frozen, jax.random.key(0))
    trained = jax.tree.map(lambda x: np.float32(x + 0.1 * noise.standard_normal(x.shape)), jax.device_get(first))
    run = jax.jit(embedded, static_argnums=0)
    found = run(new, frozen, new.adopted(frozen, old, old_frozen, trained))
    np.testing.assert_allclose(found, run(old, old_frozen, trained), atol=1e-4)
