"""Weight versions: their history, their activation, and their sync across a fleet."""
