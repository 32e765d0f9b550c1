"""`magellax compile`: the training step compiled for a GPU that is not there, and what it would cost."""
