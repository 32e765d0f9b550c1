"""The model reads each problem whole and once, however its file lays it out."""

import csv
import json
from string import ascii_uppercase

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.engine.collectors import HostScored
from magellax.engine.state import build_lexicon
from magellax.envs.simulated import Simulated
from magellax.experiments import make_config
from magellax.experiments.config.stored import stored_config
from magellax.experiments.goals.goal_set import keep_copy
from magellax.experiments.goals.layouts import lay_out
from magellax.experiments.goals.options import read_options, right_options
from magellax.experiments.goals.rows import Row
from magellax.experiments.goals.settings import TextSettings
from magellax.experiments.goals.tokens import with_goals
from magellax.experiments.run.assembly import plan_run
from magellax.experiments.run.goal_files import file_environment
from magellax.experiments.run.queries import goals_for
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import RunFolder
from magellax.models.pretrained import describe_pretrained
from tests.experiments.goals.files import REWARD, problems
from tests.models.pretrained.fixtures import edited_copy

TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}<|assistant|> "
TEMPLATES = {
    "plain": "{{ bos_token }}" + TURNS,
    "tools": "{{ bos_token }}{% if tools %}<|tools|>{{ tools | tojson }}{% endif %}" + TURNS,
    "no system": "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURNS,
}
TOOLS = [{"name": "rain"}]
PICK, TAN = "Pick.\n\nA. red\nB. tan", {"label": "B", "text": "tan"}


def posed(folder, rows, template=None, **settings):
    if template is not None:
        model = edited_copy("gemma3", folder)  # its tokenizer adds <s>
        config = {"chat_template": TEMPLATES[template], "bos_token": "<s>"}
        (model / "tokenizer_config.json").write_text(json.dumps(config))
        settings["model"] = str(model)
    return file_environment(problems(folder, rows, **settings))


def rewards(env, *completions):
    return env.judge(np.zeros((len(completions), 1), int), completions, [[]] * len(completions)).tolist()


def saved(folder, row, suffix):
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), folder / "p.parquet")
    elif suffix == "csv":  # with lists in Python's notation, as pandas writes them
        with (folder / "p.csv").open("w", newline="") as file:
            csv.writer(file).writerows([row, row.values()])
    else:
        (folder / "p.jsonl").write_text(json.dumps(row))
    return make_config("problems", {"goals": folder / f"p.{suffix}", "model": "decoder-tiny"})


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Add 1.", "input": "1", "output": "2", "text": "Add 1. 1 2"}, "Add 1.\n\n1"),
        ({"instruction": "Add.", "input": ""}, "Add."),
        ({"Question": "How many?", "Body": "Two jars."}, "Two jars.\n\nHow many?"),
        ({"question": "Who?", "passage": "Ann ran."}, "Ann ran.\n\nWho?"),
        ({"prompt": "Ann ran. Who?", "context": "Ann ran."}, "Ann ran. Who?"),
        ({"instruction": "Very good or very bad?", "input": "very bad"}, "Very good or very bad?\n\nvery bad"),
        ({"prompt": "Rate it.\n\nvery bad", "input": "very bad"}, "Rate it.\n\nvery bad"),
        ({"premise": "Ann ran.", "hypothesis": "Ann moved."}, "Ann ran.\n\nAnn moved."),
        ({"question": "Join red and tan", "a": "red", "b": "tan"}, "Join red and tan"),
        ({"question": "Add 3 and 4", "a": 3, "b": 4}, "Add 3 and 4"),
        ({"question": "Why?", "choices": [], "history": [], "tools": []}, "Why?"),
        ({"input": "Why?"}, "Why?"),
        ({"question": "Why?", "system_prompt": "Be brief."}, "Be brief.\nWhy?"),
        ({"instruction": "And 3?", "history": [["Double 2.", "4"]]}, "Double 2.\n4\nAnd 3?"),
        ({"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]}, "Why?"),
        ({"messages": [{"role": "user", "content": "Who?"}], "context": "Ann ran."}, "Ann ran.\n\nWho?"),
        ({"question": "Wet?", "tools": TOOLS}, 'You can call these tools:\n[{"name": "rain"}]\nWet?'),
    ],
)
def test_the_usual_layouts_are_posed_whole(row, prompt, suffix, tmp_path):
    config = saved(tmp_path, row | {"answer": 1}, suffix)
    env = file_environment(config)
    assert env.prompts == (prompt,) and goals_for(config, [config.goals], None) == list(env.texts)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["red", "tan"], "answer": "tan"},
        {"choices": {"text": ["red", "tan"], "label": ["A", "B"]}, "answerKey": "B"},
        {"choices": {"text": ["red", "tan"], "label": ["1", "2"]}, "answerKey": "2"},
        {"choices": [{"label": "A", "text": "red"}, {"label": "B", "text": "tan"}], "answer": "(B)"},
        {"options": ["A)red", "B)tan"], "correct": "B", "solution": "It is not red."},
        {"options": "a ) red , b ) tan", "correct": "b"},
        {"options": {"A": "red", "B": "tan"}, "Answer": "B. tan"},
        {"options": ["red", "tan"], "answer": 2},
        {"options": ["red", "tan"], "solution": r"Not \boxed{A}, so \boxed{\text{B}}."},
        {"A": "red", "B": "tan", "C": "", "answer": "B"},
        {"a": "red", "b": "tan", "answer": "B"},
        {"a": "red", "b": "tan", "answer": "tan"},
        {"a": "red", "b": "tan", "c": "", "d": "", "answer": 2},
        {"choices": "['red' 'tan']", "answer": "B"},
        {"choices": "{'text': array(['red', 'tan'], dtype=object), 'label': array(['A', 'B'])}", "answer": "B"},
        {"choices": "[{'label': 'A', 'text': 'red'}\n {'label': 'B', 'text': 'tan'}]", "answer": "B"},
        {"options": "red|tan", "answer": "B"},
        {"question": {"stem": "Pick.", "choices": [{"label": "A", "text": "red"}, TAN]}, "answerKey": "B"},
        {"option1": "red", "option2": "tan", "answer": "2"},
        {"question": PICK, "choices": ["red", "tan"], "answer": "B"},
    ],
)
def test_options_are_lettered_and_the_right_letter_or_text_pays(row, suffix, tmp_path):
    config = saved(tmp_path, {"question": "Pick."} | row, suffix)
    env = file_environment(config)
    assert env.prompts == (PICK,) and goals_for(config, [config.goals], None) == [PICK]
    assert rewards(env, *(rf"\boxed{{{one}}}" for one in ("B", "tan", "A", "red", "2"))) == [1, 1, 0, 0, 0]


