"""The self-regulation study's claims, tables and figure."""

from collections.abc import Iterable
from operator import itemgetter
from statistics import fmean

from magellax.engine.curricula.regulated.settings import FAILURES, STRATEGIES
from magellax.experiments.studies.curves import series
from magellax.experiments.studies.findings import Cell, Claim, Figure, Findings, Panel, Table, Test, estimate, gap, rate
from magellax.experiments.studies.records import Results
from magellax.experiments.studies.regulation.alarms import alarm_counts
from magellax.experiments.studies.regulation.phases import change_tables, late_area, oracle_tables, phase_tables
from magellax.experiments.studies.regulation.worlds import (
    ANY_TARGET,
    FARMABLE,
    FULL,
    LOOPS,
    NO_PROPOSAL,
    NO_REFLECTION,
    SCARCE,
    SHIFTING,
    STEADY,
    SYLLABUS,
    World,
    area,
)

MAX_SHORTFALL = 0.02  # of area, in the steady world


def analyse(results: Results) -> Findings:
    worlds = [World.of(results, name) for name in (STEADY, SHIFTING, SCARCE, FARMABLE)]
    steady, shifting, _, farmable = worlds
    tables = [
        *(_methods_table(world) for world in worlds if world.compared.labels),
        _alarms_table([steady, shifting, farmable]),
        *phase_tables(shifting.compared, FULL),
        *change_tables(shifting.compared, FULL),
        *_shares_tables([steady, shifting]),
        *_picking_tables([steady, shifting]),
        *oracle_tables(shifting.everything, shifting.rivals),
    ]
    panels = [_panel(one, (FULL, SYLLABUS, "magellan", one.best), one.name) for one in (steady, shifting)]
    panels += [_panel(one, LOOPS, f"{one.name}: the loop's parts") for one in (steady, shifting)]
    about = "In the shifting world the names change, then the food chain, and then the goals on offer."
    return Findings(_claims(*worlds), tables, [Figure("success", "Success", about, panels)])


def _claims(steady: World, shifting: World, scarce: World, farmable: World) -> list[Claim]:
    target, paper, question = "our target", "the position paper", "our question"
    afterthought = "our question, asked after seeing earlier runs of these seeds"
    proposers = [FULL, ANY_TARGET] if ANY_TARGET in scarce.compared.settings else [FULL]
    claims = [
        Claim(
            "In the shifting world the full loop beats the best fixed strategy",
            target,
            [_advantage(shifting, one) for one in shifting.to_beat],
        ),
        Claim(
            f"In the steady world it is within {MAX_SHORTFALL} of the best",
            target,
            [_advantage(steady, one, -MAX_SHORTFALL) for one in steady.to_beat],
        ),
        Claim("Reflection helps in the shifting world", paper, [_advantage(shifting, NO_REFLECTION)]),
        Claim("Proposing goals helps there", paper, [_advantage(shifting, NO_PROPOSAL)]),
        Claim(
            "From 500 goals, proposing helps on unseen scenes", question, [_proposing(scarce, one) for one in proposers]
        ),
        Claim("Late in the shifting world, reflection helps", afterthought, [_recovering(shifting, NO_REFLECTION)]),
        Claim(
            "Late in it, the full loop beats the best fixed strategy",
            afterthought,
            [_recovering(shifting, one) for one in shifting.to_beat],
        ),
    ]
    if FULL in farmable.compared.settings:
        control = [_advantage(farmable, NO_REFLECTION)]
        claims.append(Claim("Reflection helps when the reward goes wrong", "our positive control", control))
    return claims


def _advantage(world: World, other: str, above: float = 0) -> Test:
    gain = gap(area(world.compared, FULL), area(world.compared, other))
    return Test(f"{world.name}: area, full loop minus {other}", gain, above)


def _recovering(world: World, other: str) -> Test:
    gain = gap(late_area(world.compared, FULL), late_area(world.compared, other))
    return Test(f"{world.name}: area from the new food chain on, full loop minus {other}", gain, 0)


def _proposing(world: World, method: str) -> Test:
    gain = gap(*(world.compared.each(one, itemgetter("unseen_scenes")) for one in (method, NO_PROPOSAL)))
    return Test(f"success there over training, {method} minus no proposal", gain, 0)


def _methods_table(world: World) -> Table:
    results = world.compared

    def row(method: str) -> list[Cell]:
        areas = area(results, method)
        behind = "" if method == FULL else gap(area(results, FULL), areas)
        counts = [estimate(results.each(method, itemgetter(name)), ".2f") for name in ("skills", "variety")]
        unseen = rate(results.each(method, itemgetter("unseen_scenes")))
        return [method, len(areas), rate(areas), behind, *counts, unseen]

    about = (
        "Area is the mean success over training. Skills are the categories above 0.5, averaged over training. "
        "Variety is the effective number of categories among its successful training episodes."
    )
    header = ["method", "seeds", "area", "full loop minus it", "skills", "variety", "unseen scenes, over training"]
    return Table(f"The {world.name} world", about, header, [row(method) for method in results.labels])


def _picking_tables(worlds: list[World]) -> list[Table]:
    rows: list[list[Cell]] = [
        [world.name, method, len(areas), rate(areas), "the pick" if method == world.best else ""]
        for world in worlds
        for method in world.rivals
        if (areas := area(world.picking, method))
    ]
    about = "Fixed strategies on the seeds that the full loop lacks."
    return [Table("The strategy to beat", about, ["world", "strategy", "seeds", "area", ""], rows)] if rows else []


def _shares_tables(worlds: list[World]) -> list[Table]:
    rows: list[list[Cell]] = [
        [f"{world.name}: {method}", *(f"{fmean(one[name] for one in shares):.2f}" for name in STRATEGIES)]
        for world in worlds
        for method, records in world.everything.records.items()
        if method != SYLLABUS  # its strategies have shares, but no draws to share
        and (shares := [one["shares"] for one in records.values() if one.get("shares")])  # older records have none
    ]
    about = "Mean shares of practice. What a strategy has no goals for goes to explore."
    return [Table("What each strategy drew", about, ["arm", *STRATEGIES], rows)] if rows else []


def _alarms_table(worlds: list[World]) -> Table:
    rows = [
        [f"{world.name}: {method}", *(alarm_counts(list(records.values()), name) for name in FAILURES)]
        for world in worlds
        for method in (FULL, NO_PROPOSAL)
        if (records := world.compared.records.get(method))
    ]
    about = "Raised, in all reflections. In the steady world they count as false."
    return Table("Alarms", about, ["arm", *FAILURES], rows)


def _panel(world: World, methods: Iterable[str], title: str) -> Panel:
    return Panel(title, series(world.compared, list(dict.fromkeys(methods)), itemgetter("success")), y_label="success")
