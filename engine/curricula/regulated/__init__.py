"""An agent that regulates its own learning (after Liu and van der Schaar, arXiv 2506.05109), within set bounds."""
