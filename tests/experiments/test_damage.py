"""Damage to a run or sweep folder gives the right result or a clear refusal, and costs no sound file.

The property tests take a seeded sample of all pairs of a file and a kind of damage. MAGELLAX_SLOW=all takes them all.
"""

import csv
import itertools
import json
import os
import random
import re
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest

from magellax.experiments import Interrupted, RunConfig, load_run, sweep_runs
from magellax.experiments.cli import main
from magellax.experiments.run import training
from magellax.experiments.run.display import Display
from magellax.experiments.run.files import RunFiles
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.storage.metrics import LineLog, read_lines
from magellax.experiments.studies.records import Finished
from magellax.experiments.sweep import launch
from magellax.experiments.sweep.folder import SweepFolder
from tests.experiments.doors import DOORS, doors_config, record, sweep_file
from tests.experiments.fake import FakePrograms, faked
from tests.experiments.tiny import contents, flags

EPISODES = {"episodes": 400}
RUN_FILES = ["config.json", "metrics.jsonl", "metrics.checksum", "summary.json", "report.html", "tensorboard/*"]
RUN_FILES += ["diagnostics/first_embeddings.json", "diagnostics/last_evaluation.json"]
RUN_FILES += ["checkpoints/*/record/*.json", "checkpoints/*/state/**/*", "checkpoints/**/*"]
DAMAGES = ["delete", "empty", "cut", "cut one byte", "zeros", "drop a part", "change a digit"]


def damage(path, kind, rng):
    content = path.read_bytes()
    at = rng.randrange(len(content))
    if kind == "delete":
        return path.unlink()
    if kind == "drop a part" and path.suffix == ".json":
        parsed = json.loads(content)
        part = rng.choice([parsed, parsed.get("settings", parsed), rng.choice(parsed.get("variants", [parsed]))])
        del part[rng.choice(sorted(part))]
        content = json.dumps(parsed).encode()
    elif kind == "drop a part":
        lines = content.splitlines(keepends=True)
        del lines[rng.randrange(len(lines))]
        content = b"".join(lines)
    elif kind == "change a digit" and (path.suffix != ".json" or "checkpoints" in path.parts):  # others may be edited
        at = rng.choice([digit.start() for digit in re.finditer(rb"\d", content)] or [at])
        content = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
    else:
        cuts = {"empty": b"", "cut": content[:at], "cut one byte": content[:-1]}
        content = cuts.get(kind, content[:at] + bytes(16) + content[at + 16 :])
    return path.write_bytes(content)


def cases(count, *choices):
    every = list(itertools.product(*choices, DAMAGES))
    return every if os.environ.get("MAGELLAX_SLOW") == "all" else random.Random(0).sample(every, count)


def pick(folder, pattern, rng):
    return rng.choice([path for path in sorted(folder.glob(pattern)) if path.is_file() and path.stat().st_size])


@pytest.fixture(scope="module", autouse=True)
def one_process():
    """Every command trains in this process, with a fake step."""

    def train_tasks(folder, tasks, *_):
        for task in tasks:
            try:
                training.train(RunConfig.from_settings(task.settings), task.folder, quiet=True)
            except ValueError as error:
                folder.record_failure(task.name, str(error))

    stubs = {"preflight_in_subprocess": mock.Mock(), "lay_out": mock.Mock(), "describe_layout": lambda *_: ""}
    with (
        faked(),
        mock.patch.multiple(launch, train_tasks=train_tasks, **stubs),
    ):
        yield


@pytest.fixture(scope="module")
def sound(tmp_path_factory, one_process):
    """A finished sweep of two runs, and lone runs that are finished, stopped, and finished with no checkpoints."""
    home = tmp_path_factory.mktemp("sound")
    assert main(["sweep", sweep_file(home / "s.toml", "seeds = 2", **EPISODES), "--out", str(home / "sweep/out")]) == 0
    shutil.copytree(sweep_runs(home / "sweep/out")[0].folder, home / "finished/out")
    shutil.copytree(home / "finished", home / "stripped", ignore=shutil.ignore_patterns("checkpoints"))
    stop = mock.patch.object(Display, "advanced", lambda _, done, steps: done > 250 and signal.raise_signal(15))
    with stop, pytest.raises(Interrupted):
        training.train(doors_config(**EPISODES), home / "stopped/out", quiet=True)
    for state in ("finished", "stripped", "stopped"):
        assert main(["report", str(home / state / "out")]) == 0
    return home


