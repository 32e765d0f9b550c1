"""Episodes of many turns, against a model that reads each turn's whole history afresh, and against hand values."""

import dataclasses
import json
import shutil
import subprocess
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import tokenizers
from jax.flatten_util import ravel_pytree

from magellax.engine import AgentSettings, Engine, GroupSettings, Network
from magellax.engine.collectors import GoalSource, acting
from magellax.engine.curricula import Draws
from magellax.engine.learners import GRPO
from magellax.engine.learners.grpo import Batch, step_advantages, surprisal
from magellax.engine.text import first_text
from magellax.envs import LittleZoo, spell
from magellax.envs.games import GuessNumber, RandomLake
from magellax.models import PAD
from magellax.models.builtin import DecoderSettings, load_decoder
from magellax.models.pretrained import blocks, describe_pretrained, random_weights
from magellax.models.pretrained.chat import chat_template
from magellax.models.pretrained.files import fetch
from tests.models.pretrained.fixtures import ACCELERATOR, TINY_T5, edited_copy, load, padded, quick_jit
from tests.models.pretrained.test_peers import PEER_PYTHON, needs_peer

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}<s>assistant\n{{ '' }}"
GUESS, SMOLLM2 = GuessNumber(highest=12, turns=4), "HuggingFaceTB/SmolLM2-135M-Instruct"


def chat_model(folder, name="llama", device=None):
    copy = edited_copy(name, folder)
    (copy / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "</s>"}))
    tokenizer = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    tokenizer.decoder = tokenizers.decoders.ByteLevel() if name == "llama" else tokenizers.decoders.Metaspace()
    tokenizer.save(str(copy / "tokenizer.json"))
    backbone, frozen, adapters = load(name, device)
    return (
        dataclasses.replace(backbone, name=str(copy), tokenizer=describe_pretrained(copy)[0].tokenizer),
        frozen,
        adapters,
    )


def build(env, backbone, frozen, learner=None, **rollout):
    settings = GroupSettings(**{"envs": 2, "group_size": 3} | rollout)
    agent = AgentSettings(micro_batch=4)
    return Engine.build(env, backbone, frozen, agent=agent, rollout=settings, learner=learner or GRPO(temperature=0.7))


def collected(engine, adapters):
    """One update's answers and its batch, with the log-probabilities that training finds."""

    def collect(engine, adapters):
        def draw(key, count):
            return Draws(np.arange(count), np.zeros(count, np.float32))

        actor, source = engine.actor(Network(adapters, None), None), GoalSource(engine.env.goal_space(), draw, False)
        answered = engine.collector.propose(actor, source, jax.random.key(0))
        batch = engine.learner.batch(engine.collector.collect((), actor, source, jax.random.key(0))[1].rollout)
        return answered, batch, engine.learner.reference(engine.agent, adapters, batch)

    return jax.device_get(quick_jit(collect)(engine, adapters))


def listed(tokens, without=()):
    return [token for token in tokens.tolist() if token not in (PAD, *without)]


def histories(script, answered):
    """For each thought and action: what precedes it, its tokens, their log-probabilities, and its episode and turn."""
    for episode in np.ndindex(answered.reward.shape):
        tokens, found = (x[episode].reshape(script.turns, -1) for x in answered.completions[:2])
        earlier = []
        for turn in np.flatnonzero(tokens[:, 0] != PAD):
            window, own = earlier[-(script.window or script.turns) :], []
            before = listed(answered.dialogue.opening[episode]) + [token for one in window for token in one]
            for sampling, slots in (
                (script.thought, slice(script.thinking)),
                (script.action, slice(script.thinking, None)),
            ):
                if sampling:
                    yield (
                        before + own,
                        tokens[turn, slots],
                        found[turn, slots],
                        sampling is script.action,
                        (*episode, turn),
                    )
                    own = (
                        own + listed(tokens[turn, slots], sampling.stops) + [*script.cue] * (sampling is script.thought)
                    )
            earlier.append(own + listed(answered.dialogue.messages[episode][turn]))


