"""What durability adds to a Pydantic AI agent. `benchmarks/agent_calls.py` runs it."""
