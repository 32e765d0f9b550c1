"""Scoring on a file, a test file, a supervised start and transfer, on one small run whose task is to say a word."""

import itertools
import json
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.experiments import branch_config, load_run, make_config, score, train
from magellax.experiments.cli import main
from magellax.experiments.goals import TextSettings
from magellax.experiments.goals.answers import same_answer
from magellax.experiments.goals.examples import read_examples
from magellax.experiments.goals.matching.comparing import stated_answer
from magellax.experiments.goals.overlap import forms_in
from magellax.experiments.run.goal_files import file_environment
from magellax.experiments.run.programs import Programs
from magellax.experiments.scoring.attempts import Attempt
from magellax.experiments.scoring.measures import by_goal, gains, majority, pass_at
from tests.experiments.tiny import flags
from tests.models.pretrained.fixtures import TINY_LLAMA

WORDS = ["red", "green", "blue", "pink", "grey", "gold"]
SMALL = {
    "model": "decoder-tiny",
    "backbone.width": 16,
    "backbone.layers": 1,
    "curriculum": "uniform",
    "devices": 1,
    "episodes": 64,
    "rollout.envs": 4,
    "rollout.group_size": 4,
    "learner.max_tokens": 3,
    "estimator.batch_size": 4,
    "evaluation.every": 32,
    "evaluation.train": 8,
    "evaluation.held_out": 4,
}


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def problems(verb, words=WORDS):
    return [{"question": f"{verb} {word}", "answer": word} for word in words]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("scoring")
    tests = [*problems("Write", WORDS[:2]), *problems("SAY", WORDS[:1])]
    instructed = [row | {"system": "Be brief."} for row in problems("Write")]
    files = {
        "goals": jsonl(home / "train.jsonl", problems("Say")),
        "test_goals": jsonl(home / "test.jsonl", tests),
        "supervised": jsonl(home / "worked.jsonl", [*problems("Say"), *problems("Spell"), *instructed]),
    }
    taught = {"learner.supervised_steps": 60, "learner.supervised_learning_rate": 0.02, "learner.learning_rate": 0.003}
    train(make_config("problems", SMALL | files | taught), home / "run", quiet=True)
    return load_run(home / "run")


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_share_of_all_subsets_with_a_right_one(outcomes, k):
    subsets = [any(subset) for subset in itertools.combinations(outcomes, k)]
    assert pass_at(k, len(outcomes), sum(outcomes)) == pytest.approx(np.mean(subsets or np.nan), nan_ok=True)


@pytest.mark.parametrize(
    ("completions", "wanted"),
    [
        (["It is 0.5", "The answer is 1/2.", r"\boxed{\frac{1}{2}}", "3", "So 3"], 1),
        (["0.5", "3", "It makes 3."], 0),
        (["0.5", "3", "no idea", "no idea", "no idea"], 0.5),
        (["no idea"], 0),
        (["She makes $0.5 every day.", "She makes 0.50 dollars.", "It is 0.5 eggs.", "#### 20", "#### 20"], 1),
    ],
)
def test_the_vote_joins_spellings_of_one_answer_and_splits_a_tie(completions, wanted):
    answers = [stated_answer(text, ["0.5"]) or None for text in completions]
    votes = [Attempt("", answer is not None and same_answer(answer, "0.5"), answer=answer) for answer in answers]
    assert majority(votes, same_answer) == wanted


def test_the_gain_is_paired_by_goal_and_a_completion_with_no_reward_does_not_count():
    def found(*goals):
        return by_goal([[Attempt("", success) for success in own] for own in goals], [], str.__eq__)

    now, start = found([1, 1], [1, 0], [1, None]), found([1, 0], [0, 0], [0, 1])
    np.testing.assert_equal(now, {"pass@1": [1, 0.5, 1], "pass@2": [1, 1, np.nan]})
    gain = gains(now, start)
    assert (gain["pass@1"], gain["pass@2"]) == (0.5, 0.5)
    same = found(*[[1]] * 16)  # with a win and a loss, 18 gaps whose squares sum to 2
    assert gains(same, same)["intervals"]["pass@1"] == pytest.approx([-0.1706, 0.1706], abs=1e-4)


def test_a_test_file_is_evaluated_and_no_training_of_either_kind_sees_it(run, capsys):
    env, last = run.engine.env, run.summary()
    assert forms_in(env).trained == {f"say{word}" for word in WORDS[1:]}
    counts = [last[f"tested_{name}/{split}/all"] for split in ("train", "test") for name in ("goals", "episodes")]
    assert counts == [5, 8, 3, 4]
    assert len(Programs(run.config, folder=run.folder).example_tokens[0]) == 18 - 3
    assert "leaves out 3 examples of test problems" in capsys.readouterr().err
    assert json.loads((run.folder / "diagnostics/first_evaluation.json").read_text())["success/train/all"] > 0.7


