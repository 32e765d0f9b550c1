import random

import numpy as np
import pytest
from pytest import approx

from magellax.envs import BabyAIText, make_env, spell
from magellax.envs.testing import check_environment
from magellax.models.builtin import BuiltinSettings, load_builtin
from tests.envs import babyai_oracle as oracle
from tests.envs.babyai_driver import ENV, replay, thing, traces

SHORTHAND = dict(zip("LRFPDT", oracle.ACTIONS, strict=True))


def read(ids):
    return spell(ENV.phrases, ids) + " "


def test_settings_follow_the_environments_name():
    assert len({make_env("babyai-text"), make_env("babyai-text,history=3"), ENV}) == 1
    assert make_env("babyai-text, history = 1") == BabyAIText(history=1) != ENV


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("babyai,history=1", "unknown environment 'babyai'.*babyai-text"),
        ("babyai-text,memory=1", "no setting 'memory'; it has history"),
        ("babyai-text,", "no setting ''"),
        ("task-zoo,history=1", "give its name alone"),
        ("babyai-text,history", "a whole number, as in babyai-text,history=3"),
        ("babyai-text,history=1.5", "a whole number"),
        ("babyai-text,history=0", "from 1 to 16"),
        ("babyai-text,history=17", "from 1 to 16"),
        ("babyai-text,history=1,history=2", "twice"),
    ],
)
def test_a_bad_setting_names_the_cause(name, cause):
    with pytest.raises(ValueError, match=cause):
        make_env(name)


@pytest.mark.slow
@pytest.mark.parametrize(("history", "goals"), [(3, None), (1, "test,levels=500")])
def test_the_contract_holds(history, goals):
    check_environment(BabyAIText(history), goals)


