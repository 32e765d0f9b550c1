"""The files of a run. Nothing here loads JAX."""