def logits_afresh(backbone, frozen, adapters, texts):
    """The logits after each text, from a pass with no cache."""
    prompts = np.stack([padded(np.array(text), max(map(len, texts))) for text in texts]).astype(np.int32)
    states, head = quick_jit(backbone.states)(frozen, adapters, prompts, np.zeros((len(texts), 1, 0), np.int32))
    return np.asarray(states[:, 0, 0] @ head.T, float) * backbone.architecture.logit_scale


@pytest.mark.parametrize(
    ("name", "device", "rollout"),
    [
        ("llama", None, {"constrained": True}),
        ("llama", None, {"thinking": 3}),
        ("gemma3", None, {"constrained": True, "group_size": 8, "window": 2}),
        ("gemma3", ACCELERATOR, {"constrained": True, "thinking": 2, "window": 2}),
    ],
    ids=["constrained", "free", "twins", "window"],
)
def test_sampling_and_training_both_give_the_probabilities_of_the_whole_history(
    name, device, rollout, tmp_path, monkeypatch
):
    monkeypatch.setattr(blocks, "_MIN_RAGGED", 1 if "constrained" in rollout else 10**6)
    backbone, frozen, adapters = chat_model(tmp_path, name, device)
    engine = build(GUESS, backbone, frozen, list_actions="first", **rollout)
    answered, batch, trained = collected(engine, adapters)
    np.testing.assert_allclose(trained, batch.log_probability, atol=1e-4)
    assert (trained[batch.tokens == PAD] == 0).all() and (
        answered.completions.tokens[..., -engine.agent.script.reply] != PAD
    ).any()

    script, cases = engine.agent.script, []
    offered = np.asarray(acting.options(engine.agent, GUESS, first_text(GUESS, answered.rows)))[0]
    for before, tokens, found, is_action, _ in histories(script, answered):
        for slot, token in enumerate(listed(tokens)):
            alive = (
                offered[(offered[:, :slot] == tokens[:slot]).all(axis=1)] if is_action and script.constrained else None
            )
            among = np.arange(backbone.tokenizer.size) if alive is None else np.unique(alive[:, slot])
            cases.append((before + listed(tokens[:slot]), token, among, found[slot]))
    logits = logits_afresh(backbone, frozen, adapters, [case[0] for case in cases]) / 0.7
    wanted = [
        row[token] - np.logaddexp.reduce(row[among]) for row, (_, token, among, _) in zip(logits, cases, strict=True)
    ]
    np.testing.assert_allclose([case[3] for case in cases], wanted, atol=2e-4)


def test_attending_to_each_episode_by_its_length_changes_no_gradient(tmp_path, monkeypatch):
    backbone, frozen, adapters = chat_model(tmp_path)
    engine = build(GUESS, backbone, frozen, list_actions="first", constrained=True)
    monkeypatch.setattr(blocks, "_MIN_RAGGED", 1)
    batch = collected(engine, adapters)[1]
    batch = batch._replace(advantage=np.random.default_rng(0).normal(size=batch.advantage.shape).astype(np.float32))

    def gradient():
        return ravel_pytree(quick_jit(lambda a: engine.learner.gradient(engine.agent, a, batch, None)[1])(adapters))[0]

    ragged = gradient()
    monkeypatch.setattr(blocks, "_MIN_RAGGED", 10**6)
    assert np.abs(ragged).max() > 1e-3
    np.testing.assert_allclose(ragged, gradient(), atol=1e-5)


def chats(engine, answered):
    """For each action: the chat that asked for it, and the tokens that the model had read."""
    env, chat = engine.env, []
    for before, tokens, _, _, place in histories(engine.agent.script, answered):
        prompt, candidates = (ids[place] for ids in answered.dialogue.text)
        actions = ",".join(spell(env.phrases, row) for row in candidates if row.any())
        content = f"Reply with one of these actions:{actions}.\n{spell(env.phrases, prompt).lstrip()}"
        if place[-1] == 0:
            chat, content = [], f"{getattr(env, 'instructions', '')}\n{content}".lstrip()
        chat = [*chat, {"role": "user", "content": content}]
        yield chat, before
        chat = [*chat, {"role": "assistant", "content": engine.agent.text_of(tokens)}]


