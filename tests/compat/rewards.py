"""The reward function of a stored run, which names it. Leave it as it is."""


def is_odd(completion_ids, **_):
    return [tokens[0] % 2 for tokens in completion_ids]
