"""Reads a model's config, tokenizer and processor files. No torch."""
