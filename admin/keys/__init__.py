"""API keys: their scopes, tenants and limits."""
