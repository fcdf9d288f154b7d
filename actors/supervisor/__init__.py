"""The supervisor, which keeps the engine's lease and its pools of run actors."""
