"""What the client, the command line and the web page show of a store. It needs no user code and no Ray.

`shapes.py` has the types, and `reports.py` builds them.
"""
