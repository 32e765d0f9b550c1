"""Whether the final answer of a completion is the right one: `finding` locates it, and `comparing` judges it."""
