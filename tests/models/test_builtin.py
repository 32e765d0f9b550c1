import math

import chex
import jax
import jax.extend
import numpy as np
import pytest

from magellax.engine.testing import check_backbone
from magellax.envs import LittleZoo
from magellax.models import PAD
from magellax.models.builtin import BuiltinSettings, load_builtin
from magellax.models.builtin.backbone import fold_labels
from magellax.models.builtin.tokenizer import PhraseTokenizer
from magellax.models.heads import Head
from tests.models.pretrained.fixtures import ACCELERATOR, noise

ENV = LittleZoo()
KEY = jax.random.key(0)
TOKENIZER = PhraseTokenizer.fit(["", "You see:", " cow,", " baby cow", " Go to", " one two three four five six"])


def load(size="tiny", **settings):
    return load_builtin(size, BuiltinSettings(**settings), ENV.phrases, ENV.longest_text)


def test_the_tokenizer_takes_the_longest_known_run_and_drops_separators():
    tokens = TOKENIZER.encode("You see: baby cow, cow\nGo to two one")
    spelled = [TOKENIZER.entries[token] for token in tokens]
    assert spelled == ["You see:", "baby cow", "cow", "Go to", "two", "one"]
    assert TOKENIZER.labels()[tokens].tolist() == [True] + [False] * 5
    assert len(TOKENIZER.encode("baby, cow")) == 2


def test_an_unknown_word_gets_the_same_hashed_token_in_every_process():
    # The CRC-32 of "123456789" is the standard's check value.
    assert TOKENIZER.encode("123456789") == [len(TOKENIZER.entries) + 0xCBF43926 % 128]
    assert max(TOKENIZER.encode("żubr 🐄 \udcff")) < len(TOKENIZER.labels())


def test_relations_say_which_token_holds_the_others_words():
    tokens = TOKENIZER.encode("cow, baby cow, Go to")
    assert TOKENIZER.relations()[np.ix_(tokens, tokens)].tolist() == [[3, 1, 0], [2, 3, 0], [0, 0, 3]]


def test_fold_labels_by_hand():
    is_label = np.arange(10) >= 8  # so the last token is a label, which PAD must not be mistaken for
    prompt = np.array([[8, 1, 2, 9, 3, PAD], [4, 8, 9, 5, 8, PAD], [1, 2, 3, 4, PAD, PAD]])
    content, labels = jax.device_get(jax.jit(fold_labels, static_argnums=2)(prompt, is_label, 4))
    assert content.tolist() == [[1, 2, 3, PAD], [4, 5, PAD, PAD], [1, 2, 3, 4]]
    assert labels[content != PAD].tolist() == [8, 8, 9, PAD, 9, PAD, PAD, PAD, PAD]


def test_the_builtin_model_keeps_the_contract():
    backbone, frozen = load()

    def tokens(texts, length):
        rows = [backbone.tokenizer.encode(text) for text in texts]
        return np.int32([row + [PAD] * (length - len(row)) for row in rows])

    prompts = [
        "Goal: Grow cow\nYou see: water, carrot seed, baby cow, door\nYou are standing on: water\nAction:",
        "Goal: Grasp door\nYou see: door\nYou are standing on: nothing\nInventory (1/2): water\nAction:",
    ]
    candidates = tokens(["Grasp", "Go to water", "Go to baby cow", "Go to door", "", "Release water"], 2)
    check_backbone(backbone, frozen, tokens(prompts, backbone.prompt_tokens), candidates.reshape(2, 3, 2))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 0.05)])
