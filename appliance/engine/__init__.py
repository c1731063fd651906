"""The engine: its loop, the builder that puts it together, and the server that feeds it."""
