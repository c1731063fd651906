"""The supervisor and the entry points of its children."""
