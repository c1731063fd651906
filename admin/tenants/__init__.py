"""Tenants: the keys that share a prefix cache, a turn, and what they store."""