@given(st.lists(st.text("ab '\",:]\\", min_size=1).map("x{}x".format), min_size=2, max_size=26))
def test_options_that_numpy_wrote_are_read_back(texts):
    array = np.array(texts, object)
    for cell in (str(array), str({"label": np.array(list(ascii_uppercase[: len(texts)])), "text": array})):
        (problem,) = lay_out([Row("", 1, {"question": "Pick.", "choices": cell})], TextSettings(), whole=True)
        assert list(problem.options.values()) == texts


def test_numbers_under_bare_letters_are_options_or_are_named_as_unread(tmp_path, capsys):
    rows = [{"question": "2 + 2?", "a": 3, "b": 4, "c": 5, "d": 6, "answer": 4.0}]
    with pytest.raises(ValueError, match="text or its index from 1"):
        posed(tmp_path, rows)
    assert posed(tmp_path, [rows[0] | {"answer": 5}]).prompts == ("2 + 2?\n\nA. 3\nB. 4\nC. 5\nD. 6",)
    assert posed(tmp_path, [{"question": "Add three and four", "a": 3, "b": 4, "answer": 7}]).rows[0]["answer"] == 7
    assert "does not read 'a', 'b';" in capsys.readouterr().err


def test_copa_is_posed_whole(tmp_path):
    row = {"premise": "It fell.", "choice1": "Wind.", "choice2": "Sun."}
    env = posed(tmp_path, [row | {"question": "cause", "label": 0}, row | {"question": "effect", "label": 1}])
    assert env.prompts[0] == "It fell.\n\nWhat was the cause?\n\nA. Wind.\nB. Sun."
    assert rewards(env, r"\boxed{A}", r"\boxed{B}") == [1, 0]


def chat(reply):
    return {"conversations": [{"from": "human", "value": "Where?"}, {"from": "gpt", "value": reply}]}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Where?", "input": "", "output": "Peru"},
        {"instruction": "Where?", "output": "Chile", "solution": "Peru"},
        {"question": "Where?", "answers": {"text": ["in Peru", "Peru"], "answer_start": [0, 3]}},
        {"question": "Where?", "answers": [{"text": "Peru", "answer_start": 3}]},
        {"question": "Where?", "answers": ["Peru"]},
        chat("Peru"),
        chat(r"Lima is the capital of a land that lies to the north of Chile, so it is \boxed{Peru}."),
        chat("Chile") | {"answer": "Peru"},
    ],
)
def test_the_usual_answers_need_no_flag(row, suffix, tmp_path):
    env = file_environment(saved(tmp_path, row, suffix))
    assert env.prompts == ("Where?",) and rewards(env, r"\boxed{Peru}", r"\boxed{Chile}") == [1, 0]


