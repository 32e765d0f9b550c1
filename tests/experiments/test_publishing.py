"""Comparisons, and the files for a paper."""

import csv
import html
import re
import shutil
import subprocess
import xml.etree.ElementTree as ET
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.experiments import make_config, make_sweep
from magellax.experiments.cli import main
from magellax.experiments.pages import charts
from magellax.experiments.pages.latex import as_latex, escaped
from magellax.experiments.pages.parts import Chart, Page, Point, Row, Section, Series, Table, Tally
from magellax.experiments.pages.publish import publish
from magellax.experiments.statistics import Estimate, median_episodes
from magellax.experiments.storage.folder import METRICS, RunFolder
from magellax.experiments.sweep.folder import SweepFolder
from magellax.experiments.sweep.planning import plan_sweep
from tests.experiments.invented import invent_run, inventing

HOSTILE = '_=cmd <b> $x^2$ \\input{a} & 50% #1 -- "a" ~|'
SHORT = {"episodes": 200, "evaluation.every": 100}


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, changes in {
        "a #1": {},
        "a #2": {"seed": 1},
        "b": {"curriculum": "uniform", "learner.gamma": 0.5},
    }.items():
        invent_run(tmp_path / name, make_config("smoke", SHORT | changes).settings(), lambda episodes: episodes / 400)
    entries = [{"name": HOSTILE, "learner.gamma": 0.25}, {"learner.gamma": 0.75}]
    plan = plan_sweep(make_sweep({"preset": "smoke", "seeds": 2, "base": SHORT, "list": entries}))
    inventing(lambda run, episodes: run.settings["learner.gamma"], [])(
        plan, SweepFolder(tmp_path / "sweep"), None, None
    )
    return tmp_path


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_a_comparison_joins_seeds_lists_what_differs_and_links_its_runs(folders):
    assert main(["report", "a #1", "b", "a #2", "sweep", "--out", "pages/all.html", "--baseline", "b"]) == 0
    page = (folders / "pages" / "all.html").read_text()
    assert "4 variants: 7 done" in page and "<b>" not in page
    assert "<td>a #1 and 1 more seed</td><td>2 of 2</td><td>0.375" in page
    assert "<td>learner.gamma</td><td>0.8</td><td>0.5</td><td>0.25</td><td>0.75</td>" in page
    assert "<td>curriculum.pool_size</td><td>512</td><td>-</td>" in page
    assert "<td>sweep: learner.gamma=0.75</td><td>+0.375</td><td>1 of 1</td>" in page
    links = [folders / "pages" / unquote(path) for path in re.findall('href="([^"]*)"', page)]
    assert len(links) == 7 and all(link.exists() for link in links)
    assert not (folders / "sweep" / "results.csv").exists()


def test_a_branch_is_compared_with_its_parent_over_their_shared_evaluations(folders):
    settings = make_config("smoke", SHORT).settings() | {"branch_from": str(folders / "a #1")}
    invent_run(folders / "branch", settings, lambda episodes: episodes / 400)
    branch = RunFolder(folders / "branch")
    branch.write_record(branch.read_record() | {"parent": {"episodes": 100}})
    branch.write(METRICS, (branch.path / METRICS).read_text().splitlines(keepends=True)[1:])
    assert main(["report", "parent=a #1", "child=branch", "--out", "both.html", "--baseline", "parent"]) == 0
    page = (folders / "both.html").read_text()
    assert "<td>child</td><td>+0.000</td>" in page and "differ in branch_from" in page


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["b"], "name its page"),
        (["b", "--out", "b/config.json"], "ends in .html"),
        (["nowhere", "--out", "x.html"], "nowhere is not a run"),
        (["b", "--out", "x.html", "--baseline", "c"], "no variant 'c'"),
        (["--figures", "b/config.json"], "is a file"),
    ],
)
def test_a_bad_report_is_refused(folders, capsys, flags, words):
    assert main(["report", "sweep", *flags]) == 2
    assert words in capsys.readouterr().err and not (folders / "x.html").exists()


