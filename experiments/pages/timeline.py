"""A self-regulated run's audit log, in plain sentences and a few charts."""

from collections.abc import Mapping, Sequence
from typing import Any

from magellax.experiments.pages.parts import Cell, Chart, Row, Section, Series, Table, points, section
from magellax.experiments.statistics import Estimate

Entry = Mapping[str, Any]


def regulation(entries: Sequence[Entry]) -> list[Section]:
    """The sections on an audit log. An empty one has none."""
    rows: list[list[Cell]] = []
    reflections: list[Entry] = []
    for entry in entries:
        said = " ".join(sentences(entry, reflections[-1] if reflections else None))
        rows.append([entry["episodes"], ", ".join(entry.get("alarms", ())), said])
        reflections += [entry] * (entry["kind"] == "reflection")
    about = "Each line is a reflection or a change of bounds. audit.jsonl has all the numbers behind it."
    timeline = Table(["episodes", "alarms", "what it found and did"], rows)
    if not reflections:
        return [Section("Decisions", about, [timeline])] if rows else []
    return [Section("Decisions", about, [_charts(reflections), timeline]), _skills(reflections[-1])]


def sentences(entry: Entry, before: Entry | None) -> list[str]:
    """Describe an entry in sentences. `before` is the previous reflection, if there is one."""
    if entry["kind"] == "bounds":
        given = [
            f"{name} {_words(value)}" for name, value in entry["bounds"].items() if value != [] or not entry["first"]
        ]
        said = [f"The bounds {'are' if entry['first'] else 'were changed to'}: {'; '.join(given)}."]
        said += [
            f'"{one}" forbids {count:,} of its goals.' for one, count in entry["matches"]["forbid"].items() if count
        ]
        said += idle_descriptions(entry["matches"])
        cannot = "It proposes no goals, which takes a listed goal set, room in it, and the environment's mutate hook."
        return said + [cannot] * (entry["first"] and not entry["can_propose"])

    said = [alarm_words(name, entry) for name in entry["alarms"]]
    said += [
        f"The {name} alarm has cleared." for name in (before or {}).get("failing", ()) if name not in entry["failing"]
    ]
    had, has, error = before["autonomy"] if before else 0, entry["autonomy"], entry["measured"]["calibration_error"]
    if has != had:
        verb = "rose" if has > had else "fell"
        said.append(
            f"Its share of control {verb} from {had:.0%} to {has:.0%}, with a calibration error of {error:.0%}."
        )
    said.append(_plan(entry))
    if proposed := entry["proposed"]:
        said.append(f'It added {len(proposed)} goal{"s" * (len(proposed) > 1)}, such as "{proposed[0]}".')
    return said + [f"The run stopped at the {entry['stopped']} alarm, as it was told to."] * bool(entry["stopped"])


def _plan(entry: Entry) -> str:
    shares = ", ".join(f"{share:.0%} {_spaced(name)}" for name, share in entry["shares"].items() if round(share, 2))
    changed = [f"{x:.2f} times the {_spaced(name)}" for name, x in entry["factors"].items() if round(x, 2) != 1]
    factors = f", at {' and '.join(changed)}" if changed else ""
    return f"After progress of {entry['measured']['progress']:+.3f}, its strategies were {shares}{factors}."


def _spaced(name: str) -> str:
    return name.replace("_", " ")


def alarm_words(name: str, entry: Entry) -> str:
    now, barred = entry["measured"], dict.fromkeys(entry["barred"], " Its bounds rule out the usual response.")
    return {
        "miscalibration": f"Alarm, miscalibration: its predictions were off by {now['calibration_error']:.0%}.",
        "stagnation": f"Alarm, stagnation: no progress in {now['stalled']} reflections, with {now['unmastered']:.0%} "
        f"of the goals within its reach still unmastered.{barred.get('explore', '')}",
        "forgetting": f"Alarm, forgetting: it reached {now['retest_success']:.0%} of {now['retests']:.0f} goals that "
        f"it had mastered.{barred.get('review', '')}",
        "proxy": f"Alarm, proxy: the training return rose by {now['return_rise']:.2f}, and success on fresh probes by "
        f"{now['probe_rise']:.2f}. From here on it learns from success alone.",
        "change": "Alarm, change: it fails at goals that it was sure of, or their words are new, so the world may have "
        f"changed, or its policy got worse.{barred.get('explore', '')}",
    }[name]


def _words(value: Any) -> str:
    return (", ".join(f'"{item}"' for item in value) or "nothing") if isinstance(value, list) else f"{value:g}"


def _charts(reflections: Sequence[Entry]) -> Row:
    at = [entry["episodes"] for entry in reflections]
    control = Series("autonomy", points(at, [entry["autonomy"] for entry in reflections]))
    errors = [entry["measured"]["calibration_error"] for entry in reflections]
    # A plan holds from its reflection to the next, and a stack draws each value up to its point.
    plans = [
        Series(_spaced(name), points(at[1:], [entry["shares"].get(name, 0) for entry in reflections[:-1]]))
        for name in dict.fromkeys(name for entry in reflections for name in entry["shares"])
    ]
    goals, x = Series("Goals in its set", points(at, [entry["goals"] for entry in reflections])), (at[0], at[-1])
    charts = [
        Chart("Control", [control, Series("calibration error", points(at, errors))], "share", x=x, y=(0, 1)),
        Chart("Strategies", plans, "weight", kind="stack", x=x, y=(0, 1)),
        Chart(goals.name, [goals], "goals", x=x),
    ]
    return Row(charts)


def _skills(last: Entry) -> Section:
    def row(skill: Entry) -> dict[str, Cell]:
        styles = {"competence": ".2f", "uncertainty": ".2f", "trend": "+.2f", "goals": ",.0f"}
        numbers = {name: Estimate(skill[name], style=style) for name, style in styles.items()}
        return {**numbers, "examples": " · ".join(skill["examples"])}

    about = f"Clusters of the goals that it scored at {last['episodes']:,} episodes, found with no labels."
    return section("Skills", about, map(row, sorted(last["skills"], key=lambda skill: -skill["competence"])))


def idle_descriptions(matches: dict[str, dict[str, int]]) -> list[str]:
    """A sentence for each description that fits no goal. It is no error, as goals may be proposed or change later."""
    effects = {"forbid": "so it forbids nothing yet", "syllabus": "so its stage draws uniformly"}
    return [
        f'"{description}" in curriculum.{bound} fits no {"permitted " * (bound == "syllabus")}goal, {effects[bound]}.'
        for bound, counts in matches.items()
        for description, count in counts.items()
        if not count
    ]
