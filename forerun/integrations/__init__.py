"""Agent libraries inside workflows. Each is an optional extra, and the files here are what they share."""
