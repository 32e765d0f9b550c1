"""A self-regulated run's audit log, in plain sentences and a few charts."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from magellax.experiments.pages.parts import PALETTE, Chart, Legend, Part, Row, Section, Series, Table

Entry = Mapping[str, Any]

_STRATEGIES = {
    "explore": "explore",
    "progress": "follow progress",
    "follow_up": "follow up surprises",
    "review": "review old skills",
}
_FACTORS = {"learning_rate": "learning rate", "rehearsal_share": "rehearsal share"}


def regulation(entries: Sequence[Entry]) -> list[Section]:
    reflections = [entry for entry in entries if entry["kind"] == "reflection"]
    items, before = [], None
    for entry in entries:
        style = ' class="alarm"' if entry.get("alarms") else ""
        items.append(f"<li{style}><b>{entry['episodes']:,}</b>{escape(' '.join(sentences(entry, before)))}</li>")
        before = entry if entry["kind"] == "reflection" else before
    about = "Each line is a reflection, at so many episodes. audit.jsonl has all the numbers behind it."
    timeline = f'<ol class="timeline">{"".join(items)}</ol>'
    if not reflections:
        return [Section("Decisions", about, [timeline])]
    return [Section("Decisions", about, [*_charts(reflections), timeline]), _skills(reflections[-1])]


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
    if has:
        changed = [
            f"{factor:.2f} times the {_FACTORS[name]}"
            for name, factor in entry["factors"].items()
            if round(factor, 2) != 1
        ]
        said.append(
            f"After progress of {entry['measured']['progress']:+.3f}, it {_plan(entry, before)}"
            + (f", at {' and '.join(changed)}." if changed else ".")
        )
    else:
        default = " or, with no syllabus, the default one" * (entry.get("planner") == "side-by-side")
        said.append(f"Apart from any probes, practice follows the person's curriculum{default}.")
    if proposed := entry["proposed"]:
        said.append(f'It added {len(proposed)} goal{"s" * (len(proposed) > 1)}, such as "{proposed[0]}".')
    return said + [f"The run stopped at the {entry['stopped']} alarm, as it was told to."] * bool(entry["stopped"])


def _plan(entry: Entry, before: Entry | None) -> str:
    if entry.get("planner") == "side-by-side":
        return "gave " + ", ".join(f"{entry['shares'][name]:.0%} to {words}" for name, words in _STRATEGIES.items())
    worth, strategy = entry["worth"]["strategy"], entry["strategy"]
    kept = "went on" if before and before["autonomy"] and before["strategy"] == strategy else "chose"
    return f"{kept} to {_STRATEGIES[strategy]} (worth {worth[strategy]:+.3f}; the best is {max(worth.values()):+.3f})"


def alarm_words(name: str, entry: Entry) -> str:
    now, barred = entry["measured"], "Its bounds rule out the usual response."
    # 0.1.0 logged no such list, but it adopted a response unless that was barred, and review came before explore.
    ruled_out = entry.get("barred", {"review": [], "explore": ["review"]}.get(entry["strategy"], _STRATEGIES))
    return {
        "miscalibration": f"Alarm, miscalibration: its predictions were off by {now['calibration_error']:.0%}. "
        f"Its trust in the estimator is now {entry['trust']:.0%}.",
        "stagnation": f"Alarm, stagnation: no progress in {now['stalled']} reflections, with {now['unmastered']:.0%} "
        "of the goals that it has reached still unmastered. It forgot what each strategy was worth."
        + f" {barred}"
        * ("explore" in ruled_out),
        "forgetting": f"Alarm, forgetting: it reached {now['retest_success']:.0%} of {now['retests']:.0f} goals that "
        "it had mastered." + f" {barred}" * ("review" in ruled_out),
        "proxy": f"Alarm, proxy: the training return rose by {now['return_rise']:.2f}, and success on fresh probes by "
        f"{now['probe_rise']:.2f}. From here on it learns from success alone.",
        "change": "Alarm, change: it has been failing at goals that it was sure of, so the world may have changed. "
        "It forgot what each strategy was worth, and will give up goals that it can no longer solve.",
    }[name]


def _words(value: Any) -> str:
    return (", ".join(f'"{item}"' for item in value) or "nothing") if isinstance(value, list) else f"{value:g}"


def _charts(reflections: Sequence[Entry]) -> list[Part]:
    def series(values: Mapping[str, list[float]], first_color: int = 0) -> list[Series]:
        episodes = [entry["episodes"] for entry in reflections]
        return [
            Series(name, color, list(zip(episodes, points, strict=True)))
            for (name, points), color in zip(values.items(), PALETTE[first_color:], strict=False)
        ]

    control = {name: [entry[name] for entry in reflections] for name in ("autonomy", "trust")}
    control["calibration error"] = [entry["measured"]["calibration_error"] for entry in reflections]
    shares = {
        words: [one["shares"][name] * one["autonomy"] for one in reflections] for name, words in _STRATEGIES.items()
    }
    goals = series({"goals": [entry["goals"] for entry in reflections]}, 7)
    x = reflections[0]["episodes"], reflections[-1]["episodes"]
    # A plan holds from its reflection to the next, and a stack draws each value up to its point.
    plans = [
        one._replace(points=[(x, y) for (x, _), (_, y) in zip(one.points[1:], one.points, strict=False)])
        for one in series(shares, 3)
    ]
    figures = [
        Chart("Control", series(control), "share", x=x, y=(0, 1)),
        Chart("Strategies", plans, "share of draws", note="the rest is not its choice", kind="stack", x=x, y=(0, 1)),
        Chart("Goals in its set", goals, "goals", x=x),
    ]
    return [Legend([*series(control), *plans, *goals]), Row(figures)]


def _skills(last: Entry) -> Section:
    rows = (
        [
            f"{skill['competence']:.2f} ± {skill['uncertainty']:.2f}",
            f"{skill['trend']:+.2f}",
            f"{skill['goals']:,}",
            " · ".join(skill["examples"]),
        ]
        for skill in sorted(last["skills"], key=lambda skill: -skill["competence"])
    )
    about = f"Clusters of the goals that it scored at {last['episodes']:,} episodes, found with no labels."
    return Section("Skills", about, [Table(["competence", "trend", "goals", "examples"], list(rows))])


def idle_descriptions(matches: dict[str, dict[str, int]]) -> list[str]:
    """A sentence for each description that fits no goal. It is no error, as goals may be proposed or change later."""
    effects = {"forbid": "so it forbids nothing yet", "syllabus": "so its stage draws uniformly"}
    return [
        f'"{description}" in curriculum.{bound} fits no {"permitted " * (bound == "syllabus")}goal, {effects[bound]}.'
        for bound, counts in matches.items()
        for description, count in counts.items()
        if not count
    ]
