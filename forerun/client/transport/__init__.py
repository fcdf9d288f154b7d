"""The ways in which a request reaches a log. There is one for each mode.

- `ray_link.py` goes to the log actors of an engine on this program's Ray.
- `through_store.py` writes to the store and polls it. `connection.py` switches between these two.
- `in_workflow.py` goes through the calling workflow's own log, so that a replay gets the same outcome.
- `forerun/testing/engine.py` goes to an engine in this process.
"""
