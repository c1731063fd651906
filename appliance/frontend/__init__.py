"""The frontend: serves the APIs, and authenticates, validates, tokenizes and streams."""