@pytest.mark.slow
def test_a_sweeps_figures_have_its_data_and_its_labels_as_text(folders):
    assert main(["report", "sweep", "--figures", "paper/figures"]) == 0
    out = folders / "paper" / "figures"
    header, *rows = table(out / "success-train-mean-against-wall-time.csv")
    assert header[:3] == ["series", "seconds", "success"]
    assert [row[:3] for row in rows[:3]] == [[HOSTILE, seconds, "0.25"] for seconds in ("0.0", "2.0", "4.0")]
    assert [row[1:3] for row in table(out / "result-against-each-setting-learner-gamma.csv")[1:]] == [
        ["0.75", "0.75"],
        ["0.25", "0.25"],
    ]
    for name in ("where-the-draws-went-b", "calibration-train", "training-actor-loss", "training-learning-rate"):
        drawing = ET.parse(out / f"{name}.svg").getroot()
        assert drawing.get("width") == "234pt"  # 3.25 inches
        assert {HOSTILE, "episodes"} <= {*drawing.itertext()}
        assert b"/Type3" not in (out / f"{name}.pdf").read_bytes()
    assert escaped(HOSTILE) + " & 2 of 2 & 0.250" in (out / "interquartile-means.tex").read_text()
    assert table(out / "paired-by-seed.csv")[1][:5] == ["learner.gamma=0.75", "0.5", "0.5", "0.5", "2"]


def test_every_kind_of_chart_is_drawn_under_a_safe_name_of_its_own(tmp_path):
    one = [Series("a\x00" + "w" * 300, [Point(1, 0, 0, 1), Point(2, 1)])]
    kinds = [{"kind": "stack"}, {"kind": "dots", "rows": ["x" * 99, "y"]}, {"kind": "dots", "log_x": True}]
    publish(
        Page("run", "", "", [Section("../..", "", [Row([Chart("é", one, "y", **kind) for kind in kinds])])]), tmp_path
    )
    assert sorted(path.stem for path in tmp_path.glob("*.svg") if ET.parse(path)) == ["figure", "figure-2", "figure-3"]
    assert [row[1:5] for row in table(tmp_path / "figure-2.csv")[1:]] == [["1", "x" * 99, "0", "1"], ["2", "y", "", ""]]


def test_a_tables_csv_has_its_numbers_unrounded_in_columns_of_their_own(tmp_path):
    rows = [["a", Estimate(1 / 3, 0.25, 0.5, 3), median_episodes([10, 30, None]), Tally(1, 2), 12_345]]
    rows.append(["0.5", Estimate(), "not judged", Tally(0, 2), 0])
    publish(Page("run", "", "", [Section("t", "", [Table(list("vwxyz"), rows)])]), tmp_path)
    assert table(tmp_path / "t.csv") == [
        ["v", "w", "w, low", "w, high", "x", "x, mastered", "x, of", "y", "y, of", "z"],
        ["a", str(1 / 3), "0.25", "0.5", "30.0", "2", "3", "1", "2", "12345"],
        ["0.5", "", "", "", "not judged", "", "", "0", "2", "0"],
    ]
    assert (
        "a & 0.333 [0.250, 0.500] & 30 (2 of 3) & 1 of 2 & 12,345".replace("[", "{[}")
        in (tmp_path / "t.tex").read_text()
    )


@given(st.text())
def test_latex_gets_no_command_or_group_from_a_cell(text):
    ours = r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[\[*`']\}|-\{\}|\{\\ttfamily\\char34\}|\$(\\[A-Za-z]+|-)\$"
    assert not set(re.sub(ours, "", escaped(text))) & set("\\{}$&#^_%~[\n")


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_latex_prints_the_cells_as_they_are(tmp_path):
    cells = ["[1em] a", "*b", "\\input{c} & 5% #6 $7$ -- <8>", "\N{GREEK SMALL LETTER GAMMA}"]
    body = as_latex(Table(["name"], [[cell] for cell in cells]))
    source = f"\\documentclass{{article}}\\usepackage{{booktabs,graphicx}}\\begin{{document}}\n{body}\\end{{document}}"
    (tmp_path / "a.tex").write_text(source)
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, check=True, capture_output=True)
    shown = subprocess.run(["pdftotext", "a.pdf", "-"], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert all(cell in shown for cell in cells)


def test_a_runs_page_has_its_start_losses_and_throughput(folders):
    assert main(["report", "b"]) == 0
    page = html.unescape((folders / "b" / "report.html").read_text())
    assert all(f"<title>{tip}</title>" in page for tip in ("Actor loss: -1.5", "Entropy: 0.5", "Throughput: 200"))
    assert re.search(r'points="54.0,192.0 198.0,146.5 342.0,101.0"><title>a<', page)  # 0, 0.25 and 0.5


def test_logarithmic_ticks_are_round():
    assert list(map(charts.short, charts.ticks(9e-6, 2e-3, log=True))) == ["1e-5", "3e-5", "0.0001", "0.0003", "0.001"]
