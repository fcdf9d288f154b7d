"""Events, values and the stores that keep them. Nothing here imports Ray.

Each folder imports only those before it: codec, model, db, log, admin.
"""
