"""Routes: calls that fail over between candidates."""
