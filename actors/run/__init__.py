"""The run actor, which drives holders and runs step bodies."""