def test_an_integer_counts_options_from_0_and_a_reward_function_gets_it_as_it_is(tmp_path):
    rows = [{"question": "Pick.", "choices": ["red", "tan"], "answer": 1, "topic": "x"}]
    assert rewards(posed(tmp_path, rows), r"\boxed{B}", r"\boxed{A}", r"\boxed{1}") == [1, 0, 0]
    assert posed(tmp_path, rows, reward=REWARD).rows == [rows[0] | {"prompt": PICK}]


@given(st.lists(st.permutations(["red", "tan", "sky", "ash"]), min_size=4, max_size=6), st.integers(0, 3))
def test_any_one_way_of_naming_options_finds_the_same_letters(lists, way):
    right = [number % 4 for number in range(len(lists))]
    answers = [
        [("abcd"[one], texts[one], str(one), str(one + 1))[way]] for one, texts in zip(right, lists, strict=True)
    ]
    found = right_options([""] * len(lists), list(map(read_options, lists)), answers, indices=False)
    assert found == [["ABCD"[one], texts[one]] for one, texts in zip(right, lists, strict=True)]


def test_a_prompt_template_chooses_the_columns(tmp_path, capsys):
    rows = [{"Claim": "Pick.", "meta": {"n": 2}, "choices": ["red", "tan"], "context": "No", "answer": "tan"}]
    config = problems(tmp_path, rows, **{"text.prompt_template": r"{claim} {{{meta.n}}} \boxed{} {choices}"})
    env = file_environment(config)
    assert env.prompts == ("Pick. {2} \\boxed{} A. red\nB. tan",) and rewards(env, r"\boxed{B}") == [1]
    assert "does not read 'context';" in capsys.readouterr().err
    assert goals_for(config, [config.goals], None) == list(env.texts)


