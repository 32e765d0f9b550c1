"""Maths problems: a data set on the Hugging Face hub, such as OpenR1-Math-220k, or generated ones."""

import warnings
from pathlib import Path

# For each subject, reasoning-gym's generators and the problems to take from each. Those that solve with SymPy are slow.
_GENERATORS = {
    "Algebra": {"simple_equations": 2000, "complex_arithmetic": 1950, "polynomial_multiplication": 50},
    "Geometry": {"simple_geometry": 3700, "advanced_geometry": 300},
    "Number Theory": {"gcd": 1300, "lcm": 1100, "count_primes": 1100, "prime_factorization": 500},
}


def reasoning_gym_goals(share: float = 1.0) -> dict[str, list[str]]:
    """Generates up to 4,000 distinct problems for each subject, or a `share` of that."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SyntaxWarning)  # from its dependencies, when they are first compiled
            import reasoning_gym
    except ImportError as error:
        raise ValueError(
            "generating maths problems needs reasoning-gym: pip install reasoning-gym, or give other --goals"
        ) from error

    def problems(generator: str, count: int) -> list[str]:
        generated = reasoning_gym.create_dataset(generator, size=max(int(share * count), 1), seed=0)
        return [problem["question"].strip() for problem in generated]

    return {
        subject: list(dict.fromkeys(text for generator in generators.items() for text in problems(*generator)))
        for subject, generators in _GENERATORS.items()
    }


def hub_folder(data_set: str) -> Path:
    """Returns the local folder of a data set's default Parquet files, and downloads them if need be."""
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(data_set, repo_type="dataset", allow_patterns="data/*.parquet"))
    except Exception as error:  # the client's errors share no narrower base with its transport's
        raise ValueError(
            f"{data_set} is no file or folder here, and could not be had from the Hugging Face hub as a data set "
            f"({type(error).__name__}); check the name and the network, or give a folder that holds its Parquet files"
        ) from error
