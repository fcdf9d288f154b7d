"""The ways in which a client's requests reach a log."""
