"""Weight update groups: the process groups over which trainers broadcast weights."""
