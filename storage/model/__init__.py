"""The data that is stored and exchanged: events, requests, messages, rows and a run's states."""