def test_a_run_counts_its_tokens_and_parameters_and_keeps_its_rollouts(run):
    lines, summary = run.metrics(), run.summary()
    assert summary["tokens"] == round(sum(32 * (2 + line["length"]) for line in lines))
    assert lines[1]["flops"] == pytest.approx(2 * lines[0]["flops"], rel=0.1) and lines[0]["flops"] > 0
    weights = sum(leaf.size for leaf in jax.tree.leaves(run.engine.agent.frozen))
    assert (summary["trained_parameters"], summary["frozen_parameters"]) == (weights, 0)
    kept = json.loads((run.folder / "diagnostics/last_evaluation.json").read_text())["rollouts"]
    assert [len(own) for own in kept.values()] == [8] * 3 and kept["best"][0]["reward"] == 1
    for one in itertools.chain(*kept.values()):
        assert one["goal"] in [f"Say {word}" for word in WORDS[1:]]
        assert one["reward"] == 1 or one["steps"][0]["action"] != one["goal"].split()[1]
    assert "Worst rewarded" in (run.folder / "report.html").read_text()


def test_the_closing_table_has_the_start_and_the_share_cut_off(run, capsys):
    assert main(["train", "--out", str(run.folder)]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("before training", "cut off", "5 / 8", "tokens/s"))
    assert not any(words in printed for words in ("master", "draws", "predicted"))


def test_the_scores_are_those_of_the_completions_that_are_written(run, tmp_path, capsys):
    file = jsonl(tmp_path / "t.jsonl", [*problems("Spell"), {"question": "Say blue", "answer": "red"}])
    given = ["--goals", file, "--samples", "3", "--temperature", "3", "--completions", str(tmp_path / "c.jsonl")]
    assert main(["eval", str(run.folder), *given, "--json"]) == 0
    printed = capsys.readouterr()
    found, lines = json.loads(printed.out), list(map(json.loads, (tmp_path / "c.jsonl").read_text().splitlines()))
    assert "trained on 7 of these 7" in printed.err and len(lines) == 2 * 7 * 4

    def rewards(policy, greedy=False):
        own = (one for one in lines if one["policy"] == policy and (one["sample"] == "greedy") == greedy)
        return np.reshape([one["reward"] for one in own], (7, -1))

    assert found["pass@1"] == pytest.approx(rewards("model").mean()) and 0 < found["pass@1"] < found["greedy"]
    assert found["pass@3"] == pytest.approx(rewards("model").max(axis=1).mean())
    assert found["greedy"] == pytest.approx(rewards("model", True).mean()) == pytest.approx(6 / 7)
    assert found["gain"]["pass@1"] == pytest.approx(rewards("model").mean() - rewards("start").mean())
    assert main(["eval", str(run.folder), *given]) == 2 and "already exists" in capsys.readouterr().err
    assert main(["eval", str(run.folder), *given[:-2]]) == 0 and "majority@3" in capsys.readouterr().out


def test_a_base_model_is_scored_with_no_run(tmp_path):
    file = jsonl(tmp_path / "t.jsonl", problems("Say"))
    settings = {"learner.max_tokens": 2, "learner.stop": ("z",), "reward": "tests.experiments.test_scoring:length"}
    with pytest.raises(ValueError, match="no setting seed"):
        score(TINY_LLAMA, file, settings={"seed": 1})
    found = score(TINY_LLAMA, file, samples=2, settings=settings)
    assert (found["goals"], found["reward"], found["pass@2"], found["cut_off"]) == (6, 2, 1, 1) and "gain" not in found


def length(completion_ids, **_):
    return list(map(len, completion_ids))