@pytest.fixture
def copy(sound, tmp_path):
    return lambda state: Path(shutil.copytree(sound / state / "out", tmp_path / "out"))


@pytest.fixture
def command(capsys):
    def run(*words):
        capsys.readouterr()
        return main(list(map(str, words))), *capsys.readouterr()

    return run


def train(out, **changes):
    return ["train", "--out", out, *flags(DOORS | EPISODES | changes)]


def assert_refused(status, errors, path, out):
    """The message names the damaged file, or says what the folder lacks."""
    message = errors.partition("magellax: error: ")[2]
    assert status == 2 and str(out) in message and ";" in message.replace(". ", ";"), errors
    assert path.name in message or re.search("is not a (run|sweep)|final checkpoint|other settings", message), errors


def sections(folder):
    return set((folder / "report.html").read_text().split("<section")[:-1])  # the last shows the record


def without(files, *names):
    return {path: content for path, content in files.items() if path.name not in names}


@pytest.mark.parametrize(
    ("state", "pattern", "kind"),
    [
        *cases(14, ["finished"], RUN_FILES),
        *cases(8, ["stopped"], [name for name in RUN_FILES if name != "summary.json"]),
        *cases(6, ["stripped"], ["config.json", "metrics.jsonl", "metrics.checksum", "summary.json"]),
    ],
)
@pytest.mark.slow
def test_damage_to_any_file_of_a_run(sound, copy, command, state, pattern, kind):
    out, rng = copy(state), random.Random(f"{state} {pattern} {kind}")
    damage(path := pick(out, pattern, rng), kind, rng)
    before = contents(out)

    status, _, errors = command("report", out)
    if status:
        assert_refused(status, errors, path, out)
    else:
        missing = sections(sound / state / "out") - sections(out)
        assert sections(out) <= sections(sound / state / "out") and (not missing or "diagnostics" in pattern)

    status, printed, errors = command("eval", out, "--json")
    if status and state != "stripped":
        assert_refused(status, errors, path, out)
    elif not status and "looking for an earlier one" not in errors:
        assert printed == command("eval", sound / state / "out", "--json")[1]

    status, _, errors = command(*train(out))
    if status:
        assert_refused(status, errors, path, out)
    else:
        assert record(out) == record(sound / "finished/out")
    if (out / "previous").exists():
        assert (state, path.name) == ("stripped", "summary.json")
        assert (out / "previous/1/metrics.jsonl").read_bytes() == before[Path("metrics.jsonl")]
    elif status or state != "stopped":
        assert without(contents(out), "report.html", path.name) == without(before, "report.html", path.name)


@pytest.mark.parametrize(
    ("pattern", "kind"),
    [*cases(5, ["sweep.json"]), *cases(12, ["results.csv", "report.html", *(f"runs/*/{name}" for name in RUN_FILES)])],
)
@pytest.mark.slow
def test_damage_to_any_file_of_a_sweep(sound, copy, command, pattern, kind):
    def values(folder):
        with (folder / "results.csv").open(newline="") as file:
            return [row | {"state": None} for row in csv.DictReader(file) if row["metric"]]

    out, rng = copy("sweep"), random.Random(f"{pattern} {kind}")
    damage(path := pick(out, pattern, rng), kind, rng)
    before = contents(out)
    for words in (["status", out], ["report", out], ["sweep", sound / "s.toml", "--out", out]):
        status, _, errors = command(*words)
        if status:
            assert pattern == "sweep.json"  # damage to one run never stops the others
            assert_refused(status, errors, path, out)
        elif words[0] != "status":
            expected = [row for row in values(sound / "sweep/out") if f"leave out {row['run']}" not in errors]
            assert values(out) == expected != []
    rewritten = ("report.html", "results.csv", "sweep.json", path.name)
    assert without(contents(out), *rewritten) == without(before, *rewritten)


