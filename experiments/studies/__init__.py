"""Studies: sweeps that come with their analysis. `magellax.experiments.run_study` is the public way in."""
