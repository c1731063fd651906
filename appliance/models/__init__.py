"""One decoder, the families that describe it, and its weights."""