def test_a_finished_run_without_checkpoints_stays_finished_and_cannot_go_on(copy, command, tmp_path):
    before = contents(out := copy("stripped"))
    status, printed, _ = command(*train(out))
    assert status == 0 and "has finished" in printed
    branch = ["train", "--branch-from", out, "--out", tmp_path / "branch", "--episodes", 900]
    for words in (train(out, episodes=900), ["eval", out], branch):
        status, _, errors = command(*words)
        assert status == 2 and "its final checkpoint is missing" in errors
    assert contents(out) == before


def test_a_sweep_without_checkpoints_stays_done_and_cannot_go_on(sound, copy, command, tmp_path):
    out = copy("sweep")
    for checkpoints in out.glob("runs/*/checkpoints"):
        shutil.rmtree(checkpoints)
    before = contents(out / "runs")
    assert command("sweep", sweep_file(tmp_path / "longer.toml", "seeds = 2", episodes=900), "--out", out)[0] == 1
    assert command("status", out)[1].count("cannot be extended without a checkpoint") == 2
    assert command("sweep", sound / "s.toml", "--out", out)[0] == 0
    assert contents(out / "runs") == before


@pytest.mark.parametrize(("state", "lost", "episodes"), [("stopped", "*", 400), ("finished", "*2", 500)])
def test_results_that_must_be_recomputed_are_set_aside(sound, copy, command, state, lost, episodes):
    out = copy(state)
    for checkpoint in out.glob(f"checkpoints/{lost}"):
        shutil.rmtree(checkpoint)
    before = {path: one for path, one in contents(out).items() if path.parts[0] not in ("checkpoints", ".lock")}
    if state == "finished":
        assert "Using the one at 301 episodes" in command("eval", out)[2]
    status, _, errors = command(*train(out, episodes=episodes))
    assert status == 0 and str(out / "previous/1") in errors
    assert contents(out / "previous/1") == before
    assert record(out)[:4] == record(sound / "finished/out")[:4]


def test_the_checkpoint_of_a_shorter_length_never_replaces_the_summary(copy, command):
    out = copy("finished")
    shorter = RunFolder(out).read_json("summary.json")["episodes"]
    assert command(*train(out, episodes=500))[0] == 0
    shutil.rmtree(max(out.glob("checkpoints/*")))
    before = contents(out)
    assert "already has 5" in command(*train(out, episodes=shorter))[2]
    assert contents(out) == before


@pytest.mark.parametrize("checksum", [True, False])  # the first release wrote none
@pytest.mark.parametrize("state", ["finished", "stripped"])
def test_a_cut_log_never_changes_the_summary(sound, copy, command, state, checksum):
    out = copy(state)
    log, summary = out / "metrics.jsonl", (out / "summary.json").read_bytes()
    lines = log.read_bytes().splitlines(keepends=True)
    if not checksum:
        (out / "metrics.checksum").unlink()
    for content, expected in [(lines[:-1], 2), ([*lines[:-1], lines[-1][:-2]], 2), ([*lines[:-1], lines[-1][:-1]], 0)]:
        log.write_bytes(b"".join(content))
        assert command(*train(out))[0] == command("report", out)[0] == expected
        assert (out / "summary.json").read_bytes() == summary
    assert command(*train(out, episodes=500))[0] == (0 if state == "finished" else 2)
    assert record(out)[:4] == record(sound / "finished/out")[:4]


