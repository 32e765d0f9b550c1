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

    def problems(generators: dict[str, int]) -> list[str]:
        made = (generated_problems(name, max(int(share * count), 1)) for name, count in generators.items())
        return list(dict.fromkeys(text for texts in made for text in texts))

    return {subject: problems(generators) for subject, generators in _GENERATORS.items()}


def generated_problems(generator: str, count: int) -> list[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SyntaxWarning)  # from its dependencies, when they are first compiled
            import reasoning_gym
    except ImportError as error:
        raise ValueError("generating maths problems needs reasoning-gym: pip install reasoning-gym") from error
    return [problem["question"].strip() for problem in reasoning_gym.create_dataset(generator, size=count, seed=0)]
