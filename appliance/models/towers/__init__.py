"""The vision and audio towers, which turn media into embeddings with `transformers`' layers."""
