"""`magellax compile`: compile the training step for a GPU without having one, and estimate its cost."""
