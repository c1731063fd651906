"""Which KV page holds which tokens. No torch."""
