"""Runs a study on made-up training, and reads its results."""

from magellax.experiments import run_study
from magellax.experiments.studies import launch, scaling
from tests.experiments import made_up


def made_up_trainer(monkeypatch):
    monkeypatch.setattr(launch, "run_plan", trainer := made_up.Trainer())
    monkeypatch.setattr(scaling, "_modelled_ms", lambda settings: None)  # it compiles for minutes
    monkeypatch.setattr(launch, "_draw_figures", lambda *_: None)  # it takes a second
    return trainer


def study(name, folder, **options):
    return run_study(name, folder / name, store=folder / "store", quiet=True, **options)


def rows(results, title):
    table = next(table for table in results["tables"] if table["title"].startswith(title))
    return {row[0]: dict(zip(table["header"], row, strict=True)) for row in table["rows"]}


def verdicts(results):
    return [claim["verdict"] for claim in results["claims"]]
