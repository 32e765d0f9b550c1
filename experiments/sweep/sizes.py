"""A sweep or a comparison over the sizes of its models. Variants that differ in nothing else make one family."""

from collections.abc import Iterator, Sequence

from magellax.experiments.pages.parts import Section
from magellax.experiments.pages.scaling import Curve, Size, scaling_sections
from magellax.experiments.presets import EXECUTION
from magellax.experiments.statistics import mean_success
from magellax.experiments.storage.budget import CLOCKS
from magellax.experiments.storage.folder import FIRST_EVALUATION, SUMMARY, RunFolder
from magellax.experiments.storage.metrics import Line
from magellax.experiments.sweep.variants import VariantRuns, within

_SIZING = ("model", "backbone.width", "backbone.layers")
_FOLLOWING = (*CLOCKS, "evaluation.every", *EXECUTION)  # a size may have a budget of its own
_MAX_FAMILIES = 12


def over_sizes(variants: Sequence[VariantRuns], varied: Sequence[str], levels: Sequence[float]) -> Iterator[Section]:
    others = [name for name in varied if name not in (*_SIZING, *_FOLLOWING)]
    families: dict[str, list[Size]] = {}
    for one in variants if set(varied) & set(_SIZING) else ():
        if size := _size(one):
            families.setdefault(", ".join(f"{name}={one.variant.value(name)}" for name in others), []).append(size)
    several = {name: sizes for name, sizes in families.items() if len({size.parameters for size in sizes}) > 1}
    if levels and not several:
        raise ValueError("no finished variants differ in their model's size alone; leave --success out")
    for name in list(several)[:_MAX_FAMILIES]:
        yield from scaling_sections(within("Scaling", name), several[name], levels)


def scaling_curve(folder: RunFolder, lines: Sequence[Line]) -> Curve | None:
    """None for a run that logged no FLOPs. A branch's curve begins at its first line."""
    first = folder.read_json(FIRST_EVALUATION) or {}
    known = [line for line in ({"flops": 0} | first if first.get("episodes") == 0 else {}, *lines) if "flops" in line]
    return Curve([line["flops"] for line in known], list(map(mean_success, known))) if "flops" in lines[0] else None


def parameters_of(folder: RunFolder) -> int:
    summary = folder.read_json(SUMMARY) or {}
    return summary.get("trained_parameters", 0) + summary.get("frozen_parameters", 0)


def _size(one: VariantRuns) -> Size | None:
    folders = {run.seed: RunFolder(run.folder) for run in one.runs if run.seed in one.done}
    curves = {seed: curve for seed in folders if (curve := scaling_curve(folders[seed], one.lines[seed]))}
    return Size(one.label, parameters_of(folders[min(curves)]), curves) if curves else None
