"""The history of the weights."""
