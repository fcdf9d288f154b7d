"""The router and candidate actors, and callers' links to them."""
