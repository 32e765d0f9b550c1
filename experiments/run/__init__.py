"""One run: its folder, its host loop, and what is read back from it."""
