"""Code versions: capturing the user's source, and installing it where a run executes."""
