"""The commands. Each imports what it needs when it runs, so that help and usage errors never wait for JAX."""

import json as json_module
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from tyro.conf import Positional, arg

from magellax.experiments.parsing import local_path
from magellax.experiments.presets import PRESETS
from magellax.experiments.storage.folder import Folder, RunFolder
from magellax.experiments.suggestions import suggest

if TYPE_CHECKING:
    from magellax.experiments.run.stored import Run

_SWITCHES = ("--help", "--json", "--dry-run", "--dry_run", "--profile")

# Flags that several commands share.
RunPath = Annotated[Positional[Path], arg(help="The run's folder.")]
Model = Annotated[str | None, arg(help="Where the run's pretrained model is now, if it moved: a folder, or id@commit.")]
Checkpoint = Annotated[
    int | Literal["best"] | None, arg(help="A count of episodes or steps, or best. None is the newest.")
]
Workers = Annotated[
    int | None, arg(help="Processes, here or in each job. None is one per core or GPU, memory permitting.")
]
Batch = Annotated[
    int | None,
    arg(help="The maximum runs per vmap. None is 1, but all that fit for a built-in model on an accelerator."),
]


def train(arguments: list[str]) -> None:
    """Train an agent, or continue a run."""
    preset, flags = _split_preset(arguments)

    from magellax.experiments.cli.train_flags import parse_train

    config, out, dry_run, profile = parse_train(preset, flags)

    from magellax.experiments.run import training
    from magellax.experiments.run.dry_run import describe_run

    if dry_run:
        print(describe_run(config, out))
    else:
        training.train(config, out, profile=profile)


def compile_run(arguments: list[str]) -> None:
    """Say whether a run fits a GPU and what its step costs there, with no GPU."""
    preset, flags = _split_preset(arguments)

    from magellax.experiments.cli.train_flags import parse_compile
    from magellax.experiments.compile.targets import find_target

    config, name, runs, as_json, hlo = parse_compile(preset, flags)
    if hlo is not None and (hlo.is_dir() or not os.access(hlo.parent, os.W_OK)):  # before minutes of compiling
        raise ValueError(f"{hlo} cannot be written; give --hlo a file in a folder that exists")
    target = find_target(name)

    from magellax.experiments.compile.step import compile_step
    from magellax.experiments.compile.summary import summarize, summary_lines

    print(f"compiling for {target.name}, which takes minutes", file=sys.stderr)
    compiled = compile_step(config, target, runs)
    if hlo is not None:
        Folder(hlo.parent).write(hlo.name, compiled.text)
    summary = summarize(compiled, target, runs)
    print(json_module.dumps(summary, indent=2) if as_json else "\n".join(summary_lines(summary)))


def predict(
    run: RunPath,
    goals: Positional[tuple[str, ...]],
    column: Annotated[str | None, arg(name="text.column")] = None,
    encoding: Annotated[str | None, arg(name="text.encoding")] = None,
    json: bool = False,
    model: Model = None,
    checkpoint: Checkpoint = None,
) -> None:
    """Give a run's predicted competence and ALP for the goals named.

    Args:
        goals: Goals such as "Grow cow: water, carrot, cow, door", or files of them; - is standard input.
        column: The column of a file that holds the goals. None looks for a usual name, such as text or goal.
        encoding: The files' encoding, such as cp1251. None detects it.
        json: Print a JSON list.
    """
    stored = open_run(run, model, checkpoint)

    from magellax.experiments.run.queries import goals_for

    predictions = stored.predict(goals_for(stored.config, goals, column, encoding))
    if json:
        print(json_module.dumps([one._asdict() for one in predictions], indent=2))
    else:
        print("competence    ALP  goal")
        for goal, competence, alp, uncertainty in predictions:
            estimate = f"{competence:.3f}" if uncertainty is None else f"{competence:.2f} ±{uncertainty:.2f}"
            print(f"{estimate:>10}  {alp:.3f}  {' '.join(goal.splitlines())}")


def play(
    run: Positional[Path | None] = None,
    env: str | None = None,
    goal: str | None = None,
    seed: int | None = None,
    model: str | None = None,
    checkpoint: Checkpoint = None,
) -> None:
    """Play an episode by hand, or watch a trained agent.

    Args:
        run: The folder of the run to watch. Without it, you play.
        env: The environment to play by hand. None is little-zoo.
        goal: Such as "Grow cow: water, carrot, cow, door". None draws one, or one of each category for an agent.
        seed: Decides the goals drawn and the agent's actions. None is a new one each time.
        model: Where the run's pretrained model is now, if it has moved: a folder, or id@commit. With --env zombies or
            party, a pretrained model to watch as it comes, thinking in free text.
    """
    if run is not None and env is not None:
        raise ValueError("a run plays in the environment that it trained in; leave --env out")
    if run is None and checkpoint is not None:
        raise ValueError("--checkpoint is one of a run's; give the run's folder too")
    stored = None if run is None else open_run(run, model, checkpoint)

    from magellax.experiments.cli.playing import play_by_hand
    from magellax.experiments.run.watching import seed_or_random, watch, watch_untrained

    seed = seed_or_random(seed)
    if stored is not None:
        print(*watch(stored, goal, seed), sep="\n")
    elif model is not None:
        print(*watch_untrained(env, model, goal, seed), sep="\n")
    else:
        play_by_hand(env, goal, seed)


