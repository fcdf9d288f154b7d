"""A support chat on FastAPI and Pydantic AI. `app.py` says how to run it."""
