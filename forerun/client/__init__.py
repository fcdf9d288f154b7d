"""A program's side of Forerun: definitions that start runs, handles, and the way to the engine."""
