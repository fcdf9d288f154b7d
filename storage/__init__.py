"""Events, values and the stores that keep them. Nothing here imports Ray."""
