"""Runs one workflow's code deterministically: events in, commands out."""
