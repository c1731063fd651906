"""Aliases: names that stand for a model, and can be moved to another."""
