"""Indexed attention in Triton: it scores blocks of tokens, selects the best, and attends."""
