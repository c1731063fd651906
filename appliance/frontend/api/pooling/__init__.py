"""Embeddings, classification and reranking: prompts that give one vector and no token."""
