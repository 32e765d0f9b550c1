"""The town's maps, rules and text, against hand-worked cases and a plain-Python oracle of sight and distance."""

from collections import deque

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from magellax.envs import make_env, spell
from magellax.envs.town import Party, Zombies
from magellax.envs.town.maps import FAR, parse_map
from magellax.envs.town.rules import FLEE, GO, STAY, TALK

HAMLET = Zombies(map="hamlet", people=3, zombies=1, steps=8)  # the barn is place 0, and the inn place 1
WIDTH = len(HAMLET.layout.rows[0])
DIRECTIONS = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right]


def world(people, zombie, haven=0, town=HAMLET, **changes):
    """From (row, column) pairs, counted from the outer wall."""
    cells = np.int32([row * WIDTH + column for row, column in (*people, zombie)])
    start = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(town.begin, jax.random.key(0)))
    fields = {"alive": np.ones(3, bool), "heading": np.full(3, 2, np.int32), "haunts": np.int32([1 - haven])} | changes
    return start._replace(people=cells[:3], zombies=cells[3:], haven=np.int32(haven), **fields)


def outcomes(start, actions, says=(0, 0, 0), town=HAMLET):
    """4,096 samples of one step."""
    keys = jax.random.split(jax.random.key(0), 4096)
    return jax.device_get(_sampled(town, start, np.int32(actions), np.int32(says), keys))


_sampled = jax.jit(lambda town, *given: jax.vmap(town.advance, (None, None, None, 0))(*given), static_argnums=0)


def cells(numbers):
    return {divmod(int(number), WIDTH) for number in np.ravel(numbers)}


@given(st.lists(st.text("....#", min_size=8, max_size=8), min_size=2, max_size=7))
def test_sight_and_distance_equal_the_oracles(rows):
    rows = ["a......b", *rows]
    free = {(y + 1, x + 1) for y, row in enumerate(rows) for x, mark in enumerate(row) if mark != "#"}

    def distances(start):
        found, queue = {start: 0}, deque([start])
        while queue:
            y, x = here = queue.popleft()
            for step in {(y + down, x + right) for down, right in DIRECTIONS} & free - found.keys():
                found[step] = found[here] + 1
                queue.append(step)
        return found

    assume(len(distances((1, 1))) == len(free))
    layout = parse_map("\n".join([*rows, "a attic", "b barn"]))
    for y, x in free:
        seen = {(y, x)}
        for down, right in DIRECTIONS:
            ray = [(y + far * down, x + far * right) for far in range(1, 6)]
            seen |= {cell for far, cell in enumerate(ray) if set(ray[: far + 1]) <= free}
        assert {divmod(cell, 10) for cell in np.flatnonzero(layout.sees[10 * y + x])} | {(y, x)} == seen
        row = layout.distance[10 * y + x]
        assert {divmod(cell, 10): row[cell] for cell in np.flatnonzero(row < FAR)} == distances((y, x))


def test_a_zombie_bites_a_neighbour_less_often_the_more_people_it_sees():
    alone, _ = outcomes(world([(4, 5), (1, 1), (1, 2)], (4, 6)), [STAY] * 3)
    watched, outcome = outcomes(world([(4, 5), (4, 9), (4, 10)], (4, 6)), [STAY] * 3)
    assert 1 - alone.alive[:, 0].mean() == pytest.approx(0.70 * 0.9, abs=0.025)
    assert 1 - watched.alive[:, 0].mean() == pytest.approx(0.60 * 0.9, abs=0.025)
    assert watched.alive[:, 1:].all() and np.array_equal(outcome.terminated, ~watched.alive)
    assert np.array_equal(outcome.reward, watched.alive / 8)


def test_the_haven_shelters_and_no_zombie_enters_it():
    start = world([(2, 3), (1, 1), (1, 2)], (2, 4))
    after, _ = outcomes(start, [STAY] * 3)
    assert after.alive.all() and all(column > 3 or row > 2 for row, column in cells(after.zombies))
    assert not outcomes(start._replace(haven=np.int32(1)), [STAY] * 3)[0].alive.all()


