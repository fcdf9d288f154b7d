"""The benchmarks that `targets.py` runs, one module a topic."""
