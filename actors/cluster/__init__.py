"""Finding, starting and addressing an engine on a Ray."""