def test_people_walk_round_walls_and_flee_only_from_what_they_see():
    after, _ = outcomes(world([(1, 5), (4, 7), (1, 11)], (4, 5)), [GO, FLEE, FLEE])
    assert [cells(after.people[:, who]) for who in range(3)] == [{(2, 4)}, {(4, 8)}, {(1, 11)}]
    assert after.heading[0].tolist() == [0, 2, 2]


def test_talk_carries_three_moves_and_the_dead_neither_speak_nor_move():
    start = world([(4, 1), (4, 4), (4, 5)], (1, 11))
    assert outcomes(start, [TALK, STAY, STAY], [7, 8, 9])[0].heard[0].tolist() == [0, 7, 0]
    assert outcomes(start, [TALK, STAY, TALK], [7, 8, 9])[0].heard[0].tolist() == [0, 9, 0]
    after, _ = outcomes(start._replace(alive=np.array([False, True, False])), [TALK, STAY, GO], [7, 8, 9])
    assert not after.heard.any() and (after.people == start.people).all()


def test_the_host_invites_and_a_party_pays_in_its_last_quarter():
    party = Party(map="hamlet", people=3, steps=8)
    start = world([(1, 1), (2, 2), (4, 11)], (0, 0), town=party)
    after, outcome = outcomes(start, [TALK, STAY, STAY], town=party)
    assert party.phrases[after.heard[0, 1]] == " party in the barn," and not outcome.reward.any()
    _, outcome = outcomes(start._replace(steps=np.int32(7)), [STAY] * 3, town=party)
    assert outcome.reward[0] == pytest.approx([5 / 12, 5 / 12, 2 / 12])  # (being there + 2 of 3) / 2, over 2 steps
    assert outcome.success[0].tolist() == [True, True, False] and outcome.terminated.all()


def test_the_prompt_says_what_is_perceived_and_never_where_the_haven_is():
    words = HAMLET.words

    @jax.jit
    def prompt(world):
        memories, nothing = jnp.full((3, 1), words.quiet[0]), jnp.zeros((3, 1), int)
        return HAMLET.prompt(world, memories, nothing, nothing, words.action_cue)

    start = world([(2, 7), (2, 5), (1, 1)], (2, 10), heading=np.int32([1, 2, 2]))
    assert spell(HAMLET.phrases, prompt(start)[0]) == (
        "Goal: survive\nYou are in: the street\nYou are heading to: the inn\n"
        "You see: a zombie close, zombies in the inn, somebody\nTime: early\nYou remember: quiet in the barn,\nAction:"
    )
    assert np.array_equal(prompt(start), prompt(start._replace(haven=np.int32(1))))


@pytest.mark.parametrize("town", [Zombies(), Party()], ids=["zombies", "party"])
def test_a_plan_revised_from_experience_beats_one_that_is_kept(town):
    stubborn, adaptive = (town.scripted_success(policy, 128) for policy in ("stubborn", "adaptive"))
    assert stubborn == pytest.approx(1 / 4, abs=0.07) and adaptive > 0.5


def test_a_map_from_a_file_counts_by_its_contents(tmp_path):
    path = tmp_path / "map.txt"
    path.write_bytes(b"\xef\xbb\xbfaa..bb\r\n\r\na old mill\r\nb caf\xc3\xa9\r\n")
    first = make_env(f"party,map={path},people=2")
    assert first.layout.places == ("old mill", "café") and first.people == 2
    path.write_text("aa...b\na old mill\nb inn")
    second = make_env(f"party,map={path},people=2")
    assert first != second and first.version != second.version


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "between 2 and 8 places"),
        ("a.b\na.\na x\nb y", "line 2"),
        ("a.b\na x", "letter b"),
        ("a.b\na x\nb x", "line 3 .* repeats"),
        ("a.#b\na x\nb y", "a path"),
        ("ab\na x\nb y", "a street"),
        ("a" + "." * 400 + "b\na x\nb y", "may have 1,024"),
    ],
)
def test_a_bad_map_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse_map(text)