def test_a_run_starts_from_anothers_weights_under_more_words(run, tmp_path):
    file = jsonl(tmp_path / "more.jsonl", [*problems("Spell"), *problems("Add", ["amber", "beige"])])
    sized = {name: value for name, value in SMALL.items() if name.partition(".")[0] not in ("model", "backbone")}
    given = sized | {"goals": file, "text.held_out": 0, "evaluation.held_out": 0, "episodes": 16}
    source = shutil.copytree(run.folder, tmp_path / "a")
    command = ["train", "problems", "--init-from", str(source), "--out", str(tmp_path / "b"), *flags(given)]
    assert main(command) == 0
    assert score(load_run(tmp_path / "b"), run.config.goals, samples=1)["trained_on"] == 5
    shutil.rmtree(source)
    assert main(command) == 0
    assert make_config("reasoning", {"init_from": run.folder}).learner.supervised_steps == 0
    later = load_run(tmp_path / "b")
    assert later.config.backbone == run.config.backbone and later.summary()["episodes"] == 16
    assert branch_config(later.folder, {"episodes": 32}).init_from is None
    found = score(later, jsonl(tmp_path / "t.jsonl", problems("Spell")), samples=1)
    assert found["start"]["greedy"] == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --model RUN", "start from its weights with --init-from"),
        ("train --init-from RUN --backbone.width 32", "backbone.width is 16, not 32"),
        ("train --init-from RUN --out RUN/inside", "never writes in the one that it starts from"),
        ("train --init-from RUN/nothing", "is not a run"),
        ("train --test-goals FILE", "has its own splits"),
        ("train --supervised FILE", "needs --learner grpo"),
        ("train problems --goals FILE --test-goals FILE --model decoder-tiny --dry-run", "test on other goals"),
        ("train problems --goals FILE --learner.supervised-steps 5 --model decoder-tiny --dry-run", "--supervised"),
        ("eval RUN --samples 2", "--samples is for scoring a file"),
        ("eval RUN --goals FILE --episodes 2", "as --samples"),
        ("eval RUN --goals FILE --samples 0", "between 1 and"),
        ("eval RUN --goals FILE --temperature 0", "always scored too"),
        ("eval RUN/nothing --goals FILE", "is not a run"),
        ("eval RUN --env simulated", "no policy"),
    ],
)
def test_bad_usage_is_refused(run, command, message, capsys):
    words = command.replace("RUN", str(run.folder)).replace("FILE", run.config.goals).split()
    assert main(words) == 2 and message in capsys.readouterr().err


def test_an_edited_test_file_is_noticed(run, tmp_path):
    with open(run.config.test_goals, "r+") as file:  # noqa: PTH123
        before = file.read()
        file.write(json.dumps(problems("Write", ["gold"])[0]))
        file.flush()
        with pytest.raises(ValueError, match=r"test\.jsonl has changed"):
            file_environment(run.config, run.folder)
        file.truncate(len(before))


def test_a_run_is_evaluated_where_it_never_trained(run, capsys):
    assert main(["eval", str(run.folder), "--env", "reasoning", "--episodes", "2", "--json"]) == 0
    line = json.loads(capsys.readouterr().out)
    assert (line["episodes"], line["tested_episodes/test/sorting-1"], line["success/test/sorting-1"]) == (64, 2, 0)


def test_a_completion_is_found_in_the_usual_layouts(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    rows = [
        {"messages": chat},
        {"prompt": chat[:1], "completion": chat[1:]},
        {"question": "Hi", "solution": "Hello", "answer": 1},
        {"instruction": "Hi", "output": "Hello"},
    ]
    assert {one[1:] for one in read_examples(jsonl(tmp_path / "a.jsonl", rows), TextSettings(), None)} == {
        ("Hi", "Hello")
    }
    assert read_examples(str(tmp_path / "a.jsonl"), TextSettings(column="query"), None)[0].prompt == "Hi"
    with pytest.raises(ValueError, match="line 1: 'Hi' has no completion"):
        read_examples(jsonl(tmp_path / "b.jsonl", [{"prompt": "Hi"}]), TextSettings(), None)


def test_a_run_that_chooses_is_scored_on_a_file_and_in_another_world(tmp_path, capsys):
    settings = {"goals": "grasp", "curriculum": "uniform", "devices": 1, "episodes": 32, "rollout.envs": 16}
    train(
        make_config("default", settings | {"evaluation.train": 4, "evaluation.held_out": 4}), tmp_path / "a", quiet=True
    )
    goal = "Grasp cow: water, carrot, cow, door"
    file, written = jsonl(tmp_path / "t.jsonl", [{"goal": goal}]), tmp_path / "c.jsonl"
    given = ["--goals", file, "--samples", "32", "--completions", str(written), "--json"]
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "a"), *given]) == 0
    found, lines = json.loads(capsys.readouterr().out), list(map(json.loads, written.read_text().splitlines()))
    assert len(lines) == 32 and 0 < found["pass@1"] == np.mean([one["success"] for one in lines]) < 1
    assert main(["eval", str(tmp_path / "a"), "--env", "frozen-lake", "--episodes", "2", "--json"]) == 0
    line = json.loads(capsys.readouterr().out)
    tested = {name: count for name, count in line.items() if name.startswith("tested_episodes/")}
    assert tested == {f"tested_episodes/train/{ice}": 2 for ice in ("glassy", "wet", "firm")}
