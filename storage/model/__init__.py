"""The data that is stored and exchanged: events, requests, messages and rows."""
