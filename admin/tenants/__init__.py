"""Tenants: groups of keys that share limits, a prefix cache, a fair share, and what they store."""
