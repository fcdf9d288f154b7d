"""Carries workflows and routes to processes that can't import the user's code."""
