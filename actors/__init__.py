"""Thin Ray shells around the state machine and the store."""
