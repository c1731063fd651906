"""A request's life in the frontend, from its admission to its settlement.

A request is settled when its last sequence has ended, and its tokens are charged to its key.
"""
