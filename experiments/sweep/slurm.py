"""Sweeps on Slurm, through submitit. A job reads its tasks from a file, and writes only to the run folders."""

import itertools
import os
import re
import secrets
import shutil
import signal
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from magellax.experiments.formatting import counted
from magellax.experiments.run.display import plain_console
from magellax.experiments.run.signals import Interrupted, deferred_signals
from magellax.experiments.sweep.description import SlurmSettings, check_script_text
from magellax.experiments.sweep.folder import SLURM, SweepFolder, Task, is_done
from magellax.experiments.sweep.layout import lay_out
from magellax.experiments.sweep.local import preflight_in_subprocess, train_tasks
from magellax.experiments.sweep.status import JOB_NAME, ask_slurm

# `clean_env` also hides these variables, which say how to reach the cluster and give sbatch its defaults.
_USER_SETTINGS = r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT)|SBATCH_.*"


def check_slurm(out: Path) -> None:
    """Check that jobs can be submitted for `out`, before anything is written."""
    check_script_text("the path of --out", str(out.absolute()))
    if "%" in str(out.absolute()):
        raise ValueError(f"Slurm reads % in a path as a pattern; give an --out without one, not {out.absolute()}")
    try:
        import submitit  # noqa: F401
    except ImportError as error:
        raise ValueError("the Slurm launcher needs submitit; install magellax with the extra slurm") from error
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise ValueError(
            "Slurm's commands are not on PATH; run this on a cluster's login node, or use --launcher local"
        )


def split_jobs(tasks: Sequence[Task], runs_per_job: int) -> list[list[Task]]:
    """Split the tasks into jobs. Runs that share a program stay together, as each job compiles for itself."""
    ordered = sorted(tasks, key=lambda task: task.group)
    return [ordered[first : first + runs_per_job] for first in range(0, len(ordered), runs_per_job)]


def submit(
    folder: SweepFolder,
    tasks: Sequence[Task],
    settings: SlurmSettings,
    options: dict[str, int | None],
    note: Callable[[str], None],
) -> None:
    """Queue the tasks in job arrays. `options` are the workers and the batch of each job."""
    import submitit

    gpus = any(
        name.startswith("gpus") or (name == "gres" and "gpu" in str(value)) for name, value in settings.options.items()
    )
    if settings.gpus or gpus:  # a job that finds no GPU must not train on its CPU
        tasks = [
            task._replace(settings=task.settings | {"platform": "gpu"}) if task.settings["platform"] == "auto" else task
            for task in tasks
        ]
    executor = submitit.SlurmExecutor(folder.path / SLURM, max_num_timeout=settings.requeues)
    executor.update_parameters(**_parameters(settings))
    limit = re.search(r"MaxArraySize\s*=\s*(\d+)", ask_slurm("scontrol", "show", "config") or "")
    size = max(1, min(settings.array_size, int(limit[1]))) if limit else settings.array_size
    jobs, launch = iter(enumerate(split_jobs(tasks, settings.runs_per_job))), secrets.token_hex(4)
    user_settings = {name: value for name, value in os.environ.items() if re.fullmatch(_USER_SETTINGS, name)}

    with deferred_signals() as stop_signal:  # a job must never be queued without being recorded
        while array := dict(itertools.islice(jobs, size)):
            names = [f"{SLURM}/{launch}-{number}.json" for number in array]
            for name, members in zip(names, array.values(), strict=True):
                folder.write_versioned(name, {"tasks": members, **options})
            try:
                with submitit.helpers.clean_env():  # or jobs submitted from a job would inherit its allocation
                    os.environ.update(user_settings)
                    queued = executor.map_array(Job(), [str(folder.path.absolute())] * len(names), names)
            except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
                refusal = str(error).strip().replace("\n", "; ")
                raise ValueError(f"Slurm refused a job ({refusal}); correct [slurm], and repeat the command") from error
            members_of = zip(queued, array.values(), strict=True)
            folder.record_jobs({task.name: job.job_id for job, members in members_of for task in members})
            note(f"submitted {counted(len(queued), 'job')} as {queued[0].job_id.partition('_')[0]}")
            if (number := stop_signal()) is not None:
                raise Interrupted(number)


class Job:
    """The callable that submitit runs on a node, and again after a requeue."""

    def __call__(self, sweep: str, name: str) -> None:
        folder = SweepFolder(Path(sweep))
        request, failed = folder.read_versioned(name), folder.failures()
        given = list(map(Task._make, request["tasks"]))
        left = [task for task in given if not is_done(Path(task.folder), task.settings.get) and task.name not in failed]
        if not left:
            return
        others = Counter(task.group for task in given) - Counter(task.group for task in left)
        tasks = [task._replace(peers=others[task.group]) for task in left]
        try:
            _train(folder, tasks, request)
        except Interrupted as stop:
            # SIGTERM comes from scancel too. Only a preemption's notice leaves the job running.
            state = ask_slurm("squeue", "--noheader", f"--jobs={_own_id()}", "--format=%T") or ""
            _note(str(stop))
            if stop.signal == signal.SIGUSR2 or state.strip() == "RUNNING":
                signal.raise_signal(signal.SIGUSR2)  # all is saved, and submitit's handler requeues the job

    def checkpoint(self, *arguments: str) -> Any:
        """submitit's hook for requeuing. It repeats the same call."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, *arguments)


def _train(folder: SweepFolder, tasks: Sequence[Task], request: dict[str, Any]) -> None:
    with deferred_signals() as stop_signal:
        try:
            preflight = preflight_in_subprocess(tasks, workers=request["workers"])
            layout = lay_out(preflight, tasks, request["workers"], request["batch"])
        except (ValueError, OSError) as error:
            if stop_signal() is None:
                for task in tasks:
                    folder.record_failure(task.name, str(error))
                raise
        if (number := stop_signal()) is not None:
            raise Interrupted(number)
        train_tasks(folder, tasks, preflight.machine, layout, _note)


def _note(message: str) -> None:
    plain_console().print(message, soft_wrap=True)


def _own_id() -> str:
    """This job's id as ARRAY_TASK. The last task's SLURM_JOB_ID would name the whole array."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _parameters(settings: SlurmSettings) -> dict[str, Any]:
    parameters = {
        "job_name": JOB_NAME,
        "partition": settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "constraint": settings.constraint,
        "time": settings.minutes,
        "ntasks_per_node": 1,
        "cpus_per_task": settings.cpus,
        "gpus_per_node": settings.gpus or None,
        "mem": None if settings.memory_gb is None else f"{settings.memory_gb}G",
        "array_parallelism": settings.parallel,
        "signal_delay_s": settings.signal_seconds,
        "setup": list(settings.setup),
        "stderr_to_stdout": True,
        "srun_args": [f"--cpus-per-task={settings.cpus}"],  # some versions of srun do not inherit it
        "additional_parameters": {"requeue": True, **settings.options},
    }
    return {name: value for name, value in parameters.items() if value is not None}
