"""The wire formats: one package for each API."""