def test_the_tokens_are_those_of_the_chat_template(tmp_path):
    backbone, frozen, adapters = chat_model(tmp_path)
    engine, template = build(LittleZoo(), backbone, frozen, constrained=True, turns=3), chat_template(backbone.name)
    found = list(chats(engine, collected(engine, adapters)[0]))
    assert max(len(chat) for chat, _ in found) == 5
    for chat, tokens in found:
        assert tokens == backbone.tokenizer.encode_whole(template(chat))


@needs_peer
@pytest.mark.download
def test_a_real_models_tokens_are_those_of_transformers(tmp_path):
    folder = edited_copy("llama", tmp_path, vocab_size=49_152)  # the tokens need none of the real weights
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(fetch(SMOLLM2, name), folder / name)
    backbone, shapes = describe_pretrained(folder)
    frozen = random_weights(shapes)
    engine = build(RandomLake(), backbone, frozen, constrained=True, turns=3, group_size=2)
    found, ours = zip(
        *chats(engine, collected(engine, backbone.init_adapters(frozen, jax.random.key(0)))[0]), strict=True
    )
    script = (
        "import json, sys, transformers; tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(sys.argv[1]);"
        "print(tokenizer.apply_chat_template(json.loads(sys.argv[2]), add_generation_prompt=True)['input_ids'])"
    )
    assert list(ours) == json.loads(subprocess.check_output([PEER_PYTHON, "-c", script, folder, json.dumps(found)]))
    assert max(map(len, found)) == 5


def test_a_reply_that_is_no_action_costs_a_turn_and_changes_nothing():
    env = GuessNumber(highest=4, turns=5)
    backbone, frozen = load_decoder("decoder-tiny", DecoderSettings(), env.phrases)
    learner = GRPO(max_tokens=2, stop=("first", "guess", "than"))
    engine = build(env, backbone, frozen, learner, envs=4, group_size=16, list_actions="never")
    answered = collected(engine, backbone.init_adapters(frozen, None))[0]
    dialogue, replies = answered.dialogue, answered.completions.tokens.reshape(4, 16, 5, -1)
    for episode in np.ndindex(4, 16):
        secret, shown, won = env.secrets[answered.rows[episode[0], 0]], "First guess?", False
        for turn, reply in enumerate(replies[episode]):
            assert (reply[0] == PAD) == won
            if not won:
                said = engine.agent.text_of(reply).removesuffix(".")
                assert spell(env.phrases, dialogue.text.prompt[episode][turn]) == shown
                assert dialogue.events["invalid_actions"][episode][turn] == (said not in list("1234"))
                if said in list("1234"):
                    won, shown = int(said) == secret, f"{'Higher' if int(said) < secret else 'Lower'} than {said}"
        assert (
            answered.reward[episode]
            == dialogue.success[episode]
            == won
            != dialogue.events["out_of_turns"][episode].any()
        )
    assert 0 < dialogue.success.mean() < 1 and dialogue.events["invalid_actions"].any()


def test_a_reply_matches_whatever_its_case_spacing_and_tokens(tmp_path):
    backbone, frozen, _ = chat_model(tmp_path)
    agent = build(LittleZoo(), backbone, frozen).agent

    def tokens(texts):
        return np.stack([padded(np.array([*backbone.tokenizer.encode_whole(text), 1]), 16) for text in texts])

    offered = np.concatenate([np.full((1, 16), PAD), tokens(["Go to cow", "Go to co", "up", "Up", "1", "1."])])
    wanted = {"Go to cow": 1, " GO TO  COW.": 1, "gotoco": 2, "Up": 4, "up": 3, "1": 5, "1 .": 6}
    wanted |= dict.fromkeys(["", ".", "Go to", "Go to cows", "cow to Go", "11"])
    action, valid = acting.match(agent, tokens(wanted), offered[None])
    assert [int(one) if ok else None for one, ok in zip(action, valid, strict=True)] == list(wanted.values())


