"""The environment of a run on Python games, and the copy of their first observations that the run keeps."""

from pathlib import Path
from typing import Any

from magellax.engine import Engine
from magellax.envs import Environment
from magellax.envs.gym_games import GymGames
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import environment
from magellax.experiments.run.hooks import RunHook
from magellax.experiments.run.writer import Writer
from magellax.experiments.scenarios import parts_of
from magellax.experiments.storage.folder import RunFolder

OPENINGS, FORMAT = "openings.json", 1


class OpeningsHook(RunHook):
    """Keeps the goals' prompts and the limit of turns, which size the run and may be others when it resumes."""

    def __init__(
        self, engine: Engine, folder: RunFolder | None, notes: dict[str, Any], writer: Writer | None = None
    ) -> None:
        super().__init__(engine, folder, notes, writer)
        if folder is not None and isinstance(engine.env, GymGames) and not folder.has(OPENINGS):
            copy = {"format": FORMAT, "turns": engine.env.max_steps, "openings": engine.env.openings}
            folder.write_json(OPENINGS, copy, indent=0)


def game_environment(config: RunConfig, folder: Path | None) -> Environment:
    """A resumed run reads the copy in `folder`, and a branch its parent's."""
    for home in (Path(home) for home in (folder, config.branch_from) if home and Path(home, OPENINGS).exists()):
        copy = RunFolder(home).read_json(OPENINGS)
        if not (isinstance(copy, dict) and copy.get("format") == FORMAT and isinstance(copy.get("openings"), list)):
            raise ValueError(f"{home / OPENINGS} is not a copy of observations in format {FORMAT}; restore it")
        return GymGames.make(parts_of(config.env), copy["openings"], copy.get("turns"))
    return environment(config.env)
