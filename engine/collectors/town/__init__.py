"""The agents of a town: a memory stream, a fast System 1, reflection, and a slow System 2 (Toy et al., 2024)."""
