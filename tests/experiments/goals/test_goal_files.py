"""The one reader of goals, on files as people save them."""

import codecs
import csv
import gzip
import io
import json
import random
import sys
import time
import tracemalloc
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.envs import LittleZoo
from magellax.experiments.config import RunConfig
from magellax.experiments.goals import Goals, TextSettings, formats, read_goals
from magellax.experiments.goals.maths import reasoning_gym_goals
from magellax.experiments.goals.rows import clean
from magellax.experiments.run import queries

TEXTS = ["Solve 2x = 4, for x", 'Is "91" prime?', "Aire du carré; côté 4", "Two\n\nparagraphs"]
GROUPS = ["Algebra", "Number Theory", "Geometry", "Algebra"]
ROWS = list(zip(TEXTS, GROUPS, strict=True))


def table(rows=ROWS, header=("text", "group"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", **dialect).writerows([header, *rows])
    return buffer.getvalue()


def json_lines(text="text", group="group"):
    return "".join(json.dumps({text: row[0], group: row[1]}) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    """Reads content under a file's name. `read.warnings` has what was reported."""

    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_goals(tmp_path / name, TextSettings(**settings), read.warnings.append)

    read.warnings = []
    return read


SAVED = {
    "clean.csv": table(),
    "bom.csv": codecs.BOM_UTF8 + table().replace("\n", "\r\n").encode(),
    "mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "commas-in-names.csv": table([(*row, 1) for row in ROWS], ("text", "group", "cost (EUR, net)"), delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "CASE.CSV": table(header=(" PROMPT ", "Problem Type"), quoting=csv.QUOTE_ALL),
    "gaps.csv": "\n,,\n" + table([ROWS[0], ("", ""), (), *ROWS[1:]]) + "\n,\n\x1a",
    "pandas.csv": table([(n, group, text, "") for n, (text, group) in enumerate(ROWS)], ("", "group", "text", "")),
    "decomposed.csv": unicodedata.normalize("NFD", table()).replace("Solve ", "Solve\xa0"),
    "doubled.csv": table().replace("\n", "\r\r\n"),
    "unmarked.csv": table().encode("utf-16-le"),
    "wide.csv": table().encode("utf-32"),
    "wide.csv.gz": gzip.compress(table().encode("utf-16")),
    "packed.csv.gz": gzip.compress(table().encode()),
    "clean.jsonl": json_lines(),
    "windows.jsonl": codecs.BOM_UTF8 + json_lines("Text", "CATEGORY").replace("\n", "\r\n\r\n").encode(),
    "nameless": json_lines(),
    "list.json": json.dumps([{"text": text, "group": group} for text, group in ROWS], indent=2),
}
REPORTED = {
    "title.csv": ("My goals,\nExported,2025-01-01\n\n" + table(), "skipped 2 lines above the header in line 4"),
    "named.csv": ("Goals\nsecond try\n" + table(), "skipped 2 lines above"),
    "windows.csv": (table().encode("cp1252"), "Windows-1252: line 4"),
    "dos.csv": (f"{table()}\x1a".encode("cp1252"), "Windows-1252: line 4"),
    "joined.csv": (table(ROWS[:2]) + table(ROWS[2:]), "line 4 repeats the header"),
    "twice.csv": (table([*ROWS, ROWS[1], ROWS[0]]), "line 3, 'Is \"91\" prime?'; each goal is kept once"),
    "spelled.csv": (table([*ROWS[:3], (TEXTS[3], "algebra.")]), "line 5: the group 'algebra.' is taken to be"),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved_a_file_gives_the_same_goals(read, name):
    assert read(name, SAVED[name]) == Goals(TEXTS, GROUPS)
    assert not read.warnings


@pytest.mark.parametrize("name", REPORTED)
def test_whatever_is_skipped_or_assumed_is_reported(read, name):
    content, warning = REPORTED[name]
    assert read(name, content) == Goals(TEXTS, GROUPS)
    assert len(read.warnings) == 1 and warning in read.warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", 'one, two\n\n"three"\nfour\u2028five', ["one, two", '"three"', "four\u2028five"]),
        ("a.txt", "# mine\nGoals\none\nproblem", ["one", "problem"]),
        ("a.txt", "Question, if I may\none", ["Question, if I may", "one"]),
        ("a.csv", 'prompt\nsolve this, problem\n"two\nlines"', ["solve this, problem", "two\nlines"]),
        ("a.csv", "Goals, second try\nid,prompt\n1,one", ["one"]),
        ("a.csv", "Goals\n\nprompt\none", ["one"]),
        ("a.csv", "prompt,kind,source\none,open,web\ntwo,question,family\nthree,open,web", ["one", "two", "three"]),
        ("a.txt", "one\nDefine these: set, group, problem\ntwo", ["one", "Define these: set, group, problem", "two"]),
        ("a.txt", "gcd(4,6)\ngcd(9,6)", ["gcd(4,6)", "gcd(9,6)"]),
        ("a.txt", "Go left, then right\nStop, then go", ["Go left, then right", "Stop, then go"]),
        ("a.txt", "1.\tone\n2.\ttwo", ["1.\tone", "2.\ttwo"]),
        ("a.txt", "goal\nred\tgreen\nblue\tgrey", ["red\tgreen", "blue\tgrey"]),
        ("a.md", "| id | prompt |\n|---|:---|\n| 1 | one |", ["one"]),
        ("a.txt", json.dumps([{"text": "one"}], indent=2), ["one"]),
        ("a.jsonl", '{"prompt": [{"content": "one"}, {"role": "assistant", "content": "1"}]}', ["one"]),
        ("a.json", '// my goals [draft]\n["one",\n"two",]', ["one", "two"]),
        ("a.jsonl", '"one"\n{"prompt": [{"role": "user", "content": "two"}]}\n{"text": 3}', ["one", "two", "3"]),
    ],
)
def test_files_with_no_groups(read, name, content, texts):
    assert read(name, content) == Goals(texts, None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "\nAufgabe;Thema\nx;y", "line 2: no column is named .* 'Aufgabe', 'Thema'.*--text.column"),
        ("a.txt", "Task\tAnswer\nAdd 1 and 2\t3", "line 1: no column is named .* 'Task', 'Answer'.*--text.column"),
        ("a.txt", "Mine\nTask;Answer\none;1\ntwo;2", "line 2: no column is named .* 'Task', 'Answer'"),
        ("a.txt", "one\rt\x01wo", r"not plain text.*line 2 holds '\\x01'"),
        ("a.txt", "one\ntwo\n".encode("utf-16") + b"x", "line 3: the text is not valid UTF-16"),
        ("a.csv", "prompt,question\nx,y", "line 1: both 'prompt' and 'question' could be meant"),
        ("a.csv", 'text,group\n"a\nb",c\nd, e,f', "line 4: 'f' stands beyond the header's 2 columns"),
        ("a.csv", 'text,group\na,b\n"c,d\ne,f', "line 3: a quote is not closed"),
        ("a.csv", "text,group\na,b\n,c", "line 3: the goal's text is empty"),
        ("a.csv", "text,group\na\nb,c", "line 2: 'a' has no group"),
        ("a.csv", "text,group\na,b\na,c", "line 3: 'a' is in the group 'c', but in 'b' at .*line 2"),
        ("a.csv", "one,sum\ntwo,question\nthree,sum", "line 1 looks like a row"),
        ("a.csv", "text,group\n", "has no goals"),
        ("a.txt", "é\n".encode() + b"caf\xe9", "line 2: the text is not valid UTF-8"),
        ("a.txt", "ok\n" + "x" * 20_001, r"line 2 is the first of 1 goal over 20,000 characters \(.* has 20,001"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3: this is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}', "line 2: .* half of a character"),
        ("a.jsonl", '{"text": {"en": "a"}}', "line 1: .* is not text"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: this is not valid JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 1: this is not valid JSON"),
        ("a.csv", gzip.compress(b"text\na", mtime=0), "not plain text"),
        ("a.xlsx", b"PK\3\4\0\0\xff", "not plain text"),
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
        ("a.csv.gz", gzip.compress(b"text\na", mtime=0)[:-4], "damaged gzip"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


def test_settings_choose_columns_groups_and_the_fate_of_long_goals(read):
    content = table(header=("Aufgabe", "Thema"))
    assert read("a.csv", content, column="aufgabe", group_column="Thema") == Goals(TEXTS, GROUPS)
    assert read("a.csv", table(), group_column="") == Goals(TEXTS, None)
    assert read("a.csv", table(), groups=("Geometry",)) == Goals(TEXTS[2:3], ["Geometry"])
    assert read("a.csv", table(), longest=18, overlong="drop").texts == [TEXTS[1], TEXTS[3]]
    assert read("a.csv", table(), longest=18, overlong="cut").texts == TEXTS
    for warning, wanted in zip(read.warnings, ["left out 3 goals", "are left out", "reads only"], strict=True):
        assert wanted in warning
    with pytest.raises(ValueError, match="no goal is in the group 'Calculus'; the groups are 'Algebra'"):
        read("a.csv", table(), groups=("Calculus",))


def test_a_stray_quote_and_goals_that_a_cut_makes_alike_are_reported(read):
    read("a.csv", 'text,group\n"one,a\ntwo,a\nabout 5",b')
    read("a.txt", "same one\nsame two\nother goal", longest=4, overlong="cut")
    assert "line 2: this goal runs over lines" in read.warnings[0]
    assert "cannot tell 1 of them from another" in read.warnings[1]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    ("header", "row"), [("text", "{}"), ("id,text", "1,{}"), ("id,text,note", "1,{},x"), ("text,note", "same,{}")]
)
def test_stray_quotes_that_swallow_rows_are_reported_in_any_column(read, separator, header, row):
    rows = map(row.format, ['"Open the door', "Close it", 'Cut a board to 12"', "Stop"])
    read("a.tsv", "\n".join([header, *rows]).replace(",", separator))
    assert "line 2: this goal runs over lines that look like rows" in read.warnings[0]


@pytest.mark.parametrize(
    "typed", [r"\frac{1}{2}", r"2 \times 3", r"\theta", r"\beta", r"a \neq b", r"a \ne b", r"\rho"]
)
def test_latex_with_single_backslashes_in_json_is_reported_once(read, typed):
    read("a.jsonl", "\n".join(map(json.dumps, [typed, "one\ntwo\r\nthree", "if x:\n\treturn 1\nelse:\n\tpass"])))
    assert not read.warnings
    read("a.jsonl", f'"one"\n{{"text": "{typed}"}}\n"{typed}, again"')
    assert len(read.warnings) == 1 and "line 2" in read.warnings[0] and "double each backslash" in read.warnings[0]


def lines_in(content, warn):
    return formats.read_text("a", io.BytesIO(content), None, warn).split("\n")


PHRASES = (
    "„Gruß“|« été »|«\xa0été\xa0»|Größe|Übung|où|cœur|garçon|¿cuántos?|año|ação|perché|città|smörgås|blåbær|één|"
    "äänestä|Þórður|“quoted”|it\u2019s|5 €|x²|½|±3°|and so on…|NÅGOT|the|solve|12|of"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_short_and_long_western_european_texts_are_decoded(encoding):
    draw, words = random.Random(0), PHRASES.split("|")
    texts = [[word] for word in words]
    for lines in [1] * 40 + [3] * 10 + [300]:
        texts.append([" ".join(draw.choices(words, k=draw.randint(2, 6))) for _ in range(lines)])
    for lines in texts:
        text, warnings = "\n".join(lines), []
        unmarked = encoding in ("utf-16-le", "utf-16-be")
        if unmarked and len(text) < 5:  # too short to detect
            continue
        assert lines_in(text.encode(encoding), warnings.append) == lines
        assert len(warnings) == (encoding == "cp1252" and not text.isascii())


def test_valid_utf8_is_never_misread():
    draw, letters = random.Random(0), "abc +-~{}\t\n\x1b\x7f\x85éßÃ©ÿþ€Ж中😀"
    texts = ["".join(draw.choices(letters, k=draw.randint(0, 12))) for _ in range(500)]
    for text in [*texts, '<meta charset="windows-1252"> é', "# coding: cp1252\né", "GIF89a é", "+/v8-a"]:
        assert lines_in(text.encode(), pytest.fail) == text.split("\n")


def test_the_whole_file_decides_its_encoding():
    content = ("plain " * 50_000 + "\nété\n").encode("cp1252")
    assert lines_in(content, print)[1] == "été"


def test_a_given_encoding_settles_a_doubtful_file(read):
    assert read("a.txt", "Привет".encode("cp1251"), encoding="cp1251").texts == ["Привет"]
    assert read("a.gz", gzip.compress("go".encode("utf-16-be")), encoding="UTF-16BE").texts == ["go"]
    assert read("a.txt", "é".encode("utf-8-sig"), encoding="UTF8").texts == ["é"]
    assert read("a.txt", "Fuß“".encode("cp1252"), encoding="cp1252").texts == ["Fuß“"]  # valid UTF-8 too
    assert not read.warnings
    for name, encoding, message in [
        ("a.txt", "utf-9", "text.encoding 'utf-9' is unknown"),
        ("a.txt", "hex", "text.encoding 'hex' is unknown"),
        ("a.txt", "utf-8", "line 2: the text is not valid UTF-8"),
        ("a.parquet", "cp1252", "leave --text.encoding out"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(name, b"one\rcaf\xe9s", encoding=encoding)
    with pytest.raises(ValueError, match="no encoding"):
        read_goals("babyai", TextSettings(encoding="cp1252"))


def test_a_run_of_carriage_returns_takes_linear_time():
    start = time.process_time()
    assert len(lines_in(b"one" + b"\r" * 80_000 + b"two", print)) == 80_001
    assert time.process_time() - start < 1


def test_a_file_over_the_size_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 100)
    assert read("a.txt", "x" * 100).texts == ["x" * 100]
    with pytest.raises(ValueError, match=r"a\.txt is over the limit of 100 bytes"):
        read("a.txt", "x" * 101)
    with pytest.raises(ValueError, match="gz is over the limit"):
        read("a.txt.gz", gzip.compress(b"x" * 101))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"x" * 101)))
    with pytest.raises(ValueError, match="standard input is over the limit"):
        queries.read_goals(["-"], None)


_CELLS = st.text('ab é,;|\t"\n\\#', min_size=1).map(clean).filter(bool)


@given(st.lists(st.tuples(_CELLS, _CELLS)), st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-16"]))
def test_whatever_a_csv_writer_writes_is_read_back(rows, separator, encoding):
    stream = io.BytesIO(table(rows, delimiter=separator).encode(encoding))
    assert [tuple(row.cells.values()) for row in formats.text_rows("a.csv", stream, TextSettings(), print)] == rows


def open_r1(folder):
    """OpenR1-Math-220k's layout and some of its columns."""
    for name, rows in {
        "data/train-00000-of-00002": ROWS[:2],
        "data/train-00001-of-00002": [*ROWS[2:], ("Integrate x", "Calculus")],
        "extended/train-00000-of-00001": [("Not in the default subset", "Algebra")],
    }.items():
        records = [
            {"problem": text, "answer": "1", "problem_type": group, "question_type": "MCQ", "generations": ["a"]}
            for text, group in rows
        ]
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / f"{name}.parquet")


def test_a_data_sets_row_with_no_text_is_skipped(tmp_path):
    rows = [{"question": text, "choices": ["x", "y"]} for text in ("one", " ", None)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read_goals(tmp_path / "a.parquet").texts == ["one\n\nA. x\nB. y"]


def test_open_r1_is_read_from_a_folder(tmp_path):
    open_r1(tmp_path / "r1")
    settings = TextSettings(groups=("Algebra", "Geometry", "Number Theory"))
    assert read_goals(tmp_path / "r1", settings) == Goals(TEXTS, GROUPS)
    (tmp_path / "r1/data/train-00001-of-00002.parquet").unlink()
    read_goals(tmp_path / "r1", warn=(warnings := []).append)
    assert "has only 1 of the 2 files" in warnings[0]
    (tmp_path / "empty").mkdir()
    for source, message in [("data/a.csv", "No such"), (tmp_path / "empty", "no Parquet")]:
        with pytest.raises(ValueError, match=message):
            read_goals(source)


@pytest.mark.parametrize(
    ("module", "source"), [("pyarrow", "a.parquet"), ("reasoning_gym", "reasoning-gym"), ("datasets", "someone/sums")]
)
def test_a_missing_package_is_named(tmp_path, monkeypatch, module, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.parquet").touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match="pip install"):
        read_goals(source)


@pytest.mark.slow
def test_reasoning_gym_gives_the_three_subjects():
    goals = reasoning_gym_goals(0.01)
    assert goals == reasoning_gym_goals(0.01)
    assert list(goals) == ["Algebra", "Geometry", "Number Theory"]
    for texts, word in zip(goals.values(), ("Solve", "triangle", "prime"), strict=True):
        assert len(set(texts)) == len(texts) > 30 and any(word in text for text in texts)


def test_memory_follows_the_file_and_not_its_longest_goal(read):
    content = table([("x" * 100_000, "a"), *((f"goal number {number}", "a") for number in range(10_000))])
    tracemalloc.start()
    count = len(read("a.csv", content, longest=100_000).texts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_001 and peak < 30 * len(content)


def test_predict_takes_its_own_encoding_and_not_the_runs(tmp_path):
    config, path = RunConfig(env="simulated", text=TextSettings(encoding="koi8-r")), tmp_path / "a.txt"
    for encoding in (None, "cp1251"):
        path.write_text("Привет", encoding=encoding or "utf-8")
        assert queries.goals_for(config, [str(path)], None, encoding) == ["Привет"]


def test_predict_reads_the_same_files(tmp_path, monkeypatch):
    zoo = ["Grasp door: door, water, cow, carrot", "Grow cow: water, carrot, cow, door"]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.csv").write_text(table([(1, zoo[0]), (2, zoo[1])], ("id", "Goal"), delimiter=";"))
    (tmp_path / "bare.csv").write_text("\n".join(zoo))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json.dumps({"text": zoo[0]}).encode())))
    assert queries.read_goals(["table.csv", "bare.csv", "-"], LittleZoo()) == [*zoo, *zoo, zoo[0]]
    assert queries.read_goals(["What is 1/2?", "table.csv"], None) == ["What is 1/2?", *zoo]
    with pytest.raises(ValueError, match=r"tabel\.csv cannot be read"):
        queries.read_goals(["tabel.csv"], None)
