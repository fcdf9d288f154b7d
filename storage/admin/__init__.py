"""Reading, repairing and pruning a store. None of it needs an engine."""
