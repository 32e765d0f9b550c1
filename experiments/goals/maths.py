"""Generated maths problems."""

import warnings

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
