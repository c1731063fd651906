"""What the supervisor derives from a model's files for the frontends, once, at startup."""
