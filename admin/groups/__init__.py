"""The groups over which trainers broadcast weights."""
