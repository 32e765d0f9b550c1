"""Real signals, kills and folders that cannot be written, against an uninterrupted run. The step is fake."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from magellax.experiments import train
from magellax.experiments.cli import main
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.storage.metrics import read_lines
from tests.experiments.doors import DOORS, doors_config, environment, record, wait_until
from tests.experiments.fake import FAKE_MAGELLAX, faked
from tests.experiments.tiny import contents, flags

# A real SIGKILL, sent from within the save that follows the first new metrics line.
KILLED_AT = """
import os, signal, sys
from pathlib import Path
from magellax.experiments.cli import main
from magellax.experiments.run.log import MetricsLog
from tests.experiments.fake import faked

def kill(event, arguments):
    at, name = {
        "arrays written": ("os.rename", "state.orbax-checkpoint-tmp"),
        "draft complete": ("os.rename", "[0-9]*.orbax-checkpoint-tmp"),
        "pruning": ("shutil.rmtree", "draft"),
    }[sys.argv[1]]
    if event == at and (path := Path(arguments[0])).match(name) and path.exists():
        os.kill(os.getpid(), signal.SIGKILL)

def arm(self, line, add=MetricsLog.add):
    add(self, line)
    sys.addaudithook(kill)

MetricsLog.add = arm
with faked():
    main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    with faked():
        train(doors_config(episodes=1500), folder, quiet=True)
        yield record(folder)


def command(folder, **changes):
    return ["train", "--out", str(folder), *flags(DOORS | {"episodes": 1500} | changes)]


@pytest.mark.slow
def test_each_signal_saves_and_stops_and_a_second_process_is_refused(straight, tmp_path, capsys):
    def lines():
        return len(list(read_lines(RunFolder(tmp_path))))

    for number in (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT):
        before, pipes = lines(), {"stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*FAKE_MAGELLAX, *command(tmp_path)], env=environment(DAWDLE="0.2"), **pipes) as process:
            wait_until(lambda before=before: lines() > before)
            assert main(command(tmp_path)) == 2
            process.send_signal(number)
            assert f"stopped by {number.name} and saved" in process.communicate()[1]
        assert process.returncode == 128 + number
    assert main(command(tmp_path)) == 0
    shown = capsys.readouterr()
    assert "another process is training" in shown.err and "resuming at" in shown.out
    assert record(tmp_path) == straight


@pytest.mark.slow
def test_a_kill_at_each_stage_of_a_save_changes_nothing(straight, tmp_path, capsys):
    for stage in ("arrays written", "draft complete", "pruning"):
        arguments = [sys.executable, "-c", KILLED_AT, stage, *command(tmp_path, checkpoint_seconds=0)]
        assert subprocess.run(arguments, env=environment()).returncode == -signal.SIGKILL
        assert not all(path.name.isdigit() for path in (tmp_path / "checkpoints").iterdir())
    assert main(command(tmp_path)) == 0
    assert "damaged" not in capsys.readouterr().err
    assert record(tmp_path) == straight


def test_a_folder_that_turns_read_only_keeps_its_checkpoint(straight, tmp_path, monkeypatch, capsys):
    def refusing(real):
        # Simulated, as root ignores permissions.
        def call(path, *arguments, **named):
            if path.is_relative_to(tmp_path) and (real.__name__ == "mkdir" or {*"wa"} & {*str(arguments[:1])}):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return real(path, *arguments, **named)

        return call

    assert main(command(tmp_path, episodes=200)) == 0
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refusing(Path.open))
        patch.setattr(Path, "mkdir", refusing(Path.mkdir))
        assert main(command(tmp_path)) == 2
    assert "cannot be written (Read-only file system)" in capsys.readouterr().err
    assert contents(tmp_path) == before
    assert main(command(tmp_path)) == 0
    assert record(tmp_path)[-1] == straight[-1]
