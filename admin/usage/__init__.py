"""Tokens used, by key, model and time."""