def test_an_accelerators_path_gives_a_cpus_outputs_and_gradients(dtype, tolerance):
    plain, frozen = load()
    tuned, _ = load_builtin("tiny", BuiltinSettings(dtype=dtype), ENV.phrases, ENV.longest_text, ACCELERATOR)
    assert tuned.device.builtin_attention(tuned.prompt_positions) == "elementwise"
    adapters = jax.eval_shape(plain.init_adapters, frozen, KEY)
    adapters = jax.tree.map_with_path(lambda path, x: 0.1 * noise(str(path), x.shape), adapters)
    generator, words = np.random.default_rng(0), np.flatnonzero(~plain.tokenizer.labels())
    text = generator.choice(words[:12], (32, plain.prompt_positions)), generator.choice(words[:12], (32, 5, 2))

    def outputs(backbone):
        def loss(adapters):
            scored = backbone.score(frozen, adapters, *text)
            return sum((x * noise("weights", x.shape)).sum() for x in scored), scored

        gradients, scored = jax.jit(jax.grad(loss, has_aux=True))(adapters)
        return *scored, np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradients)])

    for found, wanted in zip(outputs(tuned), outputs(plain), strict=True):
        assert found.dtype == np.float32
        assert np.linalg.norm(found - wanted) < tolerance * np.linalg.norm(wanted)
        assert np.allclose(found, wanted, atol=1e-3) == (dtype == "float32")


def product_flops(jaxpr):
    """2 for each multiply-add of every matrix product."""
    total = sum(map(product_flops, jax.extend.core.subjaxprs(jaxpr)))
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            shape = equation.invars[0].aval.shape
            total += 2 * equation.outvars[0].aval.size * math.prod(shape[axis] for axis in contracted)
    return total


@pytest.mark.parametrize(("size", "candidates"), [("tiny", 0), ("base", 5)])
def test_cost_counts_the_matrix_products(size, candidates):
    """The batch is large, so that adding the adapters to the base, once a pass, weighs nothing."""
    (backbone, frozen), batch = load(size), 4096
    adapters = jax.eval_shape(backbone.init_adapters, frozen, KEY)
    text = [jax.ShapeDtypeStruct((batch, *shape), np.int32) for shape in [(backbone.prompt_tokens,), (candidates, 2)]]

    def total(adapters, prompt, actions):
        outputs = (
            backbone.score(frozen, adapters, prompt, actions)
            if candidates
            else [backbone.embed(frozen, adapters, prompt)]
        )
        return sum(output.sum() for output in outputs)

    forward, both = (product_flops(jax.make_jaxpr(f)(adapters, *text).jaxpr) / batch for f in (total, jax.grad(total)))
    cost = backbone.cost(backbone.prompt_tokens, candidates, 2 * bool(candidates))
    assert cost.forward_flops == pytest.approx(forward, rel=0.01)
    assert cost.backward_flops == pytest.approx(both - forward, rel=0.01)


def test_a_heads_flops_count_its_matrix_products():
    head, hidden = Head((16, 4), "relu"), np.zeros((1, 8), np.float32)
    assert head.flops(8) == product_flops(
        jax.make_jaxpr(head.apply)(jax.eval_shape(head.init, KEY, hidden), hidden).jaxpr
    )


def test_full_training_starts_from_the_base_and_lora_adds_nothing_at_first():
    backbone, frozen = load(lora_rank=None)
    chex.assert_trees_all_equal(backbone.init_adapters(frozen, KEY), frozen["weights"])
    adapters = jax.jit(load(lora_rank=3)[0].init_adapters)(frozen, KEY)
    pairs = jax.device_get([adapter for adapter in adapters.values() if isinstance(adapter, dict)])
    assert pairs and all(len(pair["up"]) == 3 and pair["down"].any() and not pair["up"].any() for pair in pairs)


def test_the_base_depends_on_its_seed_alone():
    first, again, other = (load(base_seed=seed)[1]["weights"]["embedding"] for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("choice", "message"),
    [({"size": "huge"}, "the sizes are tiny"), ({"lora_rank": 0}, "lora_rank"), ({"base_seed": -1}, "base_seed")],
)
def test_a_bad_choice_is_named(choice, message):
    with pytest.raises(ValueError, match=message):
        load(**choice)
