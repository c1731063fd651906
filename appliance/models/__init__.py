"""The models that are built from the layers, the families that describe them, and their loading."""