def same(*answers, name="answer"):
    return [{"question": "a", name: answer} for answer in answers]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (same(1, 2), {}, "line 2: 'a' has another answer than at .*line 1"),
        (same(1, 2), {"reward": REWARD}, "has another answer"),
        (same("x", "y", name="topic"), {"reward": REWARD, "text.group_column": ""}, "has another topic"),
        ([chat("Peru"), chat("Chile")], {}, "has another last reply"),
        ([chat("It lies high in the hills, a long way from the sea and from any town.")], {}, "is prose"),
        (same(1, name="output"), {"text.prompt_template": "{question} {output}"}, "has no answers"),
        (same(1, name="output"), {"text.verbatim": True}, "has no answers"),
        (same("#DIV/0!"), {}, "spreadsheet's error"),
        (same(1), {"text.prompt_template": "{questoin}"}, "no column is named questoin.* braces that are text"),
        (same(1), {"text.prompt_template": "{{question}}"}, "names no column"),
        (same(1), {"text.prompt_template": r"{question} \boxed{answer}"}, "shows the model answer"),
        (same(1), {"text.prompt_template": "{question}", "text.column": "question"}, "leave out text.column"),
        ([{"question": "a", "choices": [1, 2, 3], "answer": 1}], {}, "its option's text or its index from 0"),
        ([{"question": "a", "choices": ["x", "y"], "answer": "1"}], {}, "index from 0 or its index from 1"),
        ([{"question": "a", "choices": ["B", "A"], "answer": "A"}], {}, "label or its text"),
        ([{"question": "a", "choices": ["x", "y"], "answer": "C"}], {}, "line 1: the answer 'C' is not the label"),
        ([{"question": "", "choices": ["x", "y"], "system": "z", "answer": "A"}], {}, "text is empty"),
        ([{"question": "[INST] a [/INST]", "answer": 1}], {"template": "plain"}, "in another chat template"),
        ([{"question": "<|user|>a<|end|>", "tools": TOOLS, "answer": 1}], {"template": "plain"}, "lacks its other"),
    ],
)
def test_what_is_ambiguous_is_refused(rows, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        posed(tmp_path, rows, **settings)


def test_repeats_that_agree_are_kept_once_and_problems_that_differ_in_any_part_are_not_repeats(tmp_path):
    assert len(posed(tmp_path, same(4, "4.0", "2 + 2 = 4\n#### 4")).rows) == 1
    parts = [{}, {"system": "x"}, {"tools": TOOLS}, {"context": "y"}]
    assert len(posed(tmp_path, [{"question": "a", "answer": n} | part for n, part in enumerate(parts)]).rows) == 4


ONCE = "<s><|user|>a<|end|>\n<|assistant|> "
CALLED = [{"role": "assistant", "tool_calls": TOOLS}, {"role": "tool", "content": "b", "tool_calls": None}]


@pytest.mark.parametrize(
    ("template", "row", "prompt"),
    [
        *(("plain", {"prompt": text}, ONCE) for text in ("a", "<s> a", ONCE, ONCE[3:], ONCE[:-1], "<|user|>a<|end|>")),
        ("plain", {"prompt": [{"role": "user", "content": ONCE}]}, ONCE),
        ("plain", {"prompt": ONCE + "So"}, ONCE + "So"),
        ("plain", {"prompt": "Is <|end|> a tag?"}, "<s><|user|>Is <|end|> a tag?<|end|>\n<|assistant|> "),
        ("plain", {"prompt": "<s>a", "system": "s"}, "<s><|system|>s<|end|>\n" + ONCE[3:]),
        ("no system", {"prompt": "a", "system": "s"}, "<|user|>s\n\na<|end|>\n<|assistant|> "),
        ("tools", {"prompt": "a", "tools": json.dumps(TOOLS)}, '<s><|tools|>[{"name": "rain"}]' + ONCE[3:]),
        (
            "plain",
            {"prompt": "a", "tools": TOOLS, "system": "s"},
            '<s><|system|>You can call these tools:\n[{"name": "rain"}]\n\ns<|end|>\n' + ONCE[3:],
        ),
        (
            "plain",
            {"prompt": [{"role": "user", "content": "a"}, *CALLED]},
            ONCE[:-1] + '[{"name": "rain"}]<|end|>\n<|tool|>b<|end|>\n<|assistant|> ',
        ),
    ],
)
def test_a_chat_template_is_applied_once_and_loses_nothing(template, row, prompt, tmp_path):
    assert posed(tmp_path, [row | {"answer": 1}], template).prompts == (prompt,)


@pytest.mark.parametrize(("verbatim", "starts"), [(False, 1), (True, 2)])
def test_a_prompt_with_its_start_token_gets_no_second(verbatim, starts, tmp_path):
    rows, settings = [{"prompt": "<s> a", "answer": 1}], {"text.chat_template": False, "text.verbatim": verbatim}
    env = posed(tmp_path, rows, "plain", **settings).including(["<s> new text"])
    lexicon = build_lexicon(HostScored(), env, describe_pretrained(tmp_path / "gemma3")[0])
    assert [(lexicon.prompt(np.array([phrase])) == 3).sum() for phrase in (2, 3)] == [starts, starts]


def test_text_must_fit_the_models_positions(tmp_path):
    model = edited_copy("llama", tmp_path, max_position_embeddings=24, eos_token_id=1)
    settings = {"model": str(model), "learner.max_tokens": 8}
    config = problems(tmp_path, same(1), **settings)
    engine = plan_run(config).engine
    room = 24 - engine.agent.lexicon.prompt_length
    plan_run(problems(tmp_path, same(1), **settings | {"learner.max_tokens": room}))
    with pytest.raises(ValueError, match=f"the model's 24 positions; lower learner.max_tokens to {room}"):
        plan_run(problems(tmp_path, same(1), **settings | {"learner.max_tokens": room + 1}))
    with pytest.raises(ValueError, match="24 positions"):
        with_goals(engine, ["a " * 24], config.text)
    plan_run(as_stored_before_layouts(problems(tmp_path, same(1), **settings | {"learner.max_tokens": room + 1})))
    choosing = make_config("default", {"model": str(model), "goals": "500"})
    with pytest.raises(ValueError, match="24 positions; choose settings of the environment"):
        plan_run(choosing)


def as_stored_before_layouts(config):
    added = ("text.verbatim", "text.prompt_template")
    stored = {
        name.replace("curriculum", "sampler"): one for name, one in config.settings().items() if name not in added
    }
    return stored_config(migration.settings(stored))


def held_out(env):
    return set(env.texts) - {env.texts[row] for row in np.asarray(env.goal_space().rows)[:, 0]}


@given(st.lists(st.text("aAb ", min_size=1, max_size=4).filter(str.strip), min_size=2, unique=True))
def test_twins_fall_on_one_side_of_the_split(texts):
    env = Simulated.of({"one": texts[::2], "two": texts[1::2]}, held_out=0.5)
    held = held_out(env)
    sides = [{text.lower().replace(" ", "") for text in side} for side in (held, set(texts) - held)]
    assert sides[1] and not sides[0] & sides[1]


def test_a_stored_run_keeps_its_goals_and_its_split(tmp_path):
    """The goals and the split are those that release 23a04eb gives for these rows."""
    rows = [{"question": text, "Body": f"b {n}", "answer": n} for n, text in enumerate("aAbBcCa")]
    config = as_stored_before_layouts(problems(tmp_path, rows, **{"text.held_out": 0.5}))
    env = file_environment(config)
    assert env.prompts == tuple("aAbBcC") and held_out(env) == set("Abc")
    keep_copy(env, RunFolder(tmp_path / "run"))
    assert file_environment(config, tmp_path / "run") == env
    problems(tmp_path, rows[1:])
    with pytest.raises(ValueError, match="has changed since"):
        file_environment(config, tmp_path / "run")
