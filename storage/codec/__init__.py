"""Turns users' values and exceptions into bytes and back, and checks JSON against schemas."""
