"""The log actor, which drives the log, and the channel by which its peers reach it."""
