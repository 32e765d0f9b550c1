"""The CLI's entry point. It dispatches a command, and turns errors into one message and an exit status."""

import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import metadata

import tyro

from magellax.experiments.cli import commands, evaluating
from magellax.experiments.cli.flag_types import FLAG_TYPES
from magellax.experiments.run.output import LossyStream
from magellax.experiments.run.signals import Alarm, HostLost, Interrupted
from magellax.experiments.suggestions import suggest

COMMANDS: dict[str, Callable[..., None]] = {
    "train": commands.train,
    "compile": commands.compile_run,
    "eval": evaluating.evaluate,
    "predict": commands.predict,
    "play": commands.play,
    "export": commands.export,
    "sweep": commands.sweep,
    "study": commands.study,
    "status": commands.status,
    "report": commands.report,
    "bench": commands.bench,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the CLI. Return 0 on success, 2 for bad usage or input, 3 for an alarm, 128 + n for signal n, or else 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run(list(sys.argv[1:] if arguments is None else arguments))
    except SystemExit as stop:  # tyro has printed the help, or its own message
        return int(stop.code or 0)
    except Interrupted as stop:
        _report(str(stop))
        return 128 + stop.signal
    except Alarm as stop:
        _report(str(stop))
        return 3
    except KeyboardInterrupt:
        _report("interrupted")
        return _exit_now(128 + signal.SIGINT, own_process=arguments is None)
    except HostLost as error:
        _report(f"error: {error}")
        return _exit_now(1, own_process=arguments is None)
    except BrokenPipeError:  # the reader has closed the pipe; keep Python from flushing into it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, OSError, FloatingPointError) as error:
        if os.environ.get("MAGELLAX_TRACEBACK"):
            raise
        _report(f"error: {error}")
        return 2 if isinstance(error, ValueError) else 1
    return 0


def _report(message: str) -> None:
    LossyStream(sys.stderr).write(f"magellax: {message}\n")  # after a hangup there is no terminal


def _exit_now(status: int, *, own_process: bool) -> int:
    """Exit without cleanup, as a normal exit would wait for a running compile or for a lost host."""
    if own_process:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


def _run(arguments: list[str]) -> None:
    try:
        _dispatch(arguments)
    except (TypeError, IndexError):
        from magellax.envs.tracing import explained_tracers  # only now, as it loads JAX

        with explained_tracers():
            raise


def _dispatch(arguments: list[str]) -> None:
    if not arguments:
        raise ValueError(f"name a command: {', '.join(COMMANDS)}; `magellax --help` describes them")
    name, *rest = arguments
    if name in ("-h", "--help"):
        print(_overview())
    elif name == "--version":
        print(f"magellax {metadata.version('magellax')}")
    elif name not in COMMANDS:
        raise ValueError(f"unknown command {name!r}; {suggest(name, COMMANDS)}")
    elif name in ("train", "compile"):  # their flags depend on one another, so they parse their own
        COMMANDS[name](rest)
    else:
        config = (tyro.conf.FlagCreatePairsOff,)
        tyro.cli(COMMANDS[name], args=rest, prog=f"magellax {name}", config=config, registry=FLAG_TYPES)


def _overview() -> str:
    lines = [f"  {name:<9}{(command.__doc__ or '').splitlines()[0]}" for name, command in COMMANDS.items()]
    about = "An experiment engine for language agents that choose what to learn."
    return "\n".join(
        ["usage: magellax COMMAND ...", "", about, "", *lines, "", "`magellax COMMAND --help` lists its flags."]
    )
