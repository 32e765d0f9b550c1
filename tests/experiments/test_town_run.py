"""A town from the command line: training, resuming, following a world, and the report's replay."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from magellax.experiments import RunConfig, load_run, make_config, train
from magellax.experiments.cli import main
from magellax.experiments.pages.document import document
from magellax.experiments.pages.parts import Page, Replay
from magellax.experiments.run import watching
from magellax.experiments.run.programs import Programs
from tests.experiments.fake import sharing
from tests.experiments.tiny import flags
from tests.models.pretrained.fixtures import TINY_LLAMA, TINY_T5

SMALL = "zombies,map=hamlet,people=3,zombies=1,steps=16,recalled=2"
SETTINGS = {"env": SMALL, "episodes": 48, "rollout.envs": 8, "evaluation.every": 24, "evaluation.train": 6}
HOSTILE = "</script><b>hide</b>"
WORLD = {
    "goal": "survive",
    "hosted": False,
    "haven": "inn",
    "think_every": 2,
    "map": ["######", "#b..i#", "######"],
    "places": [{"name": "barn", "cell": [1, 1]}, {"name": "inn", "cell": [1, 4]}],
    "frames": [
        {
            "people": [{"cell": [1, 2], "alive": True, "score": 1, "answer": HOSTILE, "action": "Flee"}],
            "zombies": [[1, 1]],
        },
        {"people": [{"cell": [1, 3], "alive": True, "action": "Stay"}], "zombies": [[1, 2]]},
        {"people": [{"cell": [1, 3], "alive": False, "success": False}], "zombies": [[1, 2]]},
    ],
}


def test_a_town_brings_its_preset_and_its_mind():
    config = make_config("default", {"env": SMALL, "mind.memory": False})
    assert (config.settings()["curriculum"], config.mind.introspection) == ("uniform", False)
    assert RunConfig.from_json(config.to_json()) == config and "mind.memory" not in make_config().settings()
    with pytest.raises(ValueError, match=r"little-zoo has no setting mind\.memory"):
        make_config("default", {"mind.memory": False})


def test_a_world_is_told_with_its_map_and_thoughts():
    assert list(watching.tell(WORLD))[1:] == [
        "Places: b barn, i inn",
        *["", "Step 0", "######", "#!1.i#", "######", f" 1  scores: 1 | answers: {HOSTILE} | Flee, Stay | dies"],
        *["", "The end", "######", "#b!+i#", "######", "0 of 1 reached the goal. The haven was the inn."],
    ]


@pytest.mark.browser
def test_the_replay_steps_through_a_world_in_a_browser(tmp_path):
    clicks = """<script>
    const find = (name) => document.querySelector("#replay " + name), seen = [];
    const look = () => seen.push([find("output").value, find("circle").getAttribute("cx"), find("li").innerText]);
    for (const move of [-1, 1, 1, 1, -1]) { find(`[data-move="${move}"]`).click(); look(); }
    find("input").value = 0; find("input").dispatchEvent(new Event("input")); look();
    find("[data-play]").click();
    setTimeout(() => { look(); document.title = JSON.stringify([seen, find("[data-play]").textContent]); }, 1000);
    </script>"""
    (tmp_path / "report.html").write_text(document(Page("run", "", "", [Replay(WORLD)])) + clicks, encoding="utf-8")
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    options = [
        *quiet.split(),
        "--disable-sync",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--virtual-time-budget=3000",
    ]
    options += ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", "--headless", *options, "--dump-dom", (tmp_path / "report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    seen, button = json.loads(html.unescape(re.search("<title>(.*?)</title>", page)[1]))
    states = [("Step 0 of 2: 1 alive", "50", "Flee"), ("Step 1 of 2: 1 alive", "70", "Stay")]
    states.append(("Step 2 of 2: 0 alive", "70", "Dead"))
    assert [(step, x, text.split()[0]) for step, x, text in seen] == [states[n] for n in (0, 1, 2, 2, 1, 0, 2)]
    assert f"answer: {HOSTILE} (step 0)" in seen[1][2] and button == "Play"


@pytest.mark.slow
def test_it_trains_resumes_reports_and_is_followed(tmp_path, capsys):
    straight, resumed = tmp_path / "straight", tmp_path / "resumed"
    with sharing(Programs(make_config("zombies", SETTINGS))):
        assert main(["train", "zombies", *flags(SETTINGS), "--out", str(straight)]) == 0
        assert "a life has" in capsys.readouterr().out
        for episodes in (24, 48):
            train(make_config("zombies", SETTINGS | {"episodes": episodes}), resumed, quiet=True)
    run = load_run(straight)
    assert run.summary()["state_digest"] == load_run(resumed).summary()["state_digest"]
    assert [line["episodes"] for line in run.metrics()] == [24, 48]
    last = run.metrics()[-1]
    assert last == pytest.approx(last | run.evaluate()) and last["mind/revisions"] > 0

    shown = re.search('id="world">(.*?)</script>', (straight / "report.html").read_text())[1]
    assert json.loads(shown) == run.follow() != run.follow(1) and len(run.follow()["frames"]) == 17
    with pytest.raises(ValueError, match="call follow instead"):
        run.play([run.engine.env.goal])
    capsys.readouterr()
    assert main(["play", str(straight), "--seed", "0"]) == 0
    assert re.search(r"(?s)asks: Wh[^?]*\? \| answers: I chose.*scores: \d", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_trains_its_actions_on_free_thoughts(tmp_path):
    model = shutil.copytree(TINY_T5, tmp_path / "model")
    free = {"model": str(model), "mind.thoughts": "free", "mind.low_score": 5, "mind.thought_tokens": 3}
    train(make_config("zombies", SETTINGS | free | {"episodes": 24, "mind.reflection": False}), tmp_path / "run")
    (line,) = load_run(tmp_path / "run").metrics()
    assert line["mind/revisions"] > 0 and line["loss/critic"] > 0


@pytest.mark.slow
def test_an_untrained_model_thinks_in_its_own_words():
    world = watching.untrained_world("party,map=hamlet,people=2,steps=32,recalled=1", str(TINY_LLAMA), 0)
    written = {one.get(kind) for frame in world["frames"] for one in frame["people"] for kind in ("insight", "answer")}
    assert written - {None} and not re.search("promising|hopeless|I chose", str(written))
