"""A user's problems: how they are read, posed and scored, and a whole run on them."""

import json
import subprocess

import numpy as np
import pytest

from magellax.engine.collectors import HostScored
from magellax.engine.state import build_lexicon
from magellax.envs import RewardError
from magellax.experiments import load_run, make_config
from magellax.experiments.run.assembly import plan_run
from magellax.experiments.run.goal_files import file_environment
from magellax.experiments.run.programs import Programs
from magellax.models import PAD
from magellax.models.pretrained import describe_pretrained, load_pretrained
from magellax.models.pretrained.chat import chat_template
from magellax.models.pretrained.files import fetch
from tests.experiments import rewards
from tests.experiments.fake import train_with
from tests.experiments.goals.files import REWARD, problems
from tests.experiments.tiny import untimed
from tests.models.pretrained.fixtures import edited_copy
from tests.models.pretrained.test_peers import PEER_PYTHON, needs_peer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}\n"
    "{% generation %}[{{ m.role }}]{{ m.content | tojson }}{% endgeneration %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}{{ tail }}"
)


def chat_model(folder, name="llama"):
    model = edited_copy(name, folder)
    config = {"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    return str(model)


@pytest.mark.parametrize(
    "answer",
    [
        {"answer": 4},
        {"Solution": "#### 4"},
        {"reward_model": {"ground_truth": ["four", "4"]}},
        {"answer": 4, "solution": 5},
    ],
)
def test_the_answer_is_found_under_its_usual_names(answer, tmp_path):
    env = file_environment(problems(tmp_path, [{"question": "2+2?"} | answer]))
    assert env.judge(np.zeros((2, 1), int), ["It is 4", "5"], [[], []]).tolist() == [1, 0]


def test_a_table_gives_its_other_columns_to_the_reward(tmp_path):
    (tmp_path / "p.csv").write_text("\ufeffproblem;topic\r\nA?;skip\r\nB?;sums\r\n")
    config = make_config("problems", {"goals": tmp_path / "p.csv", "reward": REWARD, "model": "decoder-tiny"})
    found = file_environment(config).judge(np.array([[0], [1]]), ["x", "y"], [[3], [3]])
    np.testing.assert_equal(found, [np.nan, 1])
    assert rewards.CALLS.pop() == (["A?", "B?"], ["x", "y"])


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"question": "a"}], {}, "has no answers under answer or"),
        ([{"question": "a", "answer": 1}, {"question": "b", "answer": None}], {}, "'b' is the first of 1 problem"),
        ([{"question": "a"}], {"reward": "json:nothing"}, "not a function of json"),
        ([{"question": "a", "answer": 1}], {"model": "tiny"}, "needs a model that writes"),
        ([{"question": "a", "answer": 1}], {"rollout.group_size": 1}, "between 2 and"),
        ([{"question": "a", "answer": 1}], {"learner.supervised_steps": 5}, "no worked examples"),
        ([{"question": "a", "answer": 1}], {"learner.stop": ("a a",)}, "must be one token"),
        ([{"question": "a", "answer": 1}], {"learner.stop": ("zzz",)}, "must be one token"),
        ([{"question": "a", "answer": 1}], {"learner.success_reward": 5.0}, "earns 0 or 1"),
        ([{"question": "a", "answer": 1}], {"text.template_arguments": ("a=1",)}, "this run uses none"),
        ([{"question": "a", "answer": 1}], {"agent.critic": "pair"}, "has no critic"),
        ([{"question": "a", "answer": 1}], {"curriculum": "eval-alp"}, "cannot wait for rewards"),
        ([{"prompt": [{"role": "user", "content": [{"type": "image"}, {"text": "a"}]}]}], {}, "type image"),
    ],
)
def test_what_cannot_train_is_refused_before_it_compiles(rows, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        plan_run(problems(tmp_path, rows, **settings))


@pytest.mark.parametrize("given", [[1.0], [1.0, float("inf")], ["1", "0"], 1.0, [[1], [0]]])
def test_a_reward_function_must_give_a_number_for_each_completion(given, tmp_path):
    env = file_environment(problems(tmp_path, [{"question": "a", "answer": 1}]))
    object.__setattr__(env, "reward", lambda **_: given)
    with pytest.raises(RewardError, match="for each of its 2 completions"):
        env.judge(np.zeros((2, 1), int), ["", ""], [[], []])


def test_an_async_reward_keeps_one_loop(tmp_path):
    config = problems(tmp_path, [{"question": "a"}], reward="tests.experiments.rewards:patient")
    env = file_environment(config)
    assert [env.judge(np.zeros((1, 1), int), [""], [[]])[0] for _ in range(2)] == [1, 1]


def test_a_templated_prompt_gets_no_second_start_token(tmp_path):
    model = chat_model(tmp_path, "gemma3")
    env = file_environment(
        problems(
            tmp_path, [{"question": "é?", "answer": 1}], model=model, **{"text.template_arguments": ("tail=false",)}
        ),
    )
    assert env.prompts == ('<s>[user]"é?"[assistant]False',)
    tokens = build_lexicon(HostScored(), env, describe_pretrained(model)[0]).prompt(np.array([2]))
    assert tokens[0] == 3 and 3 not in tokens[1:]
    with pytest.raises(ValueError, match="no tools"):
        chat_template(model)([{"role": "tool", "content": "x"}])


@needs_peer
@pytest.mark.download
def test_a_real_template_gives_transformers_tokens(tmp_path):
    """Not `AutoTokenizer`'s, which in transformers 5 drops this tokenizer.json's rule for digits."""
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    system, user = {"role": "system", "content": "Be brief. "}, {"role": "user", "content": " Größe:\n\n12 + 3?"}
    chats = [[user], [system, user], [user, {"role": "assistant", "content": "15"}, user]]
    script = (
        "import json, sys, transformers; tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(sys.argv[1]);"
        "print(tokenizer.apply_chat_template(json.loads(sys.argv[2]), add_generation_prompt=True)['input_ids'])"
    )
    engine = plan_run(problems(tmp_path, [{"messages": chat, "answer": 1} for chat in chats], model=model)).engine
    folder = fetch(model, "tokenizer.json").parent  # as the peer is offline
    theirs = subprocess.check_output([PEER_PYTHON, "-c", script, folder, json.dumps(chats)])
    ours = np.asarray(engine.agent.lexicon.prompt(np.arange(2, 5)[:, None]))
    assert [row[row != PAD].tolist() for row in ours] == json.loads(theirs) and engine.agent.sampling.stops == (2,)


@pytest.mark.slow
def test_a_run_survives_a_failing_reward_and_can_be_played_and_exported(tmp_path):
    topics = ["sums"] * 10 + ["skip"] * 2
    rows = [{"prompt": [{"role": "user", "content": f"Add {n}"}], "topic": name} for n, name in enumerate(topics)]
    settings = {"model": chat_model(tmp_path), "reward": REWARD, "episodes": 960, "curriculum": "uniform", "devices": 1}
    settings |= {
        "rollout.envs": 4,
        "learner.max_tokens": 3,
        "learner.learning_rate": 0.01,
        "learner.temperature": 0.4,
        "learner.kl_weight": 0.001,
    }
    config = problems(tmp_path, rows, **settings, **{"evaluation.every": 480, "estimator.batch_size": 4})
    compiled = Programs(config)
    whole = train_with(compiled, config, tmp_path / "whole", quiet=True)
    assert whole["success/train/sums"] > 0.75 and whole["kl"] > 0 and "success/train/skip" not in whole
    assert whole["share/skip"] == 0 and rewards.CALLS[0][1][0][0]["role"] == "assistant"

    rewards.CALLS.clear()
    rewards.FAIL_AT.append(4)
    with pytest.raises(RewardError, match=r"KeyError: 'the judge is away' \(at .*rewards.py.* is saved at [1-9]"):
        train_with(compiled, config, tmp_path / "broken", quiet=True)
    assert untimed([train_with(compiled, config, tmp_path / "broken", quiet=True)]) == untimed([whole])

    (tmp_path / "p.jsonl").unlink()
    run = load_run(tmp_path / "whole")
    assert run.evaluate()["success/train/sums"] == whole["success/train/sums"]
    assert [type(one["success"]) for one in run.play(["Add 1", "Another"])] == [bool, type(None)]
    run.export(tmp_path / "adapter")
    assert load_pretrained(tmp_path / "adapter")[0].end_tokens() == (1,)
    assert "Tokens written in an episode" in (tmp_path / "whole" / "report.html").read_text()
