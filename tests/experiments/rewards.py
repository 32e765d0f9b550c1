"""Reward functions for the tests of runs on problems."""

CALLS, FAIL_AT = [], []


def by_first_token(prompts, completions, completion_ids, topic, **_):
    """Odd first tokens are right. Problems on the topic "skip" get no reward."""
    CALLS.append((prompts, completions))
    if len(CALLS) in FAIL_AT:
        raise KeyError("the judge is away")
    return [None if name == "skip" else tokens[0] % 2 for name, tokens in zip(topic, completion_ids, strict=True)]
