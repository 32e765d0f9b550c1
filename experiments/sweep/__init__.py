"""Many runs from one description: planning them, running them here or on Slurm, and reading their state."""
