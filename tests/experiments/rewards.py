"""Reward functions for the tests of runs on problems."""

import asyncio

CALLS, FAIL_AT, LOOPS = [], [], set()


def by_first_token(prompts, completions, completion_ids, topic, **_):
    """Odd first tokens are right. Problems on the topic "skip" get no reward."""
    CALLS.append((prompts, completions))
    if len(CALLS) in FAIL_AT:
        raise KeyError("the judge is away")
    return [None if name == "skip" else tokens[0] % 2 for name, tokens in zip(topic, completion_ids, strict=True)]


async def patient(completions, **_):
    """The number of event loops that it has run in."""
    LOOPS.add(asyncio.get_running_loop())
    return [len(LOOPS)] * len(completions)
