"""The web console, and the two calls that only it needs."""