@pytest.mark.traces
def test_every_trace_replays_exactly():
    recorded = traces()
    assert len(recorded) == 600
    texts, outcomes, scenes = replay(recorded, [[oracle.ACTIONS[x["action"]] for x in t["steps"]] for t in recorded])
    for i, trace in enumerate(recorded):
        steps, west = trace["steps"], 7 * (trace["agent"][0] > 7)
        for t, now in enumerate([trace, *steps]):
            assert read(texts.prompt[i, t]).endswith(f": {', '.join(now['descriptions'])}, \n Action {min(t, 2)}: ")
        assert read(texts.prompt[i, len(steps) - 1]) == trace["last_prompt"]
        for t, step in enumerate(steps):
            assert [west + scenes.agent[i, t] % 8, scenes.agent[i, t] // 8, scenes.direction[i, t]] == step["agent"]
            assert [None, *np.flatnonzero(scenes.cells[i, t] == -32)][-1] == step["carrying"]
            assert (outcomes.reward[i, t], outcomes.done[i, t]) == (approx(step["reward"], abs=2e-7), step["done"])
        assert outcomes.success[i].any() == trace["success"]


@pytest.mark.traces
def test_the_oracle_replays_every_trace_too():
    for trace in traces():
        episode = oracle.Episode(trace)
        for step in trace["steps"]:
            prompt = episode.prompt()
            assert episode.step(oracle.ACTIONS[step["action"]]) == (step["reward"], step["done"])
        assert episode.seen == [now["descriptions"] for now in (trace, *trace["steps"])]
        assert prompt == trace["last_prompt"]


def level(family, a, b=None, *, objects, agent=(2, 3, 0), door=None, limit=128):
    """The agent starts at (2, 3), facing east."""
    return {
        "family": family,
        "goal": {"a": thing(a), "b": b and thing(b), "form": "then" if family == "pickup_then_goto" else None},
        "objects": [thing(name, *cell) for cell, name in objects.items()],
        "doors": [{"color": door, "x": 7, "y": 3, "state": "locked"}] if door else [],
        "agent": list(agent),
        "max_steps": limit,
    }


BALL, KEY, BOX = "red ball", "blue key", "grey box"
GOTO = level("goto", BALL, objects={(3, 3): BALL}, limit=4)
PUT = level("putnext", BALL, KEY, objects={(3, 3): BALL, (2, 2): KEY})
THEN = level("pickup_then_goto", BALL, BOX, objects={(3, 3): BALL, (2, 2): BOX})
LOCKED = level("open", "door", objects={(8, 2): KEY, (8, 4): "red key"}, agent=(8, 3, 3), door="blue")
CASES = {  # the level, the script, and whether its last action succeeds
    "facing the object at reset is not yet success": (GOTO, "D", True),
    "success on the last allowed step": (GOTO, "LLLL", True),
    "the limit ends an episode": (GOTO, "LLLR", False),
    "full hands pick nothing up": (level("pickup", BALL, objects={(3, 3): KEY, (2, 2): BALL}, limit=3), "PLP", False),
    "an impossible goal runs on": (level("pickup", BOX, objects={(3, 3): BOX}, limit=3), "TPP", False),
    "a drop beside B": (PUT, "PFLD", True),
    "a drop on a diagonal": (PUT | {"max_steps": 2}, "PD", False),
    "B brought to A": (PUT | {"max_steps": 6}, "LPFRDD", False),
    "B after A": (THEN, "PL", True),
    "A may be dropped": (THEN, "PDL", True),
    "a destroyed box is remembered": (THEN, "LTRPL", True),
    "until any drop, even of nothing": (THEN | {"max_steps": 6}, "LTDRPL", False),
    "A is B": (level("pickup_then_goto", BALL, BALL, objects={(3, 3): BALL, (6, 6): BALL}), "P", True),
    "the right key": (LOCKED, "PLT", True),
    "the wrong key, and a door is no object": (LOCKED | {"max_steps": 8}, "LPFLPRTF", False),
}


def purposeful(episode, rng):
    """Random actions seldom finish the harder families, so favour those that could matter."""
    faced, held = episode.grid.get(episode.cell()), episode.carried and oracle.kind(episode.carried)
    wanted = (episode.level["doors"][0]["color"], "key") if episode.level["doors"] else episode.a
    if rng.random() < 0.2:
        return rng.choice(oracle.ACTIONS)
    if held and held != wanted:
        return rng.choice(["drop", "turn left"])
    if faced and (oracle.kind(faced) == wanted or "state" in faced):
        return "toggle" if held else "pick up"
    return SHORTHAND[rng.choice("LR" if not episode.is_free(episode.cell()) else "FFFLR")]


@pytest.fixture(scope="module")
def played():
    """The cases, then random episodes: the oracle's record of each, and what the JAX version made of its actions."""
    rng = random.Random(0)
    levels = [oracle.draw_level(rng, family) for family in oracle.FAMILIES for _ in range(40)]
    levels, scripts = [case[0] for case in CASES.values()] + levels, [case[1] for case in CASES.values()]
    episodes, records = list(map(oracle.Episode, levels)), []
    for i, episode in enumerate(episodes):
        prompts, results = [episode.prompt()], []
        while not (results and results[-1][1]):
            results.append(
                episode.step(SHORTHAND[scripts[i][len(results)]] if scripts[i:] else purposeful(episode, rng))
            )
            prompts.append(episode.prompt())
        records.append((prompts, results))
    return episodes, records, *replay(levels, [episode.taken for episode in episodes])[:2]


@pytest.mark.parametrize("case", CASES)
def test_edge_cases_worked_by_hand(played, case):
    i, (layout, script, succeeds) = list(CASES).index(case), CASES[case]
    reward, success, terminated, truncated = (x[i, : len(script)].tolist() for x in played[3])
    before = [False] * (len(script) - 1)
    assert (success, terminated, truncated) == ([*before, succeeds], [*before, succeeds], [*before, not succeeds])
    assert reward == approx([*map(float, before), succeeds * (1 - 0.9 * len(script) / layout["max_steps"])], abs=1e-6)


def test_a_prompt_written_by_hand(played):
    texts = played[2]
    assert read(texts.prompt[list(CASES).index("the right key"), 3]) == (
        "Possible action of the agent: turn left, turn right, go forward, pick up, drop, toggle"
        " \n Goal of the agent: open the door"
        " \n Observation 0: You carry a blue key, You see a wall 3 steps forward, "
        "You see a locked blue door 1 step left, \n Action 0: turn left"
        " \n Observation 1: You carry a blue key, You see a wall 3 steps right, You see a red key 1 step left, "
        "You see a locked blue door 1 step forward, \n Action 1: toggle"
        " \n Observation 2: You carry a blue key, You see a wall 3 steps right, You see a red key 1 step left, "
        "You see a open blue door 1 step forward, \n Action 2: "
    )
    assert [spell(ENV.phrases, row) for row in texts.candidates[0, 0]] == [f" {action}" for action in oracle.ACTIONS]


def test_random_episodes_equal_the_oracles(played):
    episodes, records, texts, outcomes = played
    for i, (prompts, results) in enumerate(records):
        assert list(map(read, texts.prompt[i, : len(prompts)])) == prompts
        rewards, dones = zip(*results, strict=True)
        assert outcomes.done[i, : len(dones)].tolist() == list(dones)
        assert outcomes.reward[i, : len(dones)] == approx(np.array(rewards), abs=1e-6)
    endings = {(episodes[i].level["family"], outcomes.success[i].any()) for i in range(len(CASES), len(episodes))}
    assert len(endings) == 10  # every family has both


def test_a_finished_episode_stays_as_it_is(played):
    episodes, _, texts, outcomes = played
    for i, episode in enumerate(episodes):
        end = len(episode.taken)
        assert (texts.prompt[i, end:] == texts.prompt[i, end]).all()
        assert outcomes.done[i, end:].all() and not outcomes.reward[i, end:].any()


def test_a_history_of_one_shows_only_the_present(played):
    episode = next(episode for episode in played[0] if len(episode.taken) == 128)
    again, env = oracle.Episode(episode.level), BabyAIText(history=1)
    for ids, action in zip(
        replay([episode.level], [episode.taken], history=1)[0].prompt[0], episode.taken, strict=False
    ):
        assert spell(env.phrases, ids) + " " == again.prompt(history=1)
        again.step(action)


def test_the_bound_on_a_prompt_holds_and_is_reached(played):
    objects = {(x, y): BALL if y == 1 else KEY for x in range(2, 7) for y in (1, 2)}
    crowded = level("pickup_then_goto", BALL, KEY, objects=objects, agent=(1, 3, 0))
    episodes, _, texts, _ = played
    fullest = replay([crowded] * len(episodes), [["drop"] * 2] * len(episodes))[0].prompt[0, 2]
    ones = np.minimum(np.arange(len(ENV.phrases)), 1)
    assert ones[fullest].sum() == ENV.longest_text(ones)[0]
    for lengths in ones * np.random.default_rng(0).integers(0, 4, (8, len(ones))) ** 4:
        assert max(lengths[texts.prompt].sum(axis=-1).max(), lengths[fullest].sum()) <= ENV.longest_text(lengths)[0]


def test_the_built_in_model_reads_a_thing_in_line_and_its_place_as_one_token(played):
    backbone, _ = load_builtin("tiny", BuiltinSettings(), ENV.phrases, ENV.longest_text)
    tokenizer, ids = backbone.tokenizer, played[2].prompt[list(CASES).index("a drop beside B"), 0]
    tokens = [tokenizer.entries[token] for i in ids for token in tokenizer.encode(ENV.phrases[i])]
    assert tokens[-5:-1] == ["You see a", "blue key 1 step left", "You see a", "red ball 1 step forward"]
    assert "red ball" in tokens and backbone.prompt_positions == 114


def test_the_built_in_models_tokens_are_those_of_the_whole_prompt(played):
    tokenizer = load_builtin("tiny", BuiltinSettings(), ENV.phrases, ENV.longest_text)[0].tokenizer
    by_phrase = list(map(tokenizer.encode, ENV.phrases))
    for ids in played[2].prompt[:, [0, 128]].reshape(-1, played[2].prompt.shape[-1]):
        assert [token for i in ids for token in by_phrase[i]] == tokenizer.encode(read(ids))
