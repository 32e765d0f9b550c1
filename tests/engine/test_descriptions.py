import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magellax.engine.curricula.descriptions import matches, parse_description
from magellax.envs import LittleZoo
from tests.envs.oracle import Zoo

ENV = LittleZoo()
ROWS = np.asarray(ENV.goal_space("500").rows)
TEXTS = [" " + " ".join(re.findall(r"\w+", Zoo(ENV.format_goal(row)).prompt.lower())) + " " for row in ROWS]
RUNS = st.sampled_from(["Grow", "grasp", "Grow cow", "baby cow", "cow", "seed baby", "see water", "empty action"])


def found(*descriptions):
    return np.asarray(jax.jit(matches, static_argnums=(0, 2))(ENV, ROWS, descriptions)).tolist()


@settings(max_examples=12)
@given(st.lists(st.lists(RUNS, min_size=1, max_size=2), min_size=1, max_size=3))
def test_words_match_as_they_do_in_the_prompts_text(alternatives):
    wanted = [any(all(f" {run.lower()} " in text for run in runs) for runs in alternatives) for text in TEXTS]
    assert found(" | ".join(map(" & ".join, alternatives))) == wanted


def test_a_goal_matches_itself_alone_beside_other_descriptions():
    wanted = [number == 7 or " wolf " in text for number, text in enumerate(TEXTS)]
    assert found(ENV.format_goal(ROWS[7]), "wolf") == wanted
    assert sum(found(ENV.format_goal(ROWS[7]))) == 1


@pytest.mark.parametrize(
    ("description", "message"),
    [("Grow dragon", "'dragon'"), ("Grow &", "no words"), ("", "no words"), ("Grow cow: water, cow", "not a goal")],
)
def test_a_description_that_could_match_nothing_is_refused(description, message):
    with pytest.raises(ValueError, match=message):
        parse_description(ENV, description)
