"""A local Ray that belongs to one program."""