def test_an_option_ends_as_the_template_ends_a_reply(tmp_path):
    backbone, frozen, _ = chat_model(tmp_path)
    (tmp_path / "llama" / "generation_config.json").write_text('{"eos_token_id": [0, 1]}')
    agent = build(GUESS, backbone, frozen, constrained=True).agent
    offered = acting.options(agent, GUESS, first_text(GUESS, np.zeros((1, 1), np.int32)))[0]
    assert agent.sampling.stops == (0, 1) and {listed(row)[-1] for row in offered} == {1}


def test_a_turn_is_compared_with_the_turns_that_saw_the_same():
    # The returns at a discount of 0.5 are [0.25, 0.5, 1], [0, 0, -] and [1, -, -].
    reward, played = np.float32([[0, 0, 1], [0, 0, 0], [1, 0, 0]]), np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0]], bool)
    anchor = np.uint32([[7, 7, 8], [7, 9, 7], [7, 7, 8]])
    turns = SimpleNamespace(reward=reward[None], played=played[None], anchor=anchor[None])
    found = step_advantages(turns, 0.5, scaled=False)[0]
    np.testing.assert_allclose(found, np.array([[-3, 1, 0], [-7, 0, 0], [9, 0, 0]]) / 16)
    np.testing.assert_allclose(
        step_advantages(turns, 0.5, scaled=True)[0], found / (np.std([0.25, 0.5, 0, 1], ddof=1) + 1e-4), 1e-5
    )


def test_the_surprisal_is_of_whole_replies():
    found = np.float32([[[-1, -2, -3, 0], [-6, 0, 0, 0]]])  # two episodes, of two replies and of one
    batch = Batch(np.zeros((1, 1)), np.where(found < 0, 5, PAD), found, np.zeros((1, 2, 2)))
    assert surprisal(batch).tolist() == [[[-1, -1], [2, 0]]]


@pytest.mark.parametrize("mean_over", ["tokens", "completions"])
def test_a_window_that_hides_nothing_gives_the_same_gradient(mean_over, tmp_path):
    backbone, frozen, adapters = chat_model(tmp_path)
    learner = GRPO(step_weight=0.5, mean_over=mean_over)
    whole = build(GuessNumber(highest=4, turns=3), backbone, frozen, learner, constrained=True, list_actions="never")
    in_turns = whole.replace(agent=whole.agent.replace(script=dataclasses.replace(whole.agent.script, window=2)))

    def gradient(engine):
        batch = collected(engine, adapters)[1]
        return quick_jit(lambda agent: learner.gradient(agent, adapters, batch, None)[1])(engine.agent)

    for first, second in zip(*(jax.tree.leaves(gradient(engine)) for engine in (whole, in_turns)), strict=True):
        assert np.abs(first).max() > 1e-4
        np.testing.assert_allclose(first, second, atol=1e-5)


@pytest.mark.parametrize(
    ("learner", "rollout", "message"),
    [
        ({}, {"turns": 5}, "ends after 4 steps"),
        ({}, {"message_tokens": 64}, "is for an environment with a Python game"),
        ({"max_tokens": 2}, {}, "raise learner.max_tokens"),
        ({"success_reward": 0.5}, {}, "says itself what a success is"),
        ({"step_discount": 0.5}, {}, "give learner.step_weight too"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(learner, rollout, message):
    with pytest.raises(ValueError, match=message):
        build(GUESS, *load_decoder("decoder-tiny", DecoderSettings(), GUESS.phrases), GRPO(**learner), **rollout)


def test_a_model_with_an_encoder_is_refused():
    with pytest.raises(ValueError, match="cannot take turns"):
        build(GUESS, *describe_pretrained(TINY_T5), GRPO(stop=("</s>",)))
