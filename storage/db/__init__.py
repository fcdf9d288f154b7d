"""Transactions, checksums and encryption, on SQLite or PostgreSQL."""
