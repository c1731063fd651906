"""Flushes of the prefix cache."""