def export(run: RunPath, out: Path, model: Model = None, checkpoint: Checkpoint = None) -> None:
    """Write a pretrained model's trained policy as a PEFT adapter.

    Args:
        out: A new folder for the adapter.
    """
    open_run(run, model, checkpoint).export(out)
    print(out)


def sweep(
    file: Positional[Path],
    out: Path | None = None,
    launcher: Literal["local", "slurm"] = "local",
    dry_run: bool = False,
    workers: Workers = None,
    batch: Batch = None,
    wait: bool = False,
    store: Path | None = None,
    confirm: int = 0,
) -> None:
    """Train the runs of a TOML file, or those that are still missing.

    Args:
        file: The sweep: a preset, base settings, axes and seeds.
        out: The sweep's folder. None is a folder under runs/, named after the file.
        launcher: Train on this machine, or submit jobs as the file's [slurm] table says.
        dry_run: Print the runs, their groups, and estimated time and memory. Write nothing.
        wait: Stay until the Slurm jobs have ended, and write the report.
        store: The folder of the runs' folders, which sweeps may share. None is runs/ in the sweep's own.
        confirm: Then train the best variant, and the base settings, on this many fresh seeds.
    """
    if not file.is_file():  # a wrong path need not wait for JAX
        raise ValueError(f"{file} is not a file; give a sweep's TOML file")

    from magellax.experiments.sweep.description import read_sweep
    from magellax.experiments.sweep.launch import Launch, count_unfinished, run_sweep

    described, out = read_sweep(file), out or Path("runs", file.stem)
    if dry_run:
        from magellax.experiments.sweep.dry_run import dry_run as show_plan

        return show_plan(described, out, Launch(launcher, workers, batch), store, confirm)
    runs = run_sweep(
        described, out, launcher=launcher, workers=workers, batch=batch, wait=wait, store=store, confirm=confirm
    )
    return _check_finished(out, count_unfinished(described, runs), len(runs), any(run.job for run in runs))


def study(
    name: Positional[str],
    out: Path | None = None,
    curriculum: str | None = None,
    quick: bool = False,
    dry_run: bool = False,
    model: str | None = None,
    seeds: int | None = None,
    episodes: int | None = None,
    preset: str | None = None,
    first_seed: int = 201,
    settings: Path | None = None,
    launcher: Literal["local", "slurm"] = "local",
    workers: Workers = None,
    batch: Batch = None,
    wait: bool = False,
    store: Path | None = None,
    only: tuple[str, ...] = (),
    retrain: bool = False,
) -> None:
    """Run a study, or what it still lacks, and analyse it.

    Args:
        name: suite, mastery, ingredients, reasoning, prompts, estimation, domains, curricula,
            generalization, adaptation, adapters, scaling, calibration, self-regulation, retention or introspection.
        out: The study's folder. None is a folder under runs/studies/, where studies also share their runs.
        curriculum: A name or module:Class, with its settings as curriculum.* in [base] of --settings. A study that
            compares curricula adds arms for it, and one that has a single curriculum runs under it.
        quick: A few short runs, to test the plumbing. Its numbers mean nothing.
        dry_run: Print the arms, and the runs that are left to train. Write nothing.
        model: A built-in size, a Hugging Face id or a folder. None is tiny, or the model of --preset.
        seeds: How many for each arm. None is the study's own, from 3 to 10.
        episodes: The length of each run. None is the study's own.
        preset: The preset under the study's settings, such as paper. None is the study's own.
        first_seed: No default was chosen on seeds 201 to 300.
        settings: A TOML file with a sweep's tables [base], for every run, and [slurm].
        launcher: Train on this machine, or submit jobs as the [slurm] table says.
        wait: Stay until the Slurm jobs of every stage have ended.
        store: The folder of the runs' folders, which studies and sweeps may share. None is in the study's own.
        only: Train just these arms now, as --dry-run names them, or by their part before a colon.
        retrain: Train the suite's baselines too, in place of their stored results.
    """
    from magellax.experiments.config.files import read_toml
    from magellax.experiments.studies.catalogue import find_study
    from magellax.experiments.studies.launch import run_study

    if model is not None:
        local_path(model)
    if out is None:
        own = f"-{curriculum.replace(':', '.')}" if curriculum else ""
        out = Path("runs", "studies", name + own + "-quick" * quick)
        if store is None and not find_study(name).timed:  # another study may have trained a shared run in a vmap
            store = Path("runs", "studies", "runs")
    tables = None if settings is None else read_toml(settings)
    results = run_study(
        name,
        out,
        curriculum=curriculum,
        model=model,
        seeds=seeds,
        episodes=episodes,
        preset=preset,
        first_seed=first_seed,
        quick=quick,
        settings=tables,
        launcher=launcher,
        workers=workers,
        batch=batch,
        wait=wait,
        store=store,
        only=only,
        dry_run=dry_run,
        retrain=retrain,
    )
    if only or dry_run:
        return None
    total = sum(len(arm["seeds"]) for arm in results["arms"])
    return _check_finished(out, results["missing_runs"], total, launcher == "slurm" and not wait)


