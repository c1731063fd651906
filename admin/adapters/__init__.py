"""LoRA adapters: their import, versions and stored copies."""
