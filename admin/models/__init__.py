"""Models: the default one, and those that are added beside it."""
