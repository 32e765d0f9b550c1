"""What `score` found, as a table for the terminal."""

import math
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table

from magellax.experiments.formatting import counted


def scores_table(found: Mapping[str, Any]) -> Table:
    """A row for each measure, and then pass@1 in each group."""
    caption = (
        f"{counted(found['goals'], 'goal')}, {counted(found['samples'], 'sample')} of each; 95% intervals over goals"
    )
    table = Table("", box=box.SIMPLE_HEAD, caption=caption)
    for title in ("score", *(("at its start", "gain") if "start" in found else ())):
        table.add_column(title, justify="right")

    def cell(part: Mapping[str, Any], name: str, style: str = ".3f") -> str:
        bounds = (
            " [{:{style}}, {:{style}}]".format(*part["intervals"][name], style=style) if part["intervals"][name] else ""
        )
        return "-" if part[name] is None else f"{part[name]:{style}}{bounds}"

    def add(label: str, own: Mapping[str, Any], name: str) -> None:
        compared = (cell(own["start"], name), cell(own["gain"], name, "+.3f")) if "start" in own else ()
        table.add_row(label, cell(own, name), *compared)

    for name in found["intervals"]:
        if name != "reward" or not math.isclose(found["reward"], found["pass@1"]):
            add(name.replace("_", " "), found, name)
    table.add_section()
    for group, own in found["groups"].items() if len(found["groups"]) > 1 else ():
        add(f"pass@1 in {group} ({counted(own['goals'], 'goal')})", own, "pass@1")
    return table
