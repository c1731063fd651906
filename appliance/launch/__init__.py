"""Process supervision: the supervisor, and the entry points of its children."""