def test_a_log_that_an_editor_saved_again_is_whole(sound, copy):
    log = (out := copy("finished")) / "metrics.jsonl"
    log.write_text(log.read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert list(read_lines(RunFolder(out))) == list(read_lines(RunFolder(sound / "finished/out")))


def test_a_run_is_still_finished_if_its_extension_died_before_training(copy, command):
    summary = (folder := RunFolder(copy("finished"))).read_json("summary.json")
    with mock.patch.object(FakePrograms, "advance", side_effect=OSError("no space")):
        assert command(*train(folder.path, episodes=900))[0] == 1
    assert command(*train(folder.path, episodes=300))[0] == 2
    assert "has finished" in command(*train(folder.path))[1]
    assert folder.read_json("summary.json") == summary


def test_a_full_disk_is_explained_and_the_last_checkpoint_stays(command, tmp_path):
    def save(self, states, real=RunFiles.save):
        if self.log.lines:
            raise OSError("No space left on device")
        real(self, states)

    with mock.patch.object(RunFiles, "save", save):
        status, _, errors = command(*train(tmp_path, checkpoint_seconds=0))
    assert status == 1 and "No space left on device. Free some space" in errors
    assert 0 < load_run(tmp_path).state.episodes < 100


def test_a_report_reads_a_goal_change_written_with_an_exponent(copy, command):
    stored = (folder := RunFolder(copy("finished"))).read_record()
    pages = []
    for episodes in ("250", "2.5e2"):
        folder.write_record(stored | {"settings": stored["settings"] | {"goal_changes": [f"{episodes}:shift:x"]}})
        assert command("report", folder.path)[0] == 0
        pages.append(re.findall("<svg.*?</svg>", (folder.path / "report.html").read_text(), re.DOTALL))
    assert pages[0] and pages[0] == pages[1]


def test_a_run_with_no_checksum_is_not_resumed_past_a_lost_line(copy, command):
    out = copy("stopped")
    (out / "metrics.checksum").unlink()
    first, second = read_lines(RunFolder(out))
    for lines in ([first], [second, second | {"episodes": 300}]):
        (out / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        status, _, errors = command(*train(out))
        assert status == 2 and "lost or changed lines" in errors


@pytest.mark.parametrize("content", ["", "[]", '{"episodes": 1, "calibration": {"train": {}}}'])
def test_a_damaged_diagnostic_is_skipped_with_a_warning(copy, command, content):
    out = copy("finished")
    (out / "diagnostics/last_evaluation.json").write_text(content)
    for words in (["report", out], train(out)):
        status, _, errors = command(*words)
        assert status == 0 and re.match("warning: .*diagnostics.* is damaged", errors)


@pytest.mark.parametrize(("key", "name"), [("versions", "report"), ("seed", "report"), ("learner.gamma", "eval")])
def test_a_key_that_config_json_lacks_is_named(copy, command, key, name):
    folder = RunFolder(copy("finished"))
    stored = folder.read_record()
    del (stored if key in stored else stored["settings"])[key]
    folder.write_record(stored)
    for words in ([name, folder.path], train(folder.path)):
        status, _, errors = command(*words)
        assert status == 2 and f"config.json lacks {key}" in errors


def test_a_record_of_slurm_jobs_that_lacks_them_is_named(copy, command):
    SweepFolder(out := copy("sweep")).write_versioned("slurm/jobs.json", {})
    assert "jobs.json lacks jobs" in command("status", out)[2]


def test_a_study_records_nothing_from_a_run_whose_config_lacks_a_key(copy):
    run = sweep_runs(copy("sweep"))[0]
    folder = Finished(run).folder
    folder.write_record({"settings": run.settings, "devices": []})
    with pytest.raises(ValueError, match="lacks versions"):
        Finished(run)


def test_only_lines_that_were_never_synced_may_be_garbled(tmp_path):
    log = LineLog(folder := RunFolder(tmp_path), "audit.jsonl", 0)
    log.add({"episodes": 1}, sync=True)
    log.add({"episodes": 2})
    folder.append("audit.jsonl", b"\0\0\0\n")
    assert list(read_lines(folder, "audit.jsonl")) == [{"episodes": 1}, {"episodes": 2}]
    folder.write("audit.jsonl", '{"episodes": 7}\n')
    with pytest.raises(ValueError, match="lost or changed"):
        LineLog(folder, "audit.jsonl", 1)
