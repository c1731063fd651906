"""Tenants: groups of keys that share a prefix cache, a fair share, and what they store."""
