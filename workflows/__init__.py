"""The engine as a state machine: no Ray, no SQL and no real clock."""
