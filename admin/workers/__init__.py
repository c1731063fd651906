"""Admin's background work."""
