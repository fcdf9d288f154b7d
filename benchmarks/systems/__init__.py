"""One adapter for each system in the comparison."""