def status(sweep: Positional[Path], json: bool = False) -> None:
    """Show which runs of a sweep or a study are done, running, failed or pending.

    Args:
        sweep: The folder of the sweep or the study.
        json: Print a JSON list of all the runs.
    """
    from magellax.experiments.sweep.display import status_lines
    from magellax.experiments.sweep.status import sweep_runs

    runs = sweep_runs(sweep)
    if json:
        plain = [
            vars(run)
            | {
                "variant": run.label,
                "folder": str(run.folder),
                "episodes": run.episodes,
                "env_steps": run.latest("env_steps"),
            }
            for run in runs
        ]
        print(json_module.dumps(plain, indent=2))
    else:
        print(*status_lines(runs), sep="\n")


def report(
    run: Positional[Path],
    baseline: str | None = None,
    others: Positional[tuple[Path, ...]] = (),
    out: Path | None = None,
    figures: Path | None = None,
    against: Literal["episodes", "steps", "tokens", "flops", "seconds"] | None = None,
    success: tuple[float, ...] = (),
) -> None:
    """Rebuild the report of a run, a sweep or a study, or compare several runs and sweeps.

    Args:
        run: The folder of the run, the sweep or the study.
        baseline: The label of the variant that the others are compared with. None is the first.
        others: More runs and sweeps, to compare on one page. Each folder may then be given as LABEL=PATH.
        out: The page to write. None is report.html in the folder, which also gets its results file.
        figures: A folder for each chart as PDF, SVG and CSV, and each table as LaTeX and CSV.
        against: The x axis of the curves. None is each run's own clock.
        success: Where models differ in size, the levels at which FLOPs are fitted. With none, every tenth.
    """
    from magellax.experiments.report import write_report

    print(write_report(run, baseline, others=others, out=out, figures=figures, against=against, success=success))


def bench(name: Positional[str | None] = None, json: bool = False) -> None:
    """Measure speed against peers.

    Args:
        name: One benchmark, such as env.little-zoo, or the group accelerator. None runs them all.
        json: Print a JSON list, and nothing else, on standard output.
    """
    from magellax.experiments.bench.runner import run_benchmarks

    run_benchmarks(name, json)


def _check_finished(out: Path, missing: int, total: int, queued: bool) -> None:
    """Fail if a sweep or a study lacks runs, unless its jobs were left in Slurm's queue."""
    if missing and queued:
        print(f"jobs are in Slurm's queue; `magellax status {out}` follows them. Repeat this command when they end")
    elif missing:
        raise OSError(f"{missing:,} of {total:,} runs did not finish; `magellax status {out}` says why")


def open_run(folder: Path, model: str | None, checkpoint: Checkpoint) -> "Run":
    if model is not None:
        local_path(model)
    RunFolder(folder).read_record()  # a wrong path need not wait for JAX

    from magellax.experiments.run.stored import load_run

    return load_run(folder, model, checkpoint)


def _split_preset(arguments: list[str]) -> tuple[str | None, list[str]]:
    """Separate the preset from the flags. It may stand anywhere, except as a flag's value."""
    if arguments and not arguments[0].startswith("-") and arguments[0] not in PRESETS:
        raise ValueError(f"unknown preset {arguments[0]!r}; {suggest(arguments[0], PRESETS)}")
    for place, (before, word) in enumerate(zip(["", *arguments], arguments, strict=False)):
        if word in PRESETS and ("=" in before or not before.startswith("--") or before in _SWITCHES):
            return word, arguments[:place] + arguments[place + 1 :]
    return None, arguments
